"""The problem that every solver gets: maximise tr X'MX subject to X'X = I and Q'X = 0."""

from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from fedgtv.clustering.affinity import Affinity, LandmarkKernel, symmetric_product
from fedgtv.clustering.groups import Groups
from fedgtv.clustering.limits import require_memory

ROWS_A_TASK = 512
ROWS_IN_CACHE = 8
NEGLIGIBLE = 1e-24  # added to a dense M, whose products would crawl on subnormal numbers


class FairProblem:
    """M = D^-1/2 W D^-1/2, and Q, an orthonormal basis of D^-1/2 F.

    F has h - 1 columns, each a group's indicator minus its share.
    """

    def __init__(self, affinity: Affinity, groups: Groups) -> None:
        self.weights = affinity.weights
        self.scale = affinity.degrees**-0.5
        self.n = len(self.scale)
        h = len(groups.names)
        require_memory(32 * self.n * h, f"the constraint for {h:,} groups", "use fewer, larger groups")
        self.Q = _constraint_basis(self.scale, groups)
        self.dimension = self.n - h + 1

    def multiply(self, X: np.ndarray) -> np.ndarray:
        """M X for X of shape (n, b), without a copy of the weights."""
        return self.scale[:, None] * symmetric_product(self.weights, self.scale[:, None] * X)

    def project(self, X: np.ndarray) -> np.ndarray:
        """P X with P = I - QQ': the nearest fair vectors."""
        return X - self.Q @ (self.Q.T @ X)

    def normalized(self, dtype: type = np.float64, spread: Callable[..., Iterable[None]] = map) -> Any:
        """M, stored in the same way as the weights. `spread` may be a thread pool's `map`."""
        W, scale = self.weights, self.scale
        if isinstance(W, LandmarkKernel):
            membership = sparse.diags_array(scale) @ W.membership
            return LandmarkKernel(membership.astype(dtype), W.kernel.astype(dtype))
        if isinstance(W, np.ndarray):
            M: np.ndarray = np.empty(W.shape, dtype)

            def fill(first: int) -> None:
                for row in range(first, min(first + ROWS_A_TASK, self.n), ROWS_IN_CACHE):
                    rows = slice(row, row + ROWS_IN_CACHE)
                    strip = W[rows] * scale
                    strip *= scale[rows, None]
                    np.add(strip, NEGLIGIBLE, out=M[rows], casting="same_kind")

            list(spread(fill, range(0, self.n, ROWS_A_TASK)))
            return M
        data = np.empty(W.nnz, dtype)

        def fill_sparse(first: int) -> None:
            starts = W.indptr[first : first + ROWS_A_TASK + 1]
            held = slice(starts[0], starts[-1])
            row_scales = np.repeat(scale[first : first + ROWS_A_TASK], np.diff(starts))
            data[held] = W.data[held] * scale.take(W.indices[held]) * row_scales

        list(spread(fill_sparse, range(0, self.n, ROWS_A_TASK)))
        return sparse.csr_array((data, W.indices[: W.nnz], W.indptr), shape=W.shape)

    def reordered(self, order: np.ndarray) -> "FairProblem":
        """The same problem, on sparse weights, with node order[i] in place i."""
        other = copy(self)
        other.weights = sparse.csr_array(self.weights)[order][:, order]
        other.scale, other.Q = self.scale[order], self.Q[order]
        return other

    @property
    def trivial(self) -> np.ndarray:
        """D^1/2 1, normalised: always fair, with eigenvalue 1."""
        root_degrees = self.scale.min() / self.scale
        return root_degrees / np.linalg.norm(root_degrees)


def _constraint_basis(scale: np.ndarray, groups: Groups) -> np.ndarray:
    """Q as sums of the scaled indicators, which are orthogonal already.

    A QR of D^-1/2 F would lose its accuracy to a node of tiny degree, which dominates every column.
    """
    norms = np.zeros(len(groups.names))
    np.hypot.at(norms, groups.codes, scale)
    sums = np.linalg.qr((groups.sizes / norms)[:, None], mode="complete").Q[:, 1:]
    return (scale / norms[groups.codes])[:, None] * sums[groups.codes]


@dataclass(frozen=True)
class Settings:
    """What a solver may be told. `None` leaves a value to the solver."""

    rng: np.random.Generator
    tol: float | None = None
    max_iter: int | None = None
    device: str | None = None


@dataclass(frozen=True)
class Solution:
    vectors: np.ndarray  # X, (n, k)
    converged: bool
    product: np.ndarray | None = None  # M X in double precision, where the solver has it already
    iterations: int = 1
