"""The quadratic form of a linear model's ridge, on encoded or standardised rows."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fedgtv.arrays import Array


@dataclass(frozen=True, eq=False)
class RidgeForm:
    """w'Rw for each output's vector w, with R = diag(diagonal) + row row'."""

    diagonal: Array
    row: Array | None = None

    @classmethod
    def of(cls, scales: Array, centres: Array, *, intercept: bool, free_intercept: bool) -> Self:
        """The squared slopes times `scales`, plus the squared score at `centres` unless that is free."""
        if not intercept:
            return cls(scales**2)
        if free_intercept or not centres.any():
            return cls(np.append(scales**2, 0.0 if free_intercept else 1.0))
        return cls(np.append(scales**2, 0.0), np.append(centres, 1.0))

    def times(self, W: Array) -> Array:
        """R W for W of shape (clients, features, outputs)."""
        product = self.diagonal[:, None] * W
        if self.row is not None:
            product += self.row[:, None] * (self.row @ W)[:, None, :]
        return product

    @property
    def root(self) -> Array:
        """A matrix C with C'C = R."""
        roots = np.diag(np.sqrt(self.diagonal))
        return roots if self.row is None else np.vstack([roots, self.row])

    def matrix(self, *, diagonal: bool = False) -> Array:
        """R, or its diagonal alone."""
        row = np.zeros(len(self.diagonal)) if self.row is None else self.row
        return self.diagonal + row**2 if diagonal else np.diag(self.diagonal) + np.outer(row, row)
