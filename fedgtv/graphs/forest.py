"""Approximate neighbours: compare points that share a leaf of a random tree, then neighbours' neighbours."""

import math
from collections.abc import Iterator

import numpy as np

from fedgtv.arrays import Array

TREES = 10
LEAF_SIZE = 192  # leaves hold between half this and this many points
SPLIT_DIMENSIONS = 32  # trees split in a projection of this size
REFINED_NEIGHBOURS = 10  # the refinement tries the square of this many candidates a point
CHUNK_NUMBERS = 200_000  # work arrays of about this size stay in the cache


def chunks(n: int, numbers_each: int) -> Iterator[slice]:
    step = max(1, CHUNK_NUMBERS // max(numbers_each, 1))
    return (slice(first, first + step) for first in range(0, n, step))


def squared_distances(points: Array, own: Array, others: Array) -> Array:
    """(m, c): from the points `own` (m,) to the points `others` (m, c)."""
    result = np.empty(others.shape, points.dtype)
    for part in chunks(len(own), others.shape[1] * points.shape[1]):
        differences = points.take(others[part], axis=0)
        differences -= points[own[part], None]
        result[part] = np.einsum("mcd,mcd->mc", differences, differences)
    return result


def approximate(points: Array, k: int, seed: int) -> Array:
    """(n, k) distinct other points, most of them among the k nearest. Needs n well above k."""
    width = max(k, REFINED_NEIGHBOURS)
    # Far outliers are pulled in, so that their squares fit single precision.
    points = np.clip(points, -1e15, 1e15, out=np.empty(points.shape, np.float32))
    found = np.full((len(points), width), -1)
    squares = np.full(found.shape, np.inf, np.float32)

    def offer(own: Array, candidates: Array, their_squares: Array) -> None:
        found[own], squares[own] = _best(
            np.hstack([found[own], candidates]), np.hstack([squares[own], their_squares]), width
        )

    for leaves, within in _leaf_distances(points, max(LEAF_SIZE, 4 * width), seed):
        picks = _smallest(within, width)
        candidates = np.take_along_axis(leaves, picks.reshape(len(leaves), -1), 1).reshape(-1, width)
        offer(leaves.ravel(), candidates, np.take_along_axis(within, picks, 2).reshape(-1, width))
    close = found[:, :REFINED_NEIGHBOURS].copy()
    for part in chunks(len(points), 8 * REFINED_NEIGHBOURS**2):
        own = np.arange(*part.indices(len(points)))
        candidates = close[close[own]].reshape(len(own), -1)
        their_squares = squared_distances(points, own, candidates)
        offer(own, candidates, np.where(candidates == own[:, None], np.inf, their_squares))
    return found[:, :k]


def _leaf_distances(points: Array, leaf_size: int, seed: int) -> Iterator[tuple[Array, Array]]:
    """Batches of leaves (b, m) of every tree, with the squared distances (b, m, m) inside each.

    A point's distance to itself is infinite, and so is the distance to any padding.
    """
    generator = np.random.default_rng(seed)
    for _ in range(TREES):
        leaves, padding = _leaves(points, leaf_size, generator)
        for part in chunks(len(leaves), leaves.shape[1] * max(leaves.shape[1], points.shape[1])):
            members = points.take(leaves[part], axis=0)
            members -= members[:, :1].copy()  # near the origin, little cancels below
            norms = np.einsum("bmd,bmd->bm", members, members)
            within = members @ (-2 * members.transpose(0, 2, 1))
            within += np.where(padding[part], np.float32(np.inf), norms)[:, None, :]
            within += norms[:, :, None]
            within[leaves[part, :, None] == leaves[part, None, :]] = np.inf
            yield leaves[part], within


def _leaves(points: Array, leaf_size: int, generator: np.random.Generator) -> tuple[Array, Array]:
    """Halve every branch along the line between two of its points. Some points repeat, as marked padding."""
    n, dimensions = points.shape
    if dimensions > SPLIT_DIMENSIONS:
        lines = points[generator.integers(n, size=(2, SPLIT_DIMENSIONS))]
        points = points @ np.linalg.qr((lines[0] - lines[1]).T)[0]
    depth = max(0, math.ceil(math.log2(n / leaf_size)))
    source = np.resize(generator.permutation(n), math.ceil(n / 2**depth) * 2**depth)
    slots = np.arange(len(source))[None]
    for _ in range(depth):
        members = points.take(source[slots], axis=0)
        branches = np.arange(len(slots))
        ends = members[branches, generator.integers(slots.shape[1], size=(2, len(slots)))]
        heights = (members @ (ends[0] - ends[1])[:, :, None])[:, :, 0]
        halves = np.argpartition(heights, slots.shape[1] // 2, axis=1)
        slots = np.take_along_axis(slots, halves, 1).reshape(2 * len(slots), -1)
    return source[slots], slots >= n


def _smallest(squares: Array, k: int) -> Array:
    """Where the k smallest lie along the last axis. Positions replace the values' last bits in a sort."""
    mask = (1 << squares.shape[-1].bit_length()) - 1
    keys = np.maximum(squares, 0).view(np.int32)
    keys &= ~mask
    keys |= np.arange(squares.shape[-1], dtype=np.int32)
    keys.sort()
    return keys[..., :k] & mask


def _best(candidates: Array, squares: Array, k: int) -> tuple[Array, Array]:
    """The k nearest distinct candidates of each row, sorted.

    Two 32-bit fields share one sort key, since sorting values is several times faster than argsort.
    """
    bits = np.maximum(squares, 0).view(np.int32).astype(np.int64)  # ordered as the floats are
    keys = np.sort(candidates << 32 | bits, axis=1)
    candidates, bits = keys >> 32, keys & 0xFFFFFFFF
    bits[:, 1:][candidates[:, 1:] == candidates[:, :-1]] = np.float32(np.inf).view(np.int32)
    keys = np.sort(bits << 32 | candidates & 0xFFFFFFFF, axis=1)[:, :k]
    return keys.astype(np.int32).astype(np.int64), (keys >> 32).astype(np.int32).view(np.float32)
