"""Clustered FL (Sattler et al. 2020): split a cluster that has settled by its clients' updates."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.cluster.hierarchy import linkage, to_tree
from scipy.spatial.distance import squareform
from sklearn.metrics.pairwise import cosine_distances
from sklearn.preprocessing import normalize

from fedgtv.arrays import Array
from fedgtv.evaluation.limits import limits_of
from fedgtv.evaluation.tuning import Candidates
from fedgtv.federation.clients import Clients
from fedgtv.federation.handles import Models
from fedgtv.methods.base import Fit, round_budget
from fedgtv.methods.local_steps import Steps, step_candidates, step_objection
from fedgtv.methods.pooling import label_means, pool
from fedgtv.methods.training import Pooling, cluster_counts, local_fits, together, typical_curvature
from fedgtv.support import checks

MOST_CLIENTS = 5000  # it compares all pairs
LINKAGES = ("single", "average", "complete")
PAPERS_SETTINGS = ("eps1", "eps2", "gamma_max", "passes", "learning_rate")
Level = dict[str, Any]
"""The "labels" after some splits, a "table" with the model of each, and the clients' "models"."""


@dataclass(frozen=True, kw_only=True)
class CFL(Pooling):
    """Clusters are halved by the cosines of their clients' updates.

    Parameters
    ----------
    clusters : int, optional
        Validation picks their number, which the paper leaves to thresholds on the updates' norms.
    rounds : int, optional
        Rounds of the clusters' final models.
    paper : bool, default=False
        The paper's form: federated averaging in each cluster, which splits by the next three settings.
    eps1, eps2 : float
        A cluster may split when its mean update is shorter than `eps1`, and a client's longer than `eps2`.
    gamma_max : float, default=0
        It does if ``sqrt((1 - c) / 2)`` is above this, where c is the largest cosine across the best cut.
    passes, learning_rate : optional
        The local steps of the paper's form.
    ridge : float, optional
    """

    clusters: int | None = None
    paper: bool = False
    eps1: float | None = None
    eps2: float | None = None
    gamma_max: float | None = None
    passes: int | None = None
    learning_rate: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("eps1", "eps2", "gamma_max"):
            if getattr(self, name) is not None:
                checks.number(name, getattr(self, name))

    def objection(self, clients: Clients) -> str | None:
        if clients.n_clients > MOST_CLIENTS:
            return (
                f"compares all pairs, so it takes at most {MOST_CLIENTS:,} clients, not {clients.n_clients:,}"
            )
        if not self.paper:
            given = [name for name in PAPERS_SETTINGS if getattr(self, name) is not None]
            return f"takes {given[0]} only with paper=True" if given else super().objection(clients)
        if self.eps1 is None or self.eps2 is None or self.clusters:
            return "needs the thresholds eps1 and eps2, in place of clusters, in the paper's form"
        return super().objection(clients) or step_objection(clients, self.learning_rate)

    def candidates(self, clients: Clients) -> dict[str, Candidates]:
        if self.paper:
            return step_candidates(clients, self.learning_rate) | super().candidates(clients)
        return {"clusters": cluster_counts(clients)} | super().candidates(clients)

    def fit(self, clients: Clients) -> Fit:
        if self.paper:
            return self._fit_as_in_paper(clients)
        search = clients.unobserved()  # another ridge keeps the clusters
        first = level = search.once(
            "1 cluster", lambda view: _settled(view, view.new_models(), together(view), None)
        )
        for count in range(2, (self.clusters or 1) + 1):
            level = search.once(f"{count} clusters", partial(_split, level=level))
        labels, table = level["labels"], level["table"]
        if not clients.learner.convex:  # going on from its last split, it would gain by longer training alone
            level, table = first, np.repeat(first["table"], len(table), axis=0)
        models = clients.copy(level["models"])
        self.pool(clients, models, labels, table)
        return Fit(models, labels)

    def _fit_as_in_paper(self, clients: Clients) -> Fit:
        """An absent client counts towards a split with its last update."""
        models, steps = clients.new_models(), Steps(self.passes or 1, self.learning_rate, send="each")
        W = np.tile(clients.learner.initial(), (clients.n_clients, 1))
        state = {"W": W, "updates": np.zeros_like(W), "labels": together(clients)}
        for _ in clients.rounds(self.rounds or round_budget(clients), models, state):
            reply, W, updates, labels = (
                clients.run(steps, models),
                state["W"],
                state["updates"],
                state["labels"],
            )
            updates[reply.heard] = (reply["parameters"] - W)[reply.heard]
            for members in [np.flatnonzero(labels == label) for label in range(labels.max() + 1)]:
                if (weights := (clients.counts * reply.heard)[members]).any():
                    mean = np.average(updates[members], 0, weights)
                    W[members] += mean
                    known = members[updates[members].any(axis=1)]
                    labels[known[self._leaving(mean, updates[known])]] = labels.max() + 1
            clients.assign(models, W)
        return Fit(models, state["labels"])

    def _leaving(self, mean: Array, updates: Array) -> list[int]:
        """One side of the cut whose largest cosine across is least, if the thresholds allow a split."""
        assert self.eps1 is not None and self.eps2 is not None
        lengths = np.linalg.norm(updates, axis=1)
        if len(updates) < 2 or np.linalg.norm(mean) >= self.eps1 or lengths.max() <= self.eps2:
            return []
        root = to_tree(linkage(squareform(cosine_distances(updates), checks=False), "single"))
        return root.right.pre_order() if np.sqrt(root.dist / 2) > (self.gamma_max or 0) else []


def _settled(clients: Clients, models: Models, labels: Array, start: Array | None) -> Level:
    limits = limits_of(clients)
    table = pool(clients, models, labels, start, tol=limits.tol, rounds=limits.rounds)
    return {"labels": labels, "table": table, "models": models}


def _split(clients: Clients, level: Level) -> Level:
    """Halve the cluster whose clients pull hardest. Clients without rows stay where they are."""
    labels, table, counts = level["labels"].copy(), level["table"], clients.counts
    divisible = np.bincount(labels, counts > 0) > 1
    if not divisible.any():
        return level
    updates = local_fits(clients, clients.copy(level["models"]), typical_curvature(clients)) - table[labels]
    updates -= label_means(updates, labels, counts)[labels]  # 0 already, where a model has fully settled
    pulls = np.bincount(labels, counts * np.square(updates).sum(axis=1))
    parent = np.where(divisible, pulls, -1).argmax()
    members = np.flatnonzero((labels == parent) & (counts > 0))
    labels[members[_half(normalize(updates[members]))]] = len(table)
    return _settled(clients, clients.copy(level["models"]), labels, np.vstack([table, table[parent]]))


def _half(directions: Array) -> Array:
    """Single linkage gives the paper's cut, whose largest cosine across is least, but one noisy client
    defeats it. So other linkages propose a cut too, and the one that separates the directions most is taken.
    """
    centred = directions - directions.mean(axis=0)
    distances = squareform(cosine_distances(directions), checks=False)
    halves = [np.array(to_tree(linkage(distances, method)).right.pre_order()) for method in LINKAGES]
    return max(
        halves,
        key=lambda half: (
            np.square(centred[half].sum(axis=0)).sum() / (len(half) * (len(centred) - len(half)))
        ),
    )
