"""The difference-of-convex ADMM of Tonin et al. (2025).

It solves a surrogate: it maximises tr X'S^2X with fairness imposed on SX, where S is M shifted to be
positive definite. Without the shift, squaring would promote the most negative eigenvalues.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.optimize import minimize
from scipy.sparse.linalg import LinearOperator, eigsh

from fedgtv.clustering.affinity import symmetric_product
from fedgtv.clustering.problem import FairProblem, Settings, Solution

DEFAULT_TOL = 1e-3
DEFAULT_ITERATIONS = 200
FIRST_PENALTY = 0.005
LARGEST_PENALTY = 0.9  # the subproblem divides by 1 - penalty
IMBALANCE = 10  # between the residuals, before the penalty doubles or halves
PATIENCE = 4  # iterations in which the primal residual should fall by a tenth
SHIFT_MARGIN = 0.02
SMALL = 20  # nodes: too few for ARPACK


def solve(problem: FairProblem, k: int, settings: Settings, penalty: float = FIRST_PENALTY) -> Solution:
    """Stop when the primal residual SX - Y and the dual one, a (Y - old Y), are within tol a vector."""
    M, tol = problem.normalized(), settings.tol or DEFAULT_TOL
    shift = _smallest_shift(M, settings.rng)

    def multiply(X: np.ndarray) -> np.ndarray:
        return (symmetric_product(M, X) + shift * X) / (1 + shift)

    V = np.linalg.qr(settings.rng.standard_normal((problem.n, k))).Q
    Y, U = np.zeros_like(V), np.zeros_like(V)
    primals: list[float] = []
    most = settings.max_iter or DEFAULT_ITERATIONS
    for done in range(most):
        V = minimize(
            _dual_objective,
            V.ravel(),
            args=(multiply, U - penalty * Y, penalty),
            jac=True,
            method="L-BFGS-B",
            options={"gtol": tol, "ftol": tol / 10},  # by default, the paper's values
        ).x.reshape(V.shape)
        X = _polar(multiply(V))[0]
        SX = multiply(X)
        old_Y, Y = Y, problem.project(SX + U / penalty)
        U += penalty * (SX - Y)
        primal, dual = float(np.linalg.norm(SX - Y)), penalty * np.linalg.norm(Y - old_Y)
        if max(primal, dual) <= tol * np.sqrt(k):
            return Solution(X, converged=True, iterations=done + 1)
        primals.append(primal)
        if primal > IMBALANCE * dual and penalty < LARGEST_PENALTY:
            penalty = min(2 * penalty, LARGEST_PENALTY)
            primals.clear()
        elif dual > IMBALANCE * primal:
            penalty /= 2
        elif len(primals) > PATIENCE and primal > max(dual, 0.9 * primals[-1 - PATIENCE]):
            # Where an unfair eigenvalue of S^2 is about twice a wanted one, its vector flips sign for ever.
            # A larger shift brings the two closer.
            shift, penalty = 2 * shift + 0.5, LARGEST_PENALTY
            primals.clear()
    return Solution(X, converged=False, iterations=most)


def _smallest_shift(M: Any, rng: np.random.Generator) -> float:
    """Enough to make S = (M + shift I) / (1 + shift) positive definite. More would slow the method."""
    n, lowest = M.shape[0], -1.0
    if n > SMALL:  # raised by 2, as ARPACK's tolerance is relative
        raised = LinearOperator(M.shape, lambda x: M @ x + 2 * x, dtype=float)
        lowest = eigsh(raised, 1, which="SA", tol=SHIFT_MARGIN / 4, v0=rng.standard_normal(n))[0][0] - 2
    return max(0.0, SHIFT_MARGIN - lowest)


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
