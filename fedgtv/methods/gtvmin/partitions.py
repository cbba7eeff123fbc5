"""Plain clusters of clients, as many as validation can tell apart."""

from dataclasses import dataclass

import numpy as np
from scipy.cluster.hierarchy import fcluster, ward
from scipy.spatial.distance import pdist
from sklearn.metrics import pairwise_distances_argmin

from fedgtv.arrays import Array
from fedgtv.evaluation.paired import DOUBTFUL, gain, paired_z_score
from fedgtv.federation.clients import Clients
from fedgtv.federation.handles import Models
from fedgtv.graphs.representations import sketch
from fedgtv.methods.pooling import label_means, pool

SAMPLE = 2000  # clients in the dendrogram
SKETCH = 512
MOST_MOVES = 12
SETTLED = 0.002  # the share of clients that may still move
PATIENCE = 3  # cluster counts to try past the last that helped
GENEROUS, MOST_LEAP = 16, 100
CLEAR = 2.5  # standard errors
LARGE_GAIN = 0.15  # a small cluster cannot lead by many standard errors, however distinct it is


@dataclass(frozen=True)
class Partition:
    labels: Array
    centres: Array

    @property
    def count(self) -> int:
        return len(self.centres)


def search(clients: Clients, models: Models, parameters: Array) -> tuple[Partition, dict[int, float]]:
    """Split along a dendrogram of the models while that helps, then merge while that does no harm.

    `clients` leaves a fold out. Also returns the lowest mean validation loss of each number of clusters.
    """
    tried: dict[int, float] = {}

    def judged(labels: Array) -> tuple[Partition, Array]:
        partition = refine(clients, models, parameters, labels)
        clients.assign(shared := clients.copy(models), partition.centres, partition.labels)
        scores = clients.evaluate(shared, "validation")
        tried[partition.count] = min(scores.mean(scores.loss), tried.get(partition.count, np.inf))
        return partition, scores.loss_sums

    dendrogram = _Dendrogram(parameters, clients.schema.seed)
    best, losses = judged(np.zeros(clients.n_clients, int))
    # With many clusters the first few splits gain too little to notice, so begin with some leaps.
    helped = 1
    for count in dendrogram.likely_counts():
        partition, theirs = judged(dendrogram.labels(count))
        if _is_better(theirs, losses):
            best, losses, helped = partition, theirs, count
    count = helped
    while count < min(max(helped + PATIENCE, 1.25 * helped), len(dendrogram.sample)):
        count += 1 + count // 10
        partition, theirs = judged(dendrogram.labels(count))
        if _is_better(theirs, losses):
            best, losses, helped = partition, theirs, count
    while best.count > 1:
        partition, theirs = judged(_merged(best, clients.counts))
        if _is_better(losses, theirs):
            break
        best, losses = partition, theirs
    return best, dict(sorted(tried.items()))


def refine(clients: Clients, models: Models, parameters: Array, labels: Array) -> Partition:
    """Alternate a model for each cluster, and moving each client to the one that fits its rows best."""
    n, has_rows = len(labels), clients.counts > 0
    for moves_left in reversed(range(MOST_MOVES)):
        labels = np.unique(labels, return_inverse=True)[1]
        # Pooling costs a quadratic loss one round trip. For others the coupled models' mean is close enough.
        quadratic = clients.learner.quadratic
        centres = (
            pool(clients, clients.copy(models), labels)
            if quadratic
            else label_means(parameters, labels, clients.counts)
        )
        if len(centres) == 1 or not moves_left:
            break
        losses = clients.candidate_losses(centres, np.tile(np.arange(len(centres)), (n, 1)), models)
        moved = np.where(has_rows, losses.argmin(axis=1), labels)
        if np.mean(moved != labels) <= SETTLED:
            kept, labels = np.unique(moved, return_inverse=True)
            return Partition(labels, centres[kept])
        labels = moved
    return Partition(labels, centres)


def _is_better(ours: Array, theirs: Array) -> bool:
    return paired_z_score(ours, theirs) > (DOUBTFUL if gain(ours, theirs) > LARGE_GAIN else CLEAR)


def _merged(partition: Partition, counts: Array) -> Array:
    """The labels with the two clusters joined whose joining Ward's criterion minds least."""
    rows = np.bincount(partition.labels, counts) + 1
    first, second = np.triu_indices(partition.count, 1)
    pair = np.argmin(pdist(partition.centres, "sqeuclidean") / (1 / rows[first] + 1 / rows[second]))
    return np.where(partition.labels == second[pair], first[pair], partition.labels)


class _Dendrogram:
    """Ward's tree on a sample of the vectors; the others go to the nearest cluster."""

    def __init__(self, vectors: Array, seed: int) -> None:
        self.points = sketch(vectors, SKETCH, seed)
        self.sample = self.points[np.random.default_rng(seed).permutation(len(vectors))[:SAMPLE]]
        self.tree = ward(pdist(self.sample)) if len(self.sample) > 1 else None

    def likely_counts(self) -> list[int]:
        """Where the tree's heights jump most, and a generous count in case they do not."""
        most = min(len(self.sample) // 4, MOST_LEAP)
        if self.tree is None or most < 2:
            return []
        heights = self.tree[::-1, 2][:most] + 1e-6 * self.tree[-1, 2] + 1e-300
        return sorted({2 + int(np.argmax(heights[:-1] / heights[1:])), min(GENEROUS, most)})

    def labels(self, count: int) -> Array:
        labels = fcluster(self.tree, count, "maxclust") - 1
        return pairwise_distances_argmin(self.points, label_means(self.sample, labels, np.ones(len(labels))))
