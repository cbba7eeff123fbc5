"""The linear problems of the solver benchmarks, and solutions of them that use nothing of fedgtv."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg
from scipy.spatial import KDTree

import fedgtv
from fedgtv.arrays import Array
from fedgtv.datasets import clustered_regression
from fedgtv.graphs.matrices import from_neighbours, from_pairs
from fedgtv.models import Linear

T = TypeVar("T")
WRONG_SHARE = 0.05


@dataclass(frozen=True)
class Problem:
    """Four clusters of clients with 5 rows each, on a random graph of degree 10 that mostly respects them."""

    data: fedgtv.FederatedData
    graph: sparse.csr_array

    @classmethod
    def draw(cls, n: int, d: int) -> "Problem":
        data, random = clustered_regression(n, 4, d, 5, n_test=0), np.random.default_rng(0)
        by_cluster = np.argsort(np.asarray(data.true_clusters), kind="stable")
        first, second = np.repeat(np.arange(n), 5), random.integers(n, size=5 * n)
        inside = first // (n // 4) * (n // 4) + second % (n // 4)
        second = np.where(random.random(5 * n) < WRONG_SHARE, second, inside)
        return cls(data, from_pairs(n, by_cluster[first], by_cluster[second]))

    @property
    def stacked(self) -> tuple[Array, Array]:
        rows, n = self.data.train, self.data.n_clients
        return rows.X.reshape(n, rows.counts[0], -1), rows.y.reshape(n, -1)

    def simulate(self, alpha: float, **options: Any) -> "fedgtv.Run":
        model = Linear(intercept=False)
        return fedgtv.simulate(
            self.data, model=model, graph=self.graph, alpha=alpha, n_clusters=None, **options
        )

    @property
    def incidence(self) -> sparse.csr_array:
        upper = sparse.triu(self.graph, format="coo")
        identity = sparse.eye_array(upper.shape[0], format="csr")
        return identity[upper.row] - identity[upper.col]

    def objective(self, W: Array, alpha: float, penalty: str) -> float:
        X, y = self.stacked
        lengths = np.linalg.norm(self.incidence @ W, axis=1)
        loss = np.square(np.einsum("nmd,nd->nm", X, W) - y).mean(axis=1).sum()
        return float(loss + alpha * np.sum(lengths**2 if penalty == "squared" else lengths))

    def with_cvxpy(self, alpha: float, penalty: str, solver: str) -> Array:
        """The whole problem in two vectorised terms, which is CVXPY's fast form."""
        import cvxpy as cp

        X, y = self.stacked
        W = cp.Variable((len(X), X.shape[2]))
        loss = cp.sum_squares(sparse.block_diag(X, "csr") @ cp.vec(W, order="C") - y.ravel()) / y.shape[1]
        gaps = self.incidence @ W
        coupling = cp.sum_squares(gaps) if penalty == "squared" else cp.sum(cp.norm(gaps, 2, axis=1))
        cp.Problem(cp.Minimize(loss + alpha * coupling)).solve(solver)
        return np.asarray(W.value)

    def bare_solve(self, alpha: float, tol: float = 1e-6) -> tuple[Array, int]:
        """SciPy's conjugate gradient on batched arrays with the block preconditioner, and its iterations."""
        (X, y), A = self.stacked, alpha * self.graph
        n, m, d = X.shape
        blocks = X.transpose(0, 2, 1) @ X / m
        np.einsum("nii->ni", blocks)[:] += A.sum(axis=1)[:, None]
        inverses = np.linalg.inv(blocks)

        def apply(matrices: Array, vector: Array) -> Array:
            return (matrices @ vector.reshape(n, d, 1)).ravel()

        shape = (n * d, n * d)
        system = LinearOperator(
            shape, lambda v: apply(blocks, v) - (A @ v.reshape(n, d)).ravel(), dtype=float
        )
        preconditioner = LinearOperator(shape, lambda v: apply(inverses, v), dtype=float)
        steps: list[None] = []
        right = np.einsum("nmd,nm->nd", X, y).ravel() / m
        solution, _ = cg(system, right, rtol=tol, M=preconditioner, callback=lambda _: steps.append(None))
        return solution.reshape(n, d), len(steps)


def planar_graph(n: int) -> tuple[Array, sparse.csr_array]:
    """Random points in the unit square, each linked to its 6 nearest."""
    points = np.random.default_rng(0).random((n, 2))
    return points, from_neighbours(KDTree(points).query(points, 7)[1][:, 1:])


def fastest(work: Callable[[], T], repeats: int = 3) -> tuple[float, T]:
    """The shortest of some timings, and the result."""
    timings = []
    for _ in range(repeats):
        began = time.perf_counter()
        result = work()
        timings.append(time.perf_counter() - began)
    return min(timings), result
