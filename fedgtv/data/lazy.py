"""Features that stay in the user's datasets until a batch needs them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedgtv.arrays import Array, keyed_uniform
from fedgtv.data.randomness import borrowed_generators, seed_generators

CHUNK_BYTES = 2**25


@dataclass(frozen=True, eq=False)
class LazyFeatures:
    """Stands in for a (rows, *row_shape) array. Indexing its rows reads nothing; `np.asarray` reads them all.

    readers: for each client, a function from an item's number to its features.
    items: (rows, 2), each row's reader and item number. keys: a number for each reader, which seeds it.
    """

    readers: Sequence[Callable[[int], Array]]
    keys: Array
    items: Array
    row_shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.row_shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, tuple):
            return self.read()[rows]
        if isinstance(rows, slice) or np.ndim(rows) == 1:
            return replace(self, items=self.items[rows])
        return self[np.ravel(rows)].read().reshape(*np.shape(rows), *self.row_shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.read(), dtype)

    def reshape(self, *shape: Any) -> Array:
        return self.read().reshape(*shape)

    def read(self, *draw: int) -> Array:
        """The rows. Random augmentation depends only on the client, the item and `draw`."""
        X = np.empty(self.shape, self.dtype)
        seeds = 2**52 * keyed_uniform(0, "augment", self.keys[self.items[:, 0]], self.items[:, 1], *draw)
        with borrowed_generators():
            for row, (reader, item) in enumerate(self.items.tolist()):
                seed_generators(int(seeds[row]))
                X[row] = self.readers[reader](item)
        return X

    def chunks(self) -> Iterator[Array]:
        """All rows, a few at a time."""
        step = max(1, CHUNK_BYTES // max(1, int(np.prod(self.row_shape)) * self.dtype.itemsize))
        return (self[first : first + step].read() for first in range(0, len(self), step))
