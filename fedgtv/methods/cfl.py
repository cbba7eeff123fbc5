"""Clustered FL (Sattler et al. 2020): split a cluster that has settled by its clients' updates."""

from dataclasses import dataclass

import numpy as np
from scipy.cluster.hierarchy import linkage, to_tree
from scipy.spatial.distance import squareform
from sklearn.metrics.pairwise import cosine_distances
from sklearn.preprocessing import normalize

from fedgtv.arrays import Array
from fedgtv.evaluation.limits import effort_of
from fedgtv.evaluation.tuning import cluster_counts, tuned
from fedgtv.federation.clients import Trainer
from fedgtv.federation.pooling import label_means, pool
from fedgtv.federation.rounds import Models
from fedgtv.methods.base import Fit, Stages, clustered, local_fits, together, typical_curvature

MOST_CLIENTS = 5000  # it compares all pairs
LINKAGES = ("single", "average", "complete")


@dataclass(frozen=True)
class Level:
    labels: Array
    models: Models


def cfl(trainer: Trainer) -> Fit:
    """Validation picks the number of splits, which the paper leaves to thresholds on the updates' norms."""
    strength = typical_curvature(trainer)
    trees: dict[int | None, list[Level]] = {}

    def train(inner: Trainer, clusters: int) -> Stages:
        levels = trees.setdefault(inner.scope.fold, [])  # another ridge keeps the clusters
        if not levels:
            levels.append(_settled(inner, together(inner), inner.initial()))
        while len(levels) < clusters:
            levels.append(_split(inner, levels[-1], strength))
        # A network that went on from its last split would gain by the longer training alone.
        start = levels[clusters - 1 if inner.learner.convex else 0].models
        return clustered(inner, levels[clusters - 1].labels, start)

    return tuned(trainer, train, clusters=cluster_counts(trainer))


def _settled(trainer: Trainer, labels: Array, start: Models) -> Level:
    effort = effort_of(trainer)
    return Level(labels, pool(trainer, labels, start, tol=effort.tol, rounds=effort.rounds)[1])


def _split(trainer: Trainer, level: Level, strength: float) -> Level:
    """Halve the cluster whose clients pull hardest. Clients without rows stay where they are."""
    models, labels, counts = level.models, level.labels.copy(), trainer.counts
    updates = local_fits(trainer, models, strength).shared - models.shared
    updates -= label_means(updates, labels, counts)[labels]  # 0 already, where a model has fully settled
    divisible = np.bincount(labels, counts > 0) > 1
    if not divisible.any():
        return level
    unrest = np.bincount(labels, counts * np.square(updates).sum(axis=1))
    members = np.flatnonzero((labels == np.where(divisible, unrest, -1).argmax()) & (counts > 0))
    labels[members[_half(normalize(updates[members]))]] = labels.max() + 1
    return _settled(trainer, labels, models)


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
