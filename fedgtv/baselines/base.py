"""What a baseline returns, and the tuning that all of them get."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedgtv.arrays import Array
from fedgtv.federation.effort import validation_folds
from fedgtv.federation.rounds import Models
from fedgtv.federation.trainer import Trainer

RIDGES = (1e-6, 1e-4, 1e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0)


@dataclass(frozen=True)
class Fit:
    """Every client's model, the clusters if the method finds any, and the settings that tuning chose."""

    models: Models
    labels: Array | None = None
    settings: dict[str, Any] = field(default_factory=dict)


def with_best_ridge(trainer: Trainer, train: Callable[[Trainer], Models]) -> Trainer:
    """The trainer whose ridge validates best, on the folds that GTVMin gets; as it is if it has no ridge."""
    folds = validation_folds(trainer)
    if trainer.learner.ridge is None or not folds:
        return trainer

    def loss(ridge: float) -> float:
        inners = [fold.with_ridge(ridge) for fold in folds]
        return sum(inner.evaluate(train(inner), "validation").loss_sums.sum() for inner in inners)

    return trainer.with_ridge(RIDGES[np.argmin([loss(ridge) for ridge in RIDGES])])
