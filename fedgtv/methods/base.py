"""What a baseline returns, and the kinds of training that several of them are made of."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedgtv.arrays import Array
from fedgtv.federation.clients import Trainer
from fedgtv.federation.pooling import label_means, pool
from fedgtv.federation.rounds import Models

CONVEX_PASSES = (8, 32, 128, 512)
FIT_PASSES = 25
TOL = 3e-4  # on the gradient; no score changes past this
ROUNDS_PER_RIDGE = 40


@dataclass(frozen=True)
class Fit:
    """Every client's model, the clusters if the method finds any, and the settings that tuning chose."""

    models: Models
    labels: Array | None = None
    settings: dict[str, Any] = field(default_factory=dict)


Stages = Iterator[Fit]
"""The fits along one training, of which validation picks where to stop."""


def together(trainer: Trainer) -> Array:
    return np.zeros(trainer.n_clients, int)


def budget(trainer: Trainer) -> list[range]:
    """The rounds that GTVMin gets for a model that is not convex, in stretches that double."""
    most = trainer.plan.options.max_rounds or trainer.solver.default_rounds
    return _stretches(sorted({-(-most // share) for share in (16, 8, 4, 2, 1)}))


def typical_curvature(trainer: Trainer) -> float:
    """That of a quadratic with the clients' mean loss and slope at the start: the unit of strengths."""
    if "gradient" not in trainer.learner.offers:
        return 1.0
    value, slope = (float(np.abs(values).mean()) for values in trainer.steepness())
    return slope / (2 * value) if value and slope else 1.0


def pulled(trainer: Trainer, models: Models, anchor: Array, strength: float, passes: range) -> Models:
    """One round trip of local passes on each client's mean loss + strength / 2 ||w - anchor||^2."""
    weighted = trainer.plan.options.weight_by_rows
    weights = trainer.counts / trainer.federation.roster.counts.mean() if weighted else 1.0
    strengths = strength * np.where(trainer.counts > 0, weights, 1.0)
    return trainer.local_pass(models, anchor, strengths, passes.start, len(passes))


def local_fits(trainer: Trainer, start: Models, strength: float) -> Models:
    """Enough training to tell clients apart. A network's first steps show mostly a client's classes."""
    return pulled(
        trainer, start, start.shared, strength, range(1, 2 if trainer.learner.convex else 1 + FIT_PASSES)
    )


def averaged(
    trainer: Trainer, models: Models, labels: Array, number: int, strength: float = 0.0, passes: int = 1
) -> Models:
    """Round `number` of federated averaging within each label."""
    first = (number - 1) * passes + 1
    trained = pulled(trainer, models, models.shared, strength, range(first, first + passes))
    return Models(label_means(trained.shared, labels, trainer.counts)[labels], trained.private)


def alone(trainer: Trainer, start: Models, strength: float = 0.0) -> Stages:
    """Every client trains by itself, drawn towards where it starts."""
    learner, models = trainer.learner, start
    exact = learner.quadratic or not learner.parametric
    for passes in (
        [range(1, 2)] if exact else _stretches(CONVEX_PASSES) if learner.convex else budget(trainer)
    ):
        models = pulled(trainer, models, start.shared, strength, passes)
        yield Fit(models, settings={} if exact else {"passes": passes[-1]})


def pooled(trainer: Trainer, labels: Array, start: Models | None = None) -> Stages:
    """One model for each label, trained on all its clients' rows."""
    if trainer.learner.convex:
        # Stopping early acts like a ridge, so the final fit must stop where the validated ones did.
        rounds = None if trainer.learner.ridge is None else ROUNDS_PER_RIDGE
        yield Fit(pool(trainer, labels, start, tol=TOL, rounds=rounds)[1])
    else:
        yield from averaging(trainer, labels, start or trainer.initial())


def averaging(
    trainer: Trainer, labels: Array, models: Models, strength: float = 0.0, passes: int = 1
) -> Stages:
    for stretch in budget(trainer):
        for number in stretch:
            models = averaged(trainer, models, labels, number, strength, passes)
        yield Fit(models, settings={"rounds": stretch[-1]})


def clustered(trainer: Trainer, labels: Array, start: Models | None = None) -> Stages:
    """`pooled`, for a method that is judged by its clusters too."""
    return (Fit(fit.models, labels, fit.settings) for fit in pooled(trainer, labels, start))


def _stretches(ends: Any) -> list[range]:
    return [range(done + 1, end + 1) for done, end in zip([0, *ends], ends, strict=False)]
