"""The norm in which a run's penalty measures differences of parameters."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import linalg

from fedgtv.arrays import Array
from fedgtv.data.scaling import Scaling
from fedgtv.models.base import Schema

WEIGHTS, CENTRES = "standardised_penalty_weights", "standardised_centres"
"""The arrays of a run that was solved on standardised rows, in place of "penalty_weights"."""


@dataclass(frozen=True, eq=False)
class PenaltyNorm:
    """sqrt(w'Mw). With `scaling`, `weights` are for the features that it standardises, in the target's units.

    That form is exact and small where M itself would be a large and badly conditioned matrix.
    """

    weights: Array | None = None
    scaling: Scaling | None = None

    @classmethod
    def of(cls, arrays: Mapping[str, Array], schema: Schema) -> Self:
        """From a run's arrays."""
        if WEIGHTS not in arrays or schema.scaling is None:
            return cls(arrays.get("penalty_weights"))
        scaling = Scaling.from_dict(schema.scaling)
        return cls(
            arrays[WEIGHTS], replace(scaling, centres=arrays[CENTRES], target_centre=0, target_scale=1)
        )

    def matrix(self, size: int) -> Array:
        """M, as (size,) or (size, size)."""
        if self.weights is None:
            return np.ones(size)
        return self.scaling.restore_metric(self.weights) if self.scaling else self.weights

    def points(self, W: Array) -> Array:
        """Rows of parameters, in coordinates in which the norm is Euclidean."""
        if self.weights is None:
            return W
        V = self.scaling.standardise(W) if self.scaling else W
        return V * self._root if self._root.ndim == 1 else V @ self._root

    def gradients(self, G: Array) -> Array:
        """Rows of gradients, in those coordinates."""
        if self.weights is None:
            return G
        G = self.scaling.standardise_gradients(G) if self.scaling else G
        return (
            G / self._root if self._root.ndim == 1 else linalg.solve_triangular(self._root, G.T, lower=True).T
        )

    @cached_property
    def _root(self) -> Array:
        assert self.weights is not None
        return np.sqrt(self.weights) if self.weights.ndim == 1 else np.linalg.cholesky(self.weights)
