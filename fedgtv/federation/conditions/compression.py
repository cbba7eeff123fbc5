"""What is left of a message after compression."""

import numpy as np

from fedgtv.arrays import Array


def compress(messages: Array, kept: int, bits: int | None) -> Array:
    """Each row with only its `kept` largest entries, rounded to `bits` bits each.

    The error is always smaller than the row, so repeatedly sending what is still missing gets it all across.
    """
    sizes = np.abs(messages)
    if kept < messages.shape[1]:
        dropped = np.argpartition(sizes, -kept, axis=1)[:, :-kept]
        np.put_along_axis(sizes, dropped, 0, axis=1)
    if bits == 1:
        sizes = (sizes > 0) * sizes.sum(axis=1, keepdims=True) / kept
    elif bits:
        step = sizes.max(axis=1, keepdims=True) / (2 ** (bits - 1) - 1)
        sizes = np.rint(sizes / np.where(step > 0, step, 1)) * step
    return np.copysign(sizes, messages)
