"""Placing clients on nodes so that few edges cross between nodes."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee

from fedgtv.arrays import Array

SMOOTHING_STEPS = 30


def place(graph: sparse.csr_array, n_parts: int) -> list[Array]:
    """Parts of nearly equal size, by recursive bisection along an approximate Fiedler vector."""
    n = graph.shape[0]
    if n_parts == 1 or n_parts >= n or graph.nnz == 0:
        return np.array_split(np.arange(n), n_parts)
    first_parts = n_parts // 2
    halves = np.split(np.argsort(_smooth_order(graph), kind="stable"), [n * first_parts // n_parts])
    return [
        half[part]
        for half, count in zip(map(np.sort, halves), (first_parts, n_parts - first_parts), strict=True)
        for part in place(graph[half][:, half], count)
    ]


def _smooth_order(graph: sparse.csr_array) -> Array:
    """Breadth-first ranks keep components together; averaging over neighbours then gathers communities."""
    values = np.argsort(reverse_cuthill_mckee(graph, symmetric_mode=True)).astype(float)
    degree = graph.sum(axis=1)
    for _ in range(SMOOTHING_STEPS):
        values = (values + np.divide(graph @ values, degree, out=values.copy(), where=degree > 0)) / 2
    return values
