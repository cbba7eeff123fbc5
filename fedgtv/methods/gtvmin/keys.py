"""Random numbers that belong to a client, wherever it is hosted and wherever it stands in the order."""

import numpy as np

from fedgtv.arrays import Array
from fedgtv.data.rows import Rows

DIGESTS = 4
KEPT_BITS = 14  # few enough that rounding in the standardisation almost never changes a key


def client_keys(rows: Rows, positions: Array, seed: int) -> Array:
    """(clients,) integers from each client's rows. A client without rows is keyed by its position."""
    X = rows.X.reshape(len(rows.y), int(np.prod(rows.X.shape[1:])))
    directions = np.random.default_rng(seed).standard_normal((X.shape[1] + 1, DIGESTS))
    mantissas, _ = np.frexp(rows.sums(np.square(X @ directions[1:] + rows.y[:, None] * directions[0])))
    keys = np.where(rows.counts > 0, 0, positions + 1).astype(np.uint64)
    for digest in (mantissas * 2**KEPT_BITS).astype(np.uint64).T:
        keys = _mixed(keys + digest)
    return keys


def uniform(keys: Array, draw: int) -> Array:
    """Each client's `draw`-th number in [0, 1)."""
    return (_mixed(keys ^ _mixed(np.array([draw], np.uint64))) >> np.uint64(11)) / 2.0**53


def _mixed(x: Array) -> Array:
    """The output function of SplitMix64."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
