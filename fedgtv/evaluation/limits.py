"""How much work tuning spends, by the kind of model."""

from dataclasses import dataclass

from fedgtv.federation.clients import Trainer

ENOUGH_VALIDATION_ROWS = 10_000


@dataclass(frozen=True)
class Effort:
    folds: int
    """The most validation folds."""
    tol: float
    """The tolerance of every solve but the final one."""
    rounds: int
    """The most rounds for one alpha on the path."""
    stride: int
    """Half decades between the alphas on the path."""
    passes: int
    """The most passes of rewiring."""
    pass_rounds: int
    """The most rounds between two passes."""
    pass_level: int
    """Alpha while rewiring, in half decades above its natural scale."""


QUADRATIC = Effort(folds=5, tol=1e-3, rounds=60, stride=1, passes=30, pass_rounds=12, pass_level=-2)
CONVEX = Effort(folds=3, tol=3e-3, rounds=30, stride=2, passes=6, pass_rounds=15, pass_level=-2)
NON_CONVEX = Effort(folds=1, tol=1e-3, rounds=40, stride=2, passes=3, pass_rounds=20, pass_level=0)
PREDICTIONS = Effort(folds=1, tol=1e-3, rounds=4, stride=2, passes=3, pass_rounds=2, pass_level=0)


def effort_of(trainer: Trainer) -> Effort:
    learner = trainer.learner
    if not learner.parametric:
        return PREDICTIONS
    if not learner.convex:
        return NON_CONVEX
    return QUADRATIC if learner.quadratic else CONVEX


def validation_folds(trainer: Trainer) -> list[Trainer]:
    """Trainers that each leave out one fold: as many as the effort allows, and fewer for many rows."""
    rows = trainer.counts.sum()
    folds = trainer.folds(effort_of(trainer).folds)
    return folds and folds[: -(-ENOUGH_VALIDATION_ROWS // int(rows - folds[0].counts.sum()))]
