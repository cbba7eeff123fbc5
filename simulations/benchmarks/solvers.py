"""Rounds and seconds of the GTVMin solvers on 200 clients, beside centralised CG and CVXPY."""

from functools import partial

import cvxpy as cp
import numpy as np
from scipy import sparse

import fedgtv
from fedgtv.arrays import Array
from fedgtv.datasets import rotated_digits
from simulations.benchmarks.problems import Problem, fastest
from simulations.tables import print_table

ALPHAS = (0.01, 0.1, 1.0, 10.0)
L2_TOL = 2e-5  # enough for an objective within 1e-4, which the table shows
REPEATS = 5


def rounds_by_alpha(problem: Problem) -> None:
    table = []
    for alpha in ALPHAS:
        central, ours = problem.bare_solve(alpha)[1], problem.simulate(alpha).rounds
        others = {
            name: problem.simulate(alpha, solver=name).rounds for name in ("accelerated", "fedrelax", "fedgd")
        }
        table.append(
            {"alpha": alpha, "centralised CG": central, "cg": ours, "ratio": ours / central, **others}
        )
    print_table(table)


def differences(problem: Problem) -> sparse.csr_array:
    upper = sparse.triu(problem.graph, format="coo")
    identity = sparse.eye_array(upper.shape[0], format="csr")
    return identity[upper.row] - identity[upper.col]


def with_cvxpy(problem: Problem, alpha: float, penalty: str, solver: str) -> Array:
    """The whole problem in two vectorised terms, which is CVXPY's fast form."""
    X, y = problem.stacked
    W = cp.Variable((len(X), X.shape[2]))
    loss = cp.sum_squares(sparse.block_diag(X, "csr") @ cp.vec(W, order="C") - y.ravel()) / y.shape[1]
    gaps = differences(problem) @ W
    coupling = cp.sum_squares(gaps) if penalty == "squared" else cp.sum(cp.norm(gaps, 2, axis=1))
    cp.Problem(cp.Minimize(loss + alpha * coupling)).solve(solver)
    return np.asarray(W.value)


def objective(problem: Problem, W: Array, alpha: float, penalty: str) -> float:
    X, y = problem.stacked
    lengths = np.linalg.norm(differences(problem) @ W, axis=1)
    loss = np.square(np.einsum("nmd,nd->nm", X, W) - y).mean(axis=1).sum()
    return float(loss + alpha * np.sum(lengths**2 if penalty == "squared" else lengths))


def against_cvxpy(problem: Problem, alpha: float = 0.1) -> None:
    table = []
    for penalty, tol, solvers in (
        ("squared", 1e-6, (cp.OSQP, cp.SCS)),
        ("l2", L2_TOL, (cp.CLARABEL, cp.SCS)),
    ):
        seconds, run = fastest(partial(problem.simulate, alpha, penalty=penalty, tol=tol), REPEATS)
        ours = objective(problem, run.parameters, alpha, penalty)
        for solver in solvers:
            theirs, W = fastest(partial(with_cvxpy, problem, alpha, penalty, solver), REPEATS)
            row = {"penalty": penalty, "rounds": run.rounds, "simulate, s": seconds, "CVXPY's solver": solver}
            gap = ours / objective(problem, W, alpha, penalty) - 1
            table.append(
                row | {"CVXPY, s": theirs, "speed-up": theirs / seconds, "our objective above its": gap}
            )
    print_table(table)


def classifier_rounds() -> None:
    data, table = rotated_digits(), []
    for model in ("softmax", "svm"):
        for alpha in (0.01, 1.0):
            row = {"model": model, "alpha": alpha}
            for solver in ("cg", "accelerated"):
                run = fedgtv.simulate(
                    data, model=model, graph="knn", alpha=alpha, solver=solver, n_clusters=None
                )
                row[solver] = run.rounds
            table.append(row)
    print_table(table)


if __name__ == "__main__":
    small = Problem.draw(200, 20)
    rounds_by_alpha(small)
    against_cvxpy(small)
    classifier_rounds()
