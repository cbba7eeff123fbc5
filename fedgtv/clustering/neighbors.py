"""The nearest-neighbour affinity of feature rows, some of which may be copies of each other."""

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.neighbors import kneighbors_graph

from fedgtv.clustering.affinity import Affinity, LandmarkKernel, as_affinity

FORMED_UP_TO = 10  # times the weights that as many different rows would have, or a million


def distinct_rows(X: np.ndarray) -> np.ndarray:
    """Each row's number among the different rows, in order of first appearance."""
    rows = np.ascontiguousarray(X + 0.0)  # adding 0 turns -0.0 into 0.0
    return pd.factorize(rows.view(f"V{rows.strides[0]}").ravel().astype(object))[0]


def neighbor_affinity(X: np.ndarray, n_neighbors: int, n_clusters: int = 1) -> tuple[Affinity, list[str]]:
    """Weight 1 where two rows are among each other's nearest, and 1/2 where only one is; and notes.

    Neighbours are sought among the different rows, or a row's copies would hide all others. A row's link
    to a neighbour is spread over that neighbour's copies, and its own copies count as further neighbours.
    """
    codes = distinct_rows(X)
    copies = np.bincount(codes)
    n, m = len(X), len(copies)
    used, notes = n_neighbors, []
    if m < n or m <= 2 * n_neighbors:
        # With more neighbours than a cluster has different rows, links would ignore the distances.
        used = min(n_neighbors, -(-m // n_clusters) - 1)
    if used < n_neighbors and n_clusters > 1:
        notes.append(
            f"{m} different rows in {n_clusters} clusters leave each {used} neighbour(s), not {n_neighbors}"
        )
    points = X[np.unique(codes, return_index=True)[1]]
    nearest = sparse.csr_array(kneighbors_graph(points - points.mean(axis=0), used) if used else (m, m))
    if m == n:
        return as_affinity((nearest + nearest.T) / 2), notes
    own = np.maximum(np.minimum(copies - 1, n_neighbors), used == 0)
    links = (nearest + sparse.diags_array(own.astype(float))) @ sparse.diags_array(1 / copies)
    kernel = sparse.csr_array((links + links.T) / 2)
    membership = sparse.csr_array((np.ones(n), (np.arange(n), codes)))
    if copies @ (kernel > 0) @ copies > max(10**6, FORMED_UP_TO * 2 * n * n_neighbors):
        return as_affinity(LandmarkKernel(membership, kernel)), notes
    return as_affinity(membership @ kernel @ membership.T), notes
