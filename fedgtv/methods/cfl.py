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
from fedgtv.methods.base import Fit
from fedgtv.methods.pooling import label_means, pool
from fedgtv.methods.training import Pooling, cluster_counts, local_fits, together, typical_curvature

MOST_CLIENTS = 5000  # it compares all pairs
LINKAGES = ("single", "average", "complete")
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
    ridge : float, optional
    """

    clusters: int | None = None

    def objection(self, clients: Clients) -> str | None:
        if clients.n_clients > MOST_CLIENTS:
            return (
                f"compares all pairs, so it takes at most {MOST_CLIENTS:,} clients, not {clients.n_clients:,}"
            )
        return super().objection(clients)

    def candidates(self, clients: Clients) -> dict[str, Candidates]:
        return {"clusters": cluster_counts(clients)} | super().candidates(clients)

    def fit(self, clients: Clients) -> Fit:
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
