"""The settings and the kinds of training that several built-in methods share."""

from dataclasses import dataclass

import numpy as np

from fedgtv.arrays import Array
from fedgtv.evaluation.tuning import Candidates
from fedgtv.federation.clients import Clients
from fedgtv.federation.handles import Models
from fedgtv.federation.operations import LocalTraining, Steepness
from fedgtv.methods.base import Method, round_budget
from fedgtv.methods.pooling import pool
from fedgtv.support import checks

RIDGE = Candidates((1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0, 100.0), 1e-3)
QUADRATIC_RIDGE = Candidates(
    (0.0, 1e-4, 1e-3, 1e-2, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0, 1e3, 1e4), 1e-3, 3
)
CLUSTER_COUNTS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 32, 48, 64)
CONVEX_PASSES = (8, 32, 128, 512)
FIT_PASSES = 25
TOL = 3e-4  # on the gradient; no score changes past this
ROUNDS_PER_RIDGE = 40


@dataclass(frozen=True, kw_only=True)
class Baseline(Method):
    """A built-in method. Its `ridge` is tuned for the built-in linear models."""

    rounds: int | None = None
    ridge: float | None = None

    def __post_init__(self) -> None:
        for name in ("rounds", "passes", "clusters"):
            if getattr(self, name, None) is not None:
                checks.whole(name, getattr(self, name))
        for name in ("ridge", "strength"):
            if getattr(self, name, None) is not None:
                checks.number(name, getattr(self, name))
        if (rate := getattr(self, "learning_rate", None)) is not None:
            checks.number("learning_rate", rate, positive=True)
        checks.flag("paper", getattr(self, "paper", False))

    def candidates(self, clients: Clients) -> dict[str, Candidates]:
        learner = clients.learner
        return {} if learner.ridge is None else {"ridge": QUADRATIC_RIDGE if learner.quadratic else RIDGE}


@dataclass(frozen=True, kw_only=True)
class Pooling(Baseline):
    """A method that ends by fitting one model to the rows of each of some sets of clients."""

    def candidates(self, clients: Clients) -> dict[str, Candidates]:
        return super().candidates(clients) | ({} if clients.learner.convex else {"rounds": stops(clients)})

    def objection(self, clients: Clients) -> str | None:
        if clients.learner.parametric:
            return None
        return (
            "fits one model to several clients' rows, which a scikit-learn estimator cannot do without "
            "moving them; choose from local, fedavg, fedavg_ft, ditto"
        )

    def pool(self, clients: Clients, models: Models, labels: Array, start: Array | None = None) -> Array:
        # Stopping early acts like a ridge, so the final fit must stop where the validated ones did.
        rounds = self.rounds or (None if clients.learner.ridge is None else ROUNDS_PER_RIDGE)
        return pool(clients, models, labels, start, tol=TOL, rounds=rounds)


def together(clients: Clients) -> Array:
    return np.zeros(clients.n_clients, int)


def stops(clients: Clients) -> Candidates:
    """Rounds within the budget at which training may stop, each twice the last."""
    rounds = _doubling(round_budget(clients))
    return Candidates(rounds, rounds[-1], reached_in=rounds)


def cluster_counts(clients: Clients) -> Candidates:
    counts = [count for count in CLUSTER_COUNTS if count <= clients.n_clients]
    return Candidates(counts, 1, patience=3, prefer_smaller=True)


def typical_curvature(clients: Clients) -> float:
    """That of a quadratic with the clients' mean loss and slope at the start: the unit of strengths."""
    if "gradient" not in clients.learner.offers:
        return 1.0
    means = clients.once(
        "steepness", lambda view: dict(view.with_ridge(clients.base_learner.ridge).run(Steepness()))
    )
    value, slope = float(means["value"]), float(means["slope"])
    return slope / (2 * value) if value and slope else 1.0


def local_fits(clients: Clients, models: Models, strength: float) -> Array:
    """Enough training to tell clients apart. A network's first steps show mostly a client's classes."""
    training = LocalTraining(1 if clients.learner.convex else FIT_PASSES, strength, "each", first_pass=1)
    return clients.run(training, models)["parameters"]


def pass_candidates(clients: Clients) -> dict[str, Candidates]:
    """For `train_alone`, whose k-th round reaches the k-th of these."""
    passes = _pass_counts(clients)
    return (
        {}
        if len(passes) == 1
        else {"passes": Candidates(passes, passes[-1], reached_in=range(1, len(passes) + 1))}
    )


def train_alone(clients: Clients, models: Models, passes: int | None, strength: float = 0.0) -> None:
    """Every client trains by itself, drawn towards where it starts. Ever more passes share a round trip."""
    usual = _pass_counts(clients)
    ends = [0, *(count for count in usual if count < (passes or usual[-1])), passes or usual[-1]]
    for number in clients.rounds(len(ends) - 1, models, {}, everyone=True):
        count, first = ends[number] - ends[number - 1], ends[number - 1] + 1
        clients.run(LocalTraining(count, strength, None, keep_anchor=True, first_pass=first), models)


def _pass_counts(clients: Clients) -> list[int]:
    learner = clients.learner
    if learner.quadratic or not learner.parametric:
        return [1]
    return list(CONVEX_PASSES) if learner.convex else _doubling(round_budget(clients))


def _doubling(most: int) -> list[int]:
    return sorted({-(-most // share) for share in (16, 8, 4, 2, 1)})
