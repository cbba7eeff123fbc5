"""Partitions of the clients into 1, 2, 3, ... clusters, from their class means alone."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.cluster.hierarchy import fcluster, ward
from scipy.stats import median_abs_deviation

from fedgtv.arrays import Array
from fedgtv.graphs.class_means import LANDMARKS, ClassSummaries

FIRST_COUNTS, MOST_CLUSTERS = 8, 64
MOST_MOVES = 8
CLEAR = 2.0  # standard errors


@dataclass(frozen=True)
class Partitions:
    """`cuts` are distinct partitions in order of their counts, from one cluster on.

    `likeliest` is the place in `cuts` of the one that the class means support. `second` is that of a more
    daring proposal, made without each client's own offset and with no allowance for chance.
    """

    cuts: list[Array]
    likeliest: int
    second: int

    def count(self, place: int) -> int:
        return int(self.cuts[place].max()) + 1


def propose(summaries: ClassSummaries, seed: int) -> Partitions:
    """Partitions from the class means as they are, and from them without each client's own offset.

    An offset that all of a client's classes share may be what marks its cluster, or may hide that.
    A client without rows joins the first cluster.
    """
    cuts, likeliest = _search(summaries, seed, cautious=True)
    more, second = _search(_without_offsets(summaries), seed, cautious=False)
    if likeliest.any() and _refines(second, likeliest):  # both find the same clusters
        more, second = [], likeliest
    distinct = sorted({labels.tobytes(): labels for labels in cuts + more}.values(), key=np.max)
    places = {labels.tobytes(): place for place, labels in enumerate(distinct)}
    return Partitions(distinct, places[likeliest.tobytes()], places[second.tobytes()])


def common_refinement(partitions: list[Array]) -> Array:
    """Labels that two clients share if they share a cluster in every partition."""
    return np.unique(np.column_stack(partitions), axis=0, return_inverse=True)[1]


def _refines(fine: Array, coarse: Array) -> bool:
    return bool(common_refinement([fine, coarse]).max() == fine.max())


def _without_offsets(summaries: ClassSummaries) -> ClassSummaries:
    counts, means = summaries.counts, summaries.means
    offsets = np.einsum("ic,icl->il", counts / np.maximum(counts.sum(axis=1, keepdims=True), 1), means)
    return replace(summaries, means=(means - offsets[:, None]) * (counts > 0)[..., None])


def _search(summaries: ClassSummaries, seed: int, *, cautious: bool) -> tuple[list[Array], Array]:
    """Cut Ward's tree at each count, and then move every client to the cluster that predicts its means best.

    Returns the cuts and the likeliest of them. Counts go up to 8, and double while that is near the end.
    """
    holders = np.flatnonzero(summaries.counts.any(axis=1))
    if len(holders) < 2:
        return [together := np.zeros(len(summaries.counts), int)], together
    chosen = np.sort(np.random.default_rng(seed).permutation(holders)[:LANDMARKS])
    sample = summaries.take(chosen)
    tree = ward(sample.points(seed))
    most, limit = FIRST_COUNTS, min(len(chosen), MOST_CLUSTERS)
    while True:
        found = _cuts(sample, tree, min(most, limit))
        likeliest = _smallest_good_count({k: costs for k, (_, costs) in found.items()}, sample, cautious)
        if 4 * likeliest <= 3 * most or most >= limit:
            break
        most *= 2
    cuts = {}
    for count, (settled, _) in found.items():
        if count <= FIRST_COUNTS or abs(count - likeliest) <= FIRST_COUNTS // 2:
            labels = np.zeros(len(summaries.counts), int)
            if len(chosen) < len(holders):
                labels = _costs(summaries, *_totals(sample, settled)).argmin(axis=1)
            labels[chosen] = settled
            cuts[count] = _renumbered(labels)
    return list(cuts.values()), cuts[likeliest]


def _renumbered(labels: Array) -> Array:
    """The same partition with labels 0, 1, ... in the order in which they first occur."""
    return pd.factorize(labels)[0].astype(int)


def _cuts(sample: ClassSummaries, tree: Array, most: int) -> dict[int, tuple[Array, Array]]:
    """The best partition found for each count, with each client's cost in it.

    Under strong skew the tree errs, so each count also tries the next larger partition with a pair merged.
    """
    best: dict[int, tuple[Array, Array]] = {}
    for count in range(most, 0, -1):
        starts = [fcluster(tree, count, "maxclust")]
        if count + 1 in best:
            starts.append(_merged(sample, best[count + 1][0]))
        for start in starts:
            labels, costs = _settled(sample, _renumbered(start))
            reached = int(labels.max()) + 1
            if reached not in best or costs.sum() < best[reached][1].sum():
                best[reached] = labels, costs
    return best


def _smallest_good_count(costs: dict[int, Array], sample: ClassSummaries, cautious: bool) -> int:
    """The smallest count that no larger one clearly beats. If `cautious`, splits must also beat chance."""
    classes, lowest = np.count_nonzero(sample.counts, axis=1), min(costs.values(), key=np.sum)
    typical = np.median(lowest / classes)
    scatter = median_abs_deviation((lowest - typical * classes) / np.sqrt(classes), scale="normal")
    # Halving noise saves a client 2 / pi times the share of the noise along its longest axis. That share
    # is at most the costs' scatter over sqrt(2), and log 2 is a little more than 2 / pi.
    charge = min(scatter / np.sqrt(2), typical) * cautious
    # Gains are capped, or one client's huge gain would be its own standard error.
    cap = np.median(lowest)

    def beats(larger: int, smaller: int) -> bool:
        gains = np.clip(costs[smaller] - costs[larger], -cap, cap)
        error = max(np.sqrt(np.square(gains - gains.mean()).sum()), cap / 2)
        saved = gains.sum() - len(gains) * charge * np.log(larger / smaller)
        return bool(saved > CLEAR * error)

    return next(k for k in sorted(costs) if not any(beats(more, k) for more in costs if more > k))


def _settled(sample: ClassSummaries, labels: Array) -> tuple[Array, Array]:
    for moves_left in reversed(range(MOST_MOVES)):
        costs = _costs(sample, *_totals(sample, labels), labels)
        moved = costs.argmin(axis=1)
        if not moves_left or (moved == labels).all():
            break
        labels = _renumbered(moved)
    return labels, costs[np.arange(len(labels)), labels]


def _totals(sample: ClassSummaries, labels: Array) -> tuple[Array, Array]:
    """Each cluster's rows (classes, clusters) and summed features (classes, clusters, length)."""
    rows = np.eye(labels.max() + 1)[labels].T * sample.counts.T[:, None, :]
    return rows.sum(axis=2), rows @ sample.means.transpose(1, 0, 2)


def _costs(clients: ClassSummaries, rows: Array, sums: Array, labels: Array | None = None) -> Array:
    """(clients, clusters): the Gaussian negative log density of a client's means, up to a factor.

    A cluster predicts each class's mean with one extra row at the overall mean, which is zero. With `labels`,
    a client is first taken out of its own cluster, so that staying there has no advantage.
    """
    costs = np.zeros((len(clients.counts), rows.shape[1]))
    for c, noise in enumerate(clients.noise):
        held = np.flatnonzero(clients.counts[:, c])
        counts, means = clients.counts[held, c, None], clients.means[held, c]
        own = 0 if labels is None else counts * (labels[held, None] == np.arange(rows.shape[1]))
        others = rows[c] - own + 1
        # The distance from m to (sums - own m) / others is that from stretch m to sums / others.
        stretch = 1 + own / others
        squares = (
            np.square(stretch) * np.square(means).sum(axis=1, keepdims=True)
            - 2 * stretch * (means @ sums[c].T) / others
            + np.square(sums[c]).sum(axis=1) / np.square(others)
        )
        costs[held] += squares / (noise * (1 / counts + 1 / others)) + np.log1p(counts / others)
    return costs


def _merged(sample: ClassSummaries, labels: Array) -> Array:
    """The labels with the two clusters joined whose class means differ least, measured by their noise."""
    rows, sums = _totals(sample, labels)
    means = sums / np.maximum(rows, 1)[..., None]
    clusters = ClassSummaries(rows.T, means.transpose(1, 0, 2), sample.noise)
    first, second = np.triu_indices(rows.shape[1], 1)
    pair = np.argmin(clusters.compare(clusters)[0][first, second])
    return np.where(labels == second[pair], first[pair], labels)
