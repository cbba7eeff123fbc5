"""Nearest neighbours in near-linear time: exact where that is cheap, and approximate beyond."""

import math

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from fedgtv.arrays import Array
from fedgtv.errors import InputError
from fedgtv.graphs import forest
from fedgtv.support import checks

EXACT_POINTS = 4000  # up to here all pairs are compared
EXACT_DIMENSIONS = 6  # up to here a k-d tree is exact and near-linear at any size
GRID_SHIFT = math.sqrt(2) - 1  # keeps round numbers away from the boundaries of the grid's cells


def nearest(points: Array, k: int, seed: int = 0) -> tuple[Array, Array]:
    """Each point's k nearest other points and their Euclidean distances, nearest first; both (n, k).

    With fewer than k others, the rest of a row is -1 and infinity. Equal points link to both sides in a
    ring, so none becomes a hub. Distances are resolved to about 1e-7 of the points' spread.
    """
    k = checks.whole("k", k)
    points = np.asarray(points, dtype=float)
    if points.ndim != 2 or not np.isfinite(points).all():
        raise InputError(f"points must be a finite (n, dimensions) array; these have shape {points.shape}")
    indices, distances = np.full((len(points), k), -1), np.full((len(points), k), np.inf)
    k = min(k, len(points) - 1)
    if k > 0:
        cells, step = _on_grid(points)
        first, group = _distinct(cells)
        found, lengths = _search(cells[first] if len(first) < len(cells) else cells, k, seed)
        if len(first) < len(cells):
            found, lengths = _spread_over_copies(found, lengths, group, k)
        indices[:, :k], distances[:, :k] = found, lengths * step
    return indices, distances


def is_exact(points: Array) -> bool:
    return len(points) <= EXACT_POINTS or points.shape[1] <= EXACT_DIMENSIONS


def _on_grid(points: Array) -> tuple[Array, float]:
    """Centred whole-number coordinates and their unit, which rounding noise in the points does not change.

    The unit follows the bulk of the points, so that one far outlier does not merge all the others.
    """
    if points.shape[1] == 0:
        return np.zeros((len(points), 1)), 1.0
    sample = points[:: max(1, len(points) // 1000)]
    centre = np.median(sample, axis=0)
    spread, size = (np.quantile(np.abs(A).max(axis=1), 0.9) for A in (sample - centre, sample))
    if spread <= 1e-11 * max(size, 1):  # the bulk is one point, so the others set the scale
        spread = max(np.abs(points.max(axis=0) - centre).max(), np.abs(points.min(axis=0) - centre).max())
    step = math.ldexp(1, math.frexp(GRID_SHIFT * max(spread * 2.0**-24, size * 2.0**-32, 1e-300))[1])
    cells = points / step
    cells += GRID_SHIFT
    np.floor(cells, out=cells)
    cells -= np.floor(centre / step + GRID_SHIFT)
    return cells, step


def _distinct(cells: Array) -> tuple[Array, Array]:
    """The first point of each set of equal points, in order, and every point's set."""
    multipliers = np.random.default_rng(0).integers(2**64, size=cells.shape[1], dtype=np.uint64)
    bits = cells.view(np.uint64)
    # A whole number's low bits are zero as a float, so fold the high ones down before hashing.
    hashes = [(bits[part] ^ bits[part] >> 32) @ multipliers for part in forest.chunks(*cells.shape)]
    group, _ = pd.factorize(np.concatenate(hashes))
    return np.unique(group, return_index=True)[1], group


def _search(cells: Array, k: int, seed: int) -> tuple[Array, Array]:
    n, k = len(cells), min(k, len(cells) - 1)
    if k == 0:
        return np.empty((n, 0), int), np.empty((n, 0))
    if cells.shape[1] <= EXACT_DIMENSIONS:
        lengths, found = KDTree(cells).query(cells, k + 1)
        return found[:, 1:], lengths[:, 1:]
    found = _among_all(cells, k) if is_exact(cells) else forest.approximate(cells, k, seed)
    lengths = np.sqrt(forest.squared_distances(cells, np.arange(n), found))
    order = np.lexsort((found, lengths))
    return np.take_along_axis(found, order, 1), np.take_along_axis(lengths, order, 1)


def _among_all(cells: Array, k: int) -> Array:
    half_norms = np.einsum("ij,ij->i", cells, cells) / 2
    found = np.empty((len(cells), k), int)
    for part in forest.chunks(len(cells), len(cells)):
        scores = half_norms - cells[part] @ cells.T
        np.fill_diagonal(scores[:, part], np.inf)
        found[part] = np.argpartition(scores, k - 1, axis=1)[:, :k]
    return found


def _spread_over_copies(found: Array, lengths: Array, group: Array, k: int) -> tuple[Array, Array]:
    """From neighbouring sets of equal points to neighbouring points: own copies first, then set by set."""
    everyone, sizes = np.arange(len(group)), np.bincount(group)
    members, starts = np.argsort(group, kind="stable"), np.cumsum(sizes) - sizes
    rank = np.empty_like(members)
    rank[members] = everyone - starts[group[members]]
    sets = np.column_stack([np.arange(len(sizes)), found])
    lengths = np.column_stack([np.zeros(len(sizes)), lengths])
    indices, distances = np.empty((len(group), k), int), np.empty((len(group), k))
    column, taken = np.zeros(len(group), int), np.ones(len(group), int)  # the point itself counts as taken
    for slot in range(k):
        used_up = taken == sizes[sets[group, column]]
        column += used_up
        taken[used_up] = 0
        source = sets[group, column]
        offset = np.where(taken % 2, (taken + 1) // 2, -(taken // 2))  # 0, 1, -1, 2, ...: choices are mutual
        indices[:, slot] = members[starts[source] + (rank + offset) % sizes[source]]
        distances[:, slot] = lengths[group, column]
        taken += 1
    return indices, distances
