"""The weights of the objective: M in the penalty, and a factor on each client's loss."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg

from fedgtv.arrays import Array
from fedgtv.data.ids import id_texts
from fedgtv.errors import InputError, some
from fedgtv.models.base import Learner, Shard

ASYMMETRY = 1e-6  # relative to the diagonal; an inverse that was computed is not exactly symmetric


@dataclass(frozen=True, eq=False)
class Metric:
    """The penalty weights M, as a diagonal (size,) or a matrix. The penalty sees v = M^1/2 w."""

    weights: Array

    @cached_property
    def largest(self) -> float:
        """M's largest eigenvalue."""
        return float(self.weights.max() if self.weights.ndim == 1 else np.linalg.eigvalsh(self.weights)[-1])

    @cached_property
    def roots(self) -> tuple[Array, Array]:
        """M^1/2 and its inverse."""
        if self.weights.ndim == 1:
            return np.sqrt(self.weights), 1 / np.sqrt(self.weights)
        # An eigendecomposition would lose the small eigenvalues, and a rotated Cholesky factor does not.
        factor = np.linalg.cholesky(self.weights).T
        rotation = linalg.polar(factor)[0]
        return rotation.T @ factor, linalg.solve_triangular(factor, rotation)

    def forward(self, W: Array) -> Array:
        """v from w, row by row."""
        return _times(W, self.roots[0].T)

    def backward(self, V: Array) -> Array:
        """w from v."""
        return _times(V, self.roots[1].T)

    def forward_gradient(self, G: Array) -> Array:
        """A gradient for v from that for w."""
        return _times(G, self.roots[1])

    def backward_gradient(self, G: Array) -> Array:
        """A gradient for w from that for v."""
        return _times(G, self.roots[0])


def checked_penalty_weights(weights: Any, learner: Learner) -> Array | None:
    """`weights` as a positive (size,) or a symmetric positive definite array; None where they are all 1."""
    if weights is None:
        return None
    M, size = _numbers("penalty_weights", weights), learner.size
    if not learner.parametric and (M != 1).any():
        raise InputError("this model is coupled through its predictions, so it takes no penalty_weights")
    if M.shape not in ((size,), (size, size)):
        raise InputError(
            f"penalty_weights has shape {M.shape}, but the model has {size:,} coupled parameters, intercepts "
            f"included; give {size:,} weights or a matrix of shape ({size}, {size})"
        )
    diagonal = M if M.ndim == 1 else M.diagonal()
    if (diagonal <= 0).any():
        raise InputError(
            f"penalty_weights must be above 0, but parameter {diagonal.argmin()} has {diagonal.min():g}; "
            "give a tiny weight to a parameter that each client should keep to itself"
        )
    M = diagonal.copy() if np.count_nonzero(M) == size else _positive_definite(M)
    return None if M.ndim == 1 and (M == 1).all() else M


def checked_client_weights(weights: Any, ids: Sequence[Any]) -> Array | None:
    """`weights` as a (clients,) array without negative entries; None where they are all 1.

    A dict or a Series is matched to the clients by id, unless the Series has only its default index.
    """
    if weights is None:
        return None
    n_clients = len(ids)
    unlabelled = isinstance(weights, pd.Series) and weights.index.equals(pd.RangeIndex(len(weights)))
    if isinstance(weights, Mapping | pd.Series):
        by_id = dict(zip(id_texts(list(weights.keys())), dict(weights).values(), strict=False))
        if not (missing := [text for text in id_texts(ids) if text not in by_id]):
            weights = [by_id[text] for text in id_texts(ids)]
        elif not unlabelled:
            raise InputError(f"client_weights has no entry for client {some(missing)}")
    factors = _numbers("client_weights", weights)
    if factors.shape != (n_clients,):
        raise InputError(
            f"client_weights has shape {factors.shape}; give one for each of {n_clients:,} clients"
        )
    if (factors < 0).any() or not factors.any():
        raise InputError("client_weights must be at least 0, and not all 0")
    return None if (factors == 1).all() else factors


def with_client_weights(shard: Shard, factors: Array) -> Shard:
    """The shard with each loss times its factor. A client of weight 0 is one without rows."""
    shard = replace(shard, weights=shard.weights * factors)
    return shard if factors.all() else shard.where(factors[shard.rows.owner] > 0)


def _numbers(name: str, weights: Any) -> Array:
    try:
        array = np.asarray(weights, dtype=float)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be an array of numbers") from None
    if not np.isfinite(array).all():
        raise InputError(f"{name} must be finite")
    return array


def _positive_definite(M: Array) -> Array:
    scales = np.sqrt(M.diagonal())
    if (np.abs(M - M.T) > ASYMMETRY * np.outer(scales, scales)).any():
        raise InputError("the matrix of penalty_weights must be symmetric")
    M = (M + M.T) / 2
    try:
        np.linalg.cholesky(M)
    except np.linalg.LinAlgError:
        raise InputError(
            "the matrix of penalty_weights must be positive definite; if it is from a run on columns "
            "whose means dwarf their spread, rounding has spoilt it, so centre those columns"
        ) from None
    return M


def _times(rows: Array, matrix: Array) -> Array:
    return rows * matrix if matrix.ndim == 1 else rows @ matrix
