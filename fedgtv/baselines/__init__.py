"""Other methods, trained on the same federation, data and model."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from fedgtv.baselines.base import Fit, with_best_ridge
from fedgtv.errors import unknown
from fedgtv.federation.effort import effort_of
from fedgtv.federation.pooling import pool
from fedgtv.federation.rounds import Models
from fedgtv.federation.trainer import Trainer


def local(trainer: Trainer) -> Fit:
    def train(trainer: Trainer) -> Models:
        return trainer.solve(sparse.csr_array((trainer.n_clients,) * 2), 0, tol=effort_of(trainer).tol).models

    trainer = with_best_ridge(trainer, train)
    return Fit(train(trainer), settings={"ridge": trainer.learner.ridge})


def pooled(trainer: Trainer) -> Fit:
    def train(trainer: Trainer) -> Models:
        return pool(trainer, np.zeros(trainer.n_clients, int), tol=effort_of(trainer).tol)[1]

    trainer = with_best_ridge(trainer, train)
    return Fit(train(trainer), settings={"ridge": trainer.learner.ridge})


BASELINES: dict[str, Callable[[Trainer], Fit]] = {"local": local, "global": pooled}


def choose_baselines(names: Any, trainer: Trainer) -> list[str]:
    """The baselines' names, checked before any training."""
    names = [
        str(name).strip().casefold() for name in (names.split(",") if isinstance(names, str) else names or ())
    ]
    for name in set(names) - BASELINES.keys():
        raise unknown("baseline", name, BASELINES)
    return list(dict.fromkeys(names))


def train_baseline(name: str, trainer: Trainer) -> tuple[Fit, dict[str, int]]:
    """The fit, and the rounds and bytes that it took, tuning included."""
    ledger = trainer.ledger
    ledger.phase, begin = name, len(ledger)

    def train() -> dict[str, Any]:
        fit = BASELINES[name](trainer)
        return {**vars(fit.models), "labels": fit.labels, "settings": fit.settings}

    saved = ledger.stage(name, train)
    fit = Fit(Models(saved["shared"], saved["private"]), saved["labels"], saved["settings"])
    return fit, {"rounds": len(ledger) - begin, "bytes": ledger.bytes_since(begin)}
