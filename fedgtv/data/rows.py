"""Several clients' rows in one pair of arrays."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from fedgtv.arrays import Array


@dataclass(frozen=True)
class Rows:
    """Rows stacked client after client, without padding.

    X: (total rows, *feature shape), or a sparse `csr_array`. y: (total rows,) values or class indices.
    counts: (clients,).
    """

    X: Any
    y: Array
    counts: Array
    _with_ones: Array | None = field(default=None, init=False, repr=False, compare=False)

    @classmethod
    def beside_ones(cls, with_ones: Array, y: Array, counts: Array) -> "Rows":
        """Rows whose X is a view of all but the last column, so that `with_ones` need not copy it."""
        rows = cls(with_ones[:, :-1], y, counts)
        object.__setattr__(rows, "_with_ones", with_ones)
        return rows

    def with_ones(self) -> Any:
        """`flat` in double precision, with a last column of ones."""
        if self._with_ones is not None:
            return self._with_ones
        X, ones = self.flat.astype(float, copy=False), np.ones((len(self.y), 1))
        return sparse.hstack([X, sparse.csr_array(ones)], "csr") if self.is_sparse else np.hstack([X, ones])

    @property
    def n_clients(self) -> int:
        return len(self.counts)

    @property
    def is_sparse(self) -> bool:
        return bool(sparse.issparse(self.X))

    @property
    def flat(self) -> Any:
        """X as (total rows, features)."""
        if self.is_sparse:
            return self.X
        return np.asarray(self.X).reshape(len(self.y), math.prod(self.X.shape[1:]))

    @cached_property
    def offsets(self) -> Array:
        """Client i holds rows `offsets[i]:offsets[i + 1]`."""
        return np.concatenate([[0], np.cumsum(self.counts)]).astype(np.int64)

    @cached_property
    def owner(self) -> Array:
        """The client of each row."""
        return np.repeat(np.arange(self.n_clients), self.counts)

    @property
    def rank(self) -> Array:
        """Each row's position among its client's rows."""
        return np.arange(len(self.y)) - self.offsets[self.owner]

    def of(self, client: int) -> tuple[Array, Array]:
        rows = slice(self.offsets[client], self.offsets[client + 1])
        return self.X[rows], self.y[rows]

    def where(self, keep: Array) -> "Rows":
        """The same clients with only the rows marked in `keep`."""
        return Rows(self.X[keep], self.y[keep], np.bincount(self.owner[keep], minlength=self.n_clients))

    def indices_of(self, clients: Array) -> Array:
        """The rows of `clients`, in that order."""
        counts = self.counts[clients]
        return np.repeat(self.offsets[clients] - (np.cumsum(counts) - counts), counts) + np.arange(
            counts.sum()
        )

    def take(self, clients: Array) -> "Rows":
        rows = self.indices_of(clients)
        return Rows(self.X[rows], self.y[rows], self.counts[clients])

    def sums(self, values: Array) -> Array:
        """Sum (total rows,) or (total rows, width) values by client."""
        total = len(self.y)
        return (
            sparse.csr_array((np.ones(total), np.arange(total), self.offsets), (self.n_clients, total))
            @ values
        )
