"""Where to draw a graph's clients, and which edges to show, in time linear in the graph's size."""

import numpy as np
import pandas as pd
from scipy import sparse

from fedgtv.arrays import Array

FORCE_LIMIT = 300  # clients; the forces are between all pairs
DRAWN_CLIENTS = 2000
DRAWN_EDGES = 1500
STEPS = 80
GOLDEN_ANGLE = np.pi * (3 - np.sqrt(5))


def sample(count: int, most: int) -> Array:
    """The same random choice every time, in random order so that no colour is drawn on top."""
    return np.random.default_rng(0).permutation(count)[:most]


def lay_out(graph: sparse.csr_array, labels: Array) -> tuple[Array, Array, Array]:
    """(n, 2) positions, the clients to draw, and (m, 2) edges: all, or a uniform sample with their ends."""
    n, upper = graph.shape[0], sparse.triu(graph, 1, format="coo")
    edges = np.column_stack([upper.row, upper.col])[sample(upper.nnz, DRAWN_EDGES)]
    drawn = pd.unique(np.append(sample(n, DRAWN_CLIENTS), edges))
    positions = np.zeros((n, 2))
    positions[drawn] = _discs(labels[drawn])
    if n <= FORCE_LIMIT and upper.nnz:
        positions = _relaxed(positions, graph.toarray())
    return positions, drawn, edges


def _discs(labels: Array) -> Array:
    """Each label's points fill a disc like a sunflower's seeds, and the discs stand on a ring."""
    _, codes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    ranks = pd.Series(codes).groupby(codes).cumcount().to_numpy()
    arcs = 2.8 * np.sqrt(sizes)
    ring = max(arcs.sum() / (2 * np.pi) * 1.15, arcs.max() / 2)
    centres = ring * np.exp(2j * np.pi * (np.cumsum(arcs) - arcs / 2) / arcs.sum())
    points = centres[codes] + np.sqrt(ranks + 0.5) * np.exp(1j * GOLDEN_ANGLE * ranks)
    return np.column_stack([points.real, points.imag])


def _relaxed(positions: Array, weights: Array) -> Array:
    """Edges pull and all pairs push. Gravity keeps components near, where networkx's layout scatters them."""
    n, points = len(positions), positions @ np.array([1, 1j])
    pull = weights * (2 * n / weights.sum())
    for step in np.linspace(0.15 * np.sqrt(n), 0.01, STEPS):
        apart = points[:, None] - points
        push = 1 / (apart.real**2 + apart.imag**2 + 0.01)
        force = ((push - pull) * apart).sum(axis=1) - 0.35 * points
        points = points + 0.25 * force / np.maximum(1, 0.25 * np.abs(force) / step)
    return np.column_stack([points.real, points.imag])
