"""Node side: the negative log likelihoods, or costs, of a batch of clients, and their expansions.

A regression's cost is half its residual sum of squares, so it has still to be divided by a noise variance.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.special import expit, softmax

from fedgtv.arrays import Array
from fedgtv.models.links import Link

LEAST_CURVATURE = 1e-6  # of one row; it keeps a confident mistake's working response finite
JITTER = 1e-10  # relative to a Hessian's trace


def apply(B: Array, W: Array) -> Array:
    """B_i w_i for each i."""
    return (B @ W[:, :, None])[:, :, 0]


def apply_transposed(B: Array, Z: Array) -> Array:
    """B_i' z_i for each i."""
    return (Z[:, None, :] @ B)[:, 0]


def squares(Z: Array) -> Array:
    return np.einsum("...i,...i->...", Z, Z)


def square_root(hessians: Array, gradients: Array) -> tuple[Array, Array]:
    """(B, e) with B'B the Hessian and -B'e the gradient."""
    jitter = JITTER * np.einsum("nii->n", hessians) + np.finfo(float).tiny ** 0.5
    lower = np.linalg.cholesky(hessians + jitter[:, None, None] * np.eye(hessians.shape[1]))
    return lower.transpose(0, 2, 1), -np.linalg.solve(lower, gradients[:, :, None])[:, :, 0]


class Likelihood(ABC):
    counts: Array
    """Each client's number of rows."""

    @abstractmethod
    def take(self, clients: Array) -> Self: ...

    @abstractmethod
    def cost(self, W: Array) -> Array:
        """(clients,) at a vector for each client."""

    @abstractmethod
    def expand(self, W: Array) -> tuple[Array, Array]:
        """(B, e) such that the cost at w + step is about the cost at w plus (|e - B step|^2 - |e|^2) / 2."""

    def costs(self, centres: Array) -> Array:
        """(clients, centres)."""
        shape = len(self.counts), centres.shape[1]
        return np.column_stack([self.cost(np.broadcast_to(centre, shape)) for centre in centres])

    @abstractmethod
    def scores(self, w: Array) -> Array:
        """(clients, parts, size): the gradients of independent parts of each client's rows."""


@dataclass(frozen=True)
class Gaussian(Likelihood):
    """The cost is (|z - B w|^2 + rest) / 2, where B has no more rows than w has entries. X, y are padded."""

    B: Array
    z: Array
    rest: Array
    counts: Array
    rows: tuple[Array, Array] | None = None

    @classmethod
    def of(cls, X: Array, y: Array, counts: Array) -> "Gaussian":
        size = X.shape[2]
        if X.shape[1] <= size:
            return cls(X, y, np.zeros(len(X)), counts, (X, y))
        upper: Any = np.linalg.qr(np.concatenate([X, y[:, :, None]], axis=2), mode="r")
        B, z = np.ascontiguousarray(upper[:, :size, :size]), upper[:, :size, size]
        return cls(B, z, upper[:, size, size] ** 2, counts, (X, y))

    def take(self, clients: Array) -> "Gaussian":
        return Gaussian(self.B[clients], self.z[clients], self.rest[clients], self.counts[clients])

    def cost(self, W: Array) -> Array:
        return (squares(self.z - apply(self.B, W)) + self.rest) / 2

    def costs(self, centres: Array) -> Array:
        return (residual_squares(self.B, self.z, centres) + self.rest[:, None]) / 2

    def expand(self, W: Array) -> tuple[Array, Array]:
        return self.B, self.z - apply(self.B, W)

    def scores(self, w: Array) -> Array:
        assert self.rows is not None
        X, y = self.rows
        return X * (X @ w - y)[:, :, None]

    def without_level(self) -> "Gaussian":
        """With each client's own intercept, the last parameter, fitted and taken out."""
        level = self.B[:, :, -1] / np.sqrt(squares(self.B[:, :, -1]))[:, None]
        B = self.B - level[:, :, None] * apply_transposed(self.B, level)[:, None, :]
        z = self.z - level * (level * self.z).sum(axis=1, keepdims=True)
        return Gaussian(B, z, self.rest, self.counts - 1)


def residual_squares(B: Array, z: Array, centres: Array) -> Array:
    """(clients, centres): |z_i - B_i centre|^2."""
    residuals = (B.reshape(-1, B.shape[2]) @ centres.T).reshape(*z.shape, len(centres))
    residuals -= z[:, :, None]
    return np.einsum("nmk,nmk->nk", residuals, residuals)


@dataclass(frozen=True)
class Categorical(Likelihood):
    """Logistic or softmax regression on padded rows. `real` is 1 for a row and 0 for padding."""

    link: Link
    n_outputs: int
    X: Array
    y: Array
    real: Array
    counts: Array

    def take(self, clients: Array) -> "Categorical":
        parts = {name: getattr(self, name)[clients] for name in ("X", "y", "real", "counts")}
        return replace(self, **parts)

    def cost(self, W: Array) -> Array:
        return (self.link.loss(self._logits(W), self.y) * self.real).sum(axis=1)

    def expand(self, W: Array) -> tuple[Array, Array]:
        Z, X = self._logits(W), self.X
        slopes = self.link.slope(Z, self.y) * self.real[:, :, None]
        if self.n_outputs == 1:
            roots = np.sqrt(np.maximum(expit(Z) * expit(-Z), LEAST_CURVATURE))
            B, e = X * roots, -(slopes / roots)[:, :, 0]
        else:
            P = softmax(Z, axis=2)
            roots = np.sqrt(np.maximum(P, LEAST_CURVATURE))
            factor = roots[:, :, :, None] * (np.eye(self.n_outputs) - P[:, :, None, :])
            B = (X[:, :, None, :, None] * factor[:, :, :, None, :]).reshape(len(X), -1, W.shape[1])
            e = -(slopes / roots).reshape(len(X), -1)
        if B.shape[1] <= B.shape[2]:
            return B, e
        return square_root(B.transpose(0, 2, 1) @ B, -apply_transposed(B, e))

    def scores(self, w: Array) -> Array:
        slopes = self.link.slope(self.X @ w.reshape(-1, self.n_outputs), self.y)
        return (self.X[:, :, :, None] * slopes[:, :, None, :]).reshape(*self.y.shape, -1)

    def _logits(self, W: Array) -> Array:
        return self.X @ W.reshape(len(W), -1, self.n_outputs)
