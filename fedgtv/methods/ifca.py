"""IFCA (Ghosh et al. 2020): clients join the model that fits their rows best, and train it together."""

from dataclasses import dataclass

import numpy as np

from fedgtv.arrays import Array
from fedgtv.evaluation.tuning import Dial, cluster_counts, tuned
from fedgtv.federation.clients import Trainer
from fedgtv.federation.pooling import label_means, pool
from fedgtv.federation.rounds import Models
from fedgtv.methods.base import Fit, Stages, averaged, clustered, local_fits, together, typical_curvature

RESTARTS, NETWORK_RESTARTS = 10, 5
MOST_ITERATIONS = 30
NETWORK_ITERATIONS = 8  # clients can stand still at first, while the networks tell them too little
SETTLED = 0.002  # the share of clients that may still move
PASSES = 5  # in each round, for losses that cannot be pooled in one
SEED_STRENGTH = 0.1  # in typical curvatures; it keeps a first model from following its client's noise


@dataclass(frozen=True)
class Attempt:
    labels: Array
    models: Models
    loss: float
    """On the training rows, each under the model that its client joined."""


def ifca(trainer: Trainer) -> Fit:
    told, strength = trainer.plan.n_clusters, SEED_STRENGTH * typical_curvature(trainer)
    found: dict[tuple[int | None, int], Attempt] = {}

    def train(inner: Trainer, clusters: int) -> Stages:
        if (key := (inner.scope.fold, clusters)) not in found:  # another ridge keeps the clusters
            found[key] = _best_attempt(inner, clusters, strength)
        return clustered(inner, found[key].labels, found[key].models)

    return tuned(
        trainer, train, clusters=Dial([told], told) if isinstance(told, int) else cluster_counts(trainer)
    )


def _best_attempt(trainer: Trainer, count: int, strength: float) -> Attempt:
    """Restart from the local models of random clients, until the best clusters so far come up again."""
    start, holders = trainer.initial(), np.flatnonzero(trainer.counts)
    if count == 1 and trainer.learner.convex:  # a network must get as much training as with more clusters
        return Attempt(together(trainer), start, np.nan)
    own = local_fits(trainer, start, strength)
    rng, best = np.random.default_rng([trainer.schema.seed, count]), None
    for _ in range(RESTARTS if trainer.learner.convex else NETWORK_RESTARTS):
        attempt = _alternate(trainer, own, own.shared[rng.permutation(holders)[:count]])
        if best and _same_clusters(attempt.labels, best.labels):
            break
        best = attempt if best is None or attempt.loss < best.loss else best
    assert best is not None
    return best


def _alternate(trainer: Trainer, own: Models, table: Array) -> Attempt:
    labels, private = np.full(trainer.n_clients, -1), own.private
    for number in range(2, 2 + MOST_ITERATIONS):
        before, (labels, loss) = labels, _join(trainer, table, private)
        models = Models(table[labels], private)
        if np.mean(labels != before) <= SETTLED and (trainer.learner.convex or number > NETWORK_ITERATIONS):
            break
        if trainer.learner.quadratic:
            models = pool(trainer, labels, models)[1]
        else:
            models = averaged(trainer, models, labels, number, passes=PASSES)
        table, private = label_means(models.shared, labels, trainer.counts), models.private
    return Attempt(labels, models, loss)


def _join(trainer: Trainer, table: Array, private: Array) -> tuple[Array, float]:
    """Each client's cluster, and the total loss. No cluster is left empty: it takes a badly fitted client."""
    counts, clusters = trainer.counts, np.arange(len(table))
    losses = trainer.candidate_losses(table, np.tile(clusters, (len(counts), 1)), private)
    labels, lowest = losses.argmin(axis=1), losses.min(axis=1)
    labels[counts == 0] = np.bincount(labels, counts).argmax()
    for empty in np.setdiff1d(clusters, labels):
        spare = (np.bincount(labels, counts > 0)[labels] > 1) & (counts > 0)
        labels[np.where(spare, lowest, -np.inf).argmax()] = empty
    return labels, float(lowest @ counts)


def _same_clusters(ours: Array, theirs: Array) -> bool:
    return np.unique([ours, theirs], axis=1).shape[1] == ours.max() + 1
