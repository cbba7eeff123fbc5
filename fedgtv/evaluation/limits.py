"""How much work tuning spends, by the kind of model."""

from dataclasses import dataclass

from fedgtv.federation.clients import Clients

ENOUGH_VALIDATION_ROWS = 10_000


@dataclass(frozen=True)
class Limits:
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


QUADRATIC = Limits(folds=5, tol=1e-3, rounds=60, stride=1, passes=30, pass_rounds=12, pass_level=-2)
CONVEX = Limits(folds=3, tol=3e-3, rounds=30, stride=2, passes=6, pass_rounds=15, pass_level=-2)
NON_CONVEX = Limits(folds=1, tol=1e-3, rounds=40, stride=2, passes=3, pass_rounds=20, pass_level=0)
PREDICTIONS = Limits(folds=1, tol=1e-3, rounds=4, stride=2, passes=3, pass_rounds=2, pass_level=0)


def limits_of(clients: Clients) -> Limits:
    learner = clients.learner
    if not learner.parametric:
        return PREDICTIONS
    if not learner.convex:
        return NON_CONVEX
    return QUADRATIC if learner.quadratic else CONVEX


def validation_folds(clients: Clients) -> list[Clients]:
    """Views that each leave out one fold: as many as the limits allow, and fewer for many rows."""
    rows = clients.counts.sum()
    folds = clients.folds(limits_of(clients).folds)
    return folds and folds[: -(-ENOUGH_VALIDATION_ROWS // int(rows - folds[0].counts.sum()))]
