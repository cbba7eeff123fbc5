"""The array type of the package, and randomness that does not depend on how clients are spread over nodes."""

from typing import Any
from zlib import crc32

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import ndtri

Array = NDArray[Any]


def keyed_uniform(seed: int, purpose: str, *keys: ArrayLike) -> Array:
    """Uniform draws in (0, 1) that depend only on the seed, the purpose and the broadcast integer keys.

    NumPy's generators cannot draw for a million separate keys at once, so this hashes them (SplitMix64).
    """
    state = np.array([crc32(purpose.encode())], dtype=np.uint64)
    for key in (seed, *keys):
        state = state + np.asarray(key).astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return ((state >> np.uint64(12)) + 0.5) / 2.0**52


def keyed_normal(seed: int, purpose: str, *keys: ArrayLike) -> Array:
    """Standard normal draws, keyed like `keyed_uniform`."""
    return ndtri(keyed_uniform(seed, purpose, *keys))
