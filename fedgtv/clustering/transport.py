"""Assigning members to clusters of given sizes at the least cost."""

import numpy as np

EXACT_UP_TO = 3000
SETTLED_SHARE = 0.75


def assign(costs: np.ndarray, counts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A label for each row of the (m, k) costs, with exactly counts[c] rows in cluster c.

    The network simplex is exact but superlinear. Past EXACT_UP_TO rows, prices from a sample settle
    the rows with the clearest preference, again and again, until few enough are left.
    """
    labels = costs.argmin(axis=1)
    if np.array_equal(np.bincount(labels, minlength=len(counts)), counts):
        return labels
    costs = costs - costs.min(axis=1, keepdims=True)
    costs /= costs.max() or 1.0
    costs += 1e-9 * rng.random(costs.shape)  # ties would hide every preference
    rows, counts = np.arange(len(costs)), counts.copy()
    while len(rows) > EXACT_UP_TO and np.count_nonzero(counts) > 1:
        clusters = np.flatnonzero(counts)
        net = costs[np.ix_(rows, clusters)]
        net -= _simplex(net[rng.choice(len(rows), EXACT_UP_TO // 2, replace=False)], counts[clusters])[1]
        preferred = clusters[net.argmin(axis=1)]
        best_two = np.partition(net, 1, axis=1)[:, :2]
        clearest_first = np.argsort(best_two[:, 0] - best_two[:, 1])
        settled = np.zeros(len(rows), dtype=bool)
        for cluster in clusters:
            willing = clearest_first[preferred[clearest_first] == cluster]
            taken = willing[: int(np.ceil(SETTLED_SHARE * min(len(willing), counts[cluster])))]
            settled[taken] = True
            counts[cluster] -= len(taken)
        labels[rows[settled]] = preferred[settled]
        rows = rows[~settled]
    clusters = np.flatnonzero(counts)
    if len(clusters) == 1:
        labels[rows] = clusters[0]
    elif len(rows):
        labels[rows] = clusters[_simplex(costs[np.ix_(rows, clusters)], counts[clusters])[0].argmax(axis=1)]
    return labels


def _simplex(costs: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The optimal plan and the clusters' prices, for counts scaled to the number of rows."""
    import ot  # it loads torch, which takes seconds

    demand = counts * (len(costs) / counts.sum())
    plan, log = ot.emd(np.ones(len(costs)), demand, np.ascontiguousarray(costs), numItermax=10**9, log=True)
    return plan, log["v"]
