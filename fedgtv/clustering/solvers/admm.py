"""The difference-of-convex ADMM of Tonin et al. (2025).

It solves a surrogate: it maximises tr X'S^2X with fairness imposed on SX, where S is M shifted to be
positive definite. Without the shift, squaring would promote the most negative eigenvalues.
"""

from collections.abc import Callable

import numpy as np
from scipy.optimize import minimize
from scipy.sparse.linalg import LinearOperator, eigsh

from fedgtv.clustering.affinity import symmetric_product
from fedgtv.clustering.problem import FairProblem, Settings, Solution

DEFAULT_TOL = 1e-3
DEFAULT_ITERATIONS = 200
FIRST_PENALTY = 0.005
LARGEST_PENALTY = 0.99
IMBALANCE = 10  # between the residuals, before the penalty doubles or halves
SHIFT_MARGIN = 0.02
SMALL = 20  # nodes: too few for ARPACK


def solve(problem: FairProblem, k: int, settings: Settings, penalty: float = FIRST_PENALTY) -> Solution:
    """Stop when the primal residual SX - Y and the dual one, a (Y - old Y), are within tol for each vector."""
    multiply = _shifted(problem, settings.rng)
    V = np.linalg.qr(settings.rng.standard_normal((problem.n, k))).Q
    Y, U = np.zeros_like(V), np.zeros_like(V)
    for _ in range(settings.max_iter or DEFAULT_ITERATIONS):
        V = minimize(
            _dual_objective,
            V.ravel(),
            args=(multiply, U - penalty * Y, penalty),
            jac=True,
            method="L-BFGS-B",
            options={"gtol": 1e-3, "ftol": 1e-4},
        ).x.reshape(V.shape)
        X, _ = _polar(multiply(V))
        SX = multiply(X)
        old_Y, Y = Y, problem.project(SX + U / penalty)
        U += penalty * (SX - Y)
        primal, dual = np.linalg.norm(SX - Y), penalty * np.linalg.norm(Y - old_Y)
        if max(primal, dual) <= (settings.tol or DEFAULT_TOL) * np.sqrt(k):
            return Solution(X, converged=True)
        if primal > IMBALANCE * dual:  # it stays below 1, as the subproblem divides by 1 - penalty
            penalty = min(2 * penalty, (1 + penalty) / 2, LARGEST_PENALTY)
        elif dual > IMBALANCE * primal:
            penalty /= 2
    return Solution(X, converged=False)


def _shifted(problem: FairProblem, rng: np.random.Generator) -> Callable[[np.ndarray], np.ndarray]:
    """X -> SX, with S = (M + shift I) / (1 + shift). A needlessly large shift would slow the method."""
    M, lowest = problem.normalized(), -1.0
    if problem.n > SMALL:
        raised = LinearOperator(M.shape, lambda x: M @ x + 2 * x, dtype=float)  # ARPACK's tol is relative
        lowest = eigsh(raised, 1, which="SA", tol=SHIFT_MARGIN / 4, v0=rng.standard_normal(problem.n))[0][0] - 2
    shift = max(0.0, SHIFT_MARGIN - lowest)
    return lambda X: (symmetric_product(M, X) + shift * X) / (1 + shift)


def _dual_objective(
    flat: np.ndarray, multiply: Callable[[np.ndarray], np.ndarray], offset: np.ndarray, penalty: float
) -> tuple[float, np.ndarray]:
    """||V + U - aY||^2 / (2 (1 - a)) - tr sqrt(V'S^2 V), and its gradient."""
    V = flat.reshape(offset.shape)
    X, nuclear_norm = _polar(multiply(V))
    moved = V + offset
    value = np.vdot(moved, moved) / (2 * (1 - penalty)) - nuclear_norm
    return float(value), (moved / (1 - penalty) - multiply(X)).ravel()


def _polar(B: np.ndarray) -> tuple[np.ndarray, float]:
    """B (B'B)^-1/2 and tr sqrt(B'B), from a k x k decomposition where that is accurate."""
    squares, vectors = np.linalg.eigh(B.T @ B)
    if squares[0] > 1e-6 * squares[-1]:
        return B @ ((vectors / np.sqrt(squares)) @ vectors.T), np.sqrt(squares).sum()
    left, singular, right = np.linalg.svd(B, full_matrices=False)
    return left @ right, singular.sum()
