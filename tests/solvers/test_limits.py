"""Extreme problems, whose solutions are known in closed form."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fedgtv
from fedgtv.solvers import FedGD, FedSGD
from tests.reference import Problem, dense_solution, ragged_problem


def equal_clients(n=6, rows=5, d=3):
    random = np.random.default_rng(0)
    return Problem(
        list(random.normal(size=(n, rows, d))), list(random.normal(size=(n, rows))), ragged_problem(n=n).A
    )


@pytest.mark.parametrize(
    ("penalty", "alpha"), [("squared", 1e6), ("squared", 1e10), ("l2", 1e6), ("l1", 1e6)]
)
def test_a_very_large_alpha_gives_the_pooled_fit(penalty, alpha):
    problem = equal_clients()
    pooled = np.linalg.lstsq(np.vstack(problem.Xs), np.concatenate(problem.ys))[0]
    run = problem.run(alpha=alpha, penalty=penalty, tol=1e-7)
    assert run.converged
    assert_allclose(run.parameters, np.tile(pooled, (6, 1)), atol=1e-4)


@pytest.mark.parametrize("solver", ["cg", "accelerated", "primal_dual", "fedrelax", "fedgd"])
def test_a_client_without_rows_takes_its_neighbours_parameters(solver):
    problem = ragged_problem()
    problem.Xs[3], problem.ys[3] = np.empty((0, 3)), np.empty(0)
    W = problem.run(alpha=0.5, solver=solver).parameters
    assert_allclose(W[3], problem.A[3] @ W / problem.A[3].sum(), atol=1e-7)
    assert_allclose(W, dense_solution(problem, 0.5), atol=1e-6)


def test_a_client_without_rows_or_neighbours_is_named():
    problem = ragged_problem()
    problem.Xs[3], problem.ys[3] = np.empty((0, 3)), np.empty(0)
    problem.A[3] = problem.A[:, 3] = 0
    with pytest.warns(fedgtv.FedGTVWarning, match="'3' has no rows and no neighbours"):
        W = problem.run(alpha=0.5).parameters
    assert np.isfinite(W).all() and not W[3].any()


@pytest.mark.parametrize("solver", ["cg", "accelerated", "primal_dual", "fedrelax"])
@pytest.mark.parametrize("alone", ["alpha 0", "no edges"])
def test_a_lone_client_with_few_rows_or_collinear_columns_gets_the_minimum_norm_fit(solver, alone):
    problem = ragged_problem(d=6, most_rows=12)
    for X in problem.Xs:
        X[:, 1], X[:, 2], X[:, 3] = 2 * X[:, 0], 1.0, 0.0
    options = {"alpha": 0} if alone == "alpha 0" else {"alpha": 1, "graph": 0 * problem.A}
    expected = [np.linalg.pinv(X) @ y for X, y in zip(problem.Xs, problem.ys, strict=True)]
    assert_allclose(problem.run(solver=solver, **options).parameters, expected, atol=1e-6)


def test_one_row_trains_with_a_batch_size_of_32():
    problem = equal_clients(rows=1, d=1)
    run = problem.run(alpha=0.5, solver=FedSGD(batch_size=32), max_rounds=500)
    assert_allclose(run.parameters, dense_solution(problem, 0.5), atol=1e-3)


def test_a_step_size_that_diverges_names_the_client_the_round_and_the_option():
    with pytest.raises(fedgtv.RunError, match=r"client '\d' diverged in round \d+; .*step_size"):
        ragged_problem().run(alpha=1, solver=FedGD(step_size=10))


def test_fedrelax_converges_on_a_bipartite_graph():
    problem = equal_clients(n=2)
    assert_allclose(problem.run(alpha=5, solver="fedrelax").parameters, dense_solution(problem, 5), atol=1e-6)


def test_a_solver_that_does_not_suit_the_penalty_is_refused():
    with pytest.raises(fedgtv.InputError, match="'fedgd' takes only the squared penalty"):
        ragged_problem().run(alpha=1, solver="fedgd", penalty="l2")


def peak_bytes(problem):
    ragged_problem().run(alpha=1)  # imports
    tracemalloc.start()
    problem.run(alpha=1, tol=1e-4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def test_wide_clients_hold_no_matrix_of_features_by_features():
    problem = equal_clients(rows=10, d=2000)
    assert peak_bytes(problem) < 2000 * 2000 * 8 / 4


def test_one_huge_client_does_not_pad_the_others():
    problem = equal_clients(n=200, rows=5, d=10)
    problem.Xs[0], problem.ys[0] = np.tile(problem.Xs[0], (1000, 1)), np.tile(problem.ys[0], 1000)
    assert peak_bytes(problem) < 200 * 5000 * 10 * 8 / 10
