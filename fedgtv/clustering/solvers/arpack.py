"""s-FSC (Wang et al. 2023): Lanczos on P(I - M)P + sigma (I - P), with P = I - QQ' never formed."""

from collections.abc import Callable

import numpy as np
from scipy.linalg.blas import dsymv
from scipy.sparse.linalg import ArpackNoConvergence, LinearOperator, eigsh

from fedgtv.clustering.problem import FairProblem, Settings, Solution
from fedgtv.clustering.solvers import dense
from fedgtv.errors import RunError

SIGMA = 3.0  # above 2, the largest eigenvalue of I - M
SMALLEST_SUBSPACE = 20
SAME_EIGENVALUE = 1e-10


def solve(problem: FairProblem, k: int, settings: Settings) -> Solution:
    if k + 1 >= problem.dimension:  # ARPACK cannot return the whole spectrum
        return dense.solve(problem, k, settings)
    multiply = vector_product(problem)
    values, X = lowest_pairs(multiply, problem.Q, k, settings)
    # One Krylov sequence can miss copies of a repeated eigenvalue, so look for a better vector beside X.
    searches = 1
    while True:
        searches += 1
        (value,), missed = lowest_pairs(multiply, np.hstack([problem.Q, X]), 1, settings)
        worst = np.argmax(values)
        if value >= values[worst] - max(SAME_EIGENVALUE, settings.tol or 0):
            return Solution(
                np.linalg.qr(problem.project(X[:, np.argsort(values)])).Q, converged=True, iterations=searches
            )
        values[worst], X[:, worst] = value, missed[:, 0]


def vector_product(problem: FairProblem) -> Callable[[np.ndarray], np.ndarray]:
    """x -> Mx. Dense weights are not copied, and only one triangle of them is read."""
    W, scale = problem.weights, problem.scale
    if isinstance(W, np.ndarray):
        return lambda x: scale * dsymv(1.0, W.T, scale * x)
    return problem.normalized().__matmul__


def lowest_pairs(
    multiply: Callable[[np.ndarray], np.ndarray],
    Q: np.ndarray,
    k: int,
    settings: Settings,
    per_vector: int = 4,
) -> tuple[np.ndarray, np.ndarray]:
    """The k lowest eigenpairs of I - M orthogonal to Q, in a subspace `per_vector` times as large.

    The eigenvalues come back raised by 1: ARPACK's tolerance is relative, and the lowest would be 0.
    """
    n = len(Q)

    def operator(x: np.ndarray) -> np.ndarray:
        fair = x - Q @ (Q.T @ x)
        y = fair - multiply(fair)
        return x + y - Q @ (Q.T @ y) + SIGMA * (x - fair)

    try:
        return eigsh(
            LinearOperator((n, n), operator, dtype=float),
            k,
            which="SA",
            ncv=min(n, max(per_vector * k + 1, SMALLEST_SUBSPACE)),
            v0=settings.rng.standard_normal(n),
            tol=settings.tol or 0,
            maxiter=settings.max_iter,
        )
    except ArpackNoConvergence as error:
        raise RunError("the solver 'arpack' did not converge; raise max_iter or tol") from error
