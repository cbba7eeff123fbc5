"""The Gaussian mechanism on each client's mean of a function of one row."""

import math
from collections.abc import Callable, Iterator
from secrets import token_bytes

import numpy as np
from scipy.special import ndtri

from fedgtv.arrays import Array
from fedgtv.data.rows import Rows
from fedgtv.models.base import Learner, Losses, Shard

BATCH_NUMBERS = 2**21
GRID = 2.0**-10  # of the noise's standard deviation
PerRow = Callable[[Losses, Array], Array]
"""From losses in which every row is a client of its own, and the rows' owners, to a vector a row."""


def clipped_means(rows: Rows, learner: Learner, classified: bool, per_row: PerRow, clip: float) -> Array:
    """Each client's mean of its rows' vectors, each shortened to length `clip` at most.

    Replacing one of m rows moves it by at most 2 clip / m. A row with an undeclared class, or whose vector is
    not finite, counts as zero, since an error would betray it.
    """
    if not len(rows.y):  # a blank row tells the vectors' length
        blank = Rows(np.zeros((1, *rows.X.shape[1:])), np.zeros(1, rows.y.dtype), np.ones(1, int))
        return np.zeros((rows.n_clients, clipped_means(blank, learner, classified, per_row, clip).shape[1]))
    sums = np.zeros((rows.n_clients, 0))
    for batch in _batches(len(rows.y), learner.size):
        X, y, owners = rows.X[batch], rows.y[batch], rows.owner[batch]
        usable = y >= 0 if classified else np.ones(len(y), bool)
        ones = np.ones(len(y), int)
        losses = learner.losses(Shard(Rows(X, y * usable, ones), ones * 1.0, owners, owners.tolist()))
        losses.private = np.tile(learner.initial_private(), (len(y), 1))
        with np.errstate(all="ignore"):
            vectors = np.asarray(per_row(losses, owners), float)
            lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
            vectors = np.where(
                usable[:, None] & np.isfinite(lengths), vectors * (clip / np.maximum(lengths, clip)), 0
            )
        if not sums.size:
            sums = np.zeros((rows.n_clients, vectors.shape[1]))
        clients, starts = np.unique(owners, return_index=True)
        sums[clients] += np.add.reduceat(vectors, starts)
    return sums / np.maximum(rows.counts, 1)[:, None]


def add_noise(means: Array, counts: Array, diameter: float, multiplier: float) -> Array:
    """Noise for means of `counts` vectors, no two of them over `diameter` apart. No rows give 0."""
    deviations = (multiplier * diameter / np.maximum(counts, 1))[:, None]
    # Rounding to a public grid removes the low bits, in which a floating-point sum could betray its terms.
    noisy = np.rint((means / deviations + secret_normal(means.shape)) / GRID) * (GRID * deviations) + 0.0
    return np.where(counts[:, None] > 0, noisy, 0.0)


def secret_normal(shape: tuple[int, ...]) -> Array:
    """From the operating system's cryptographic generator, whose seed this process cannot save or send."""
    words = np.frombuffer(token_bytes(8 * math.prod(shape)), np.uint64).reshape(shape)
    return ndtri(((words >> np.uint64(12)) + 0.5) / 2.0**52)


def _batches(n_rows: int, size: int) -> Iterator[slice]:
    step = max(1, BATCH_NUMBERS // max(size, 256))
    return (slice(first, first + step) for first in range(0, n_rows, step))
