"""Network Lasso beside CVXPY and cut-pursuit: the time to an objective at least as low as the rival's."""

import argparse
import subprocess
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

import fedgtv
from fedgtv.arrays import Array
from simulations.benchmarks.problems import Problem, fastest, planar_graph
from simulations.tables import print_table

Solve = Callable[..., "fedgtv.Run"]
ROUNDS = [*range(5, 100, 5), *range(100, 2000, 50)]
REPEATS = 5


def race(solve: Solve, objective: Callable[[Array], float], goal: float) -> dict[str, Any]:
    """A whole `simulate` call with the fewest rounds that reach `goal`, and one to the default tolerance."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "GTVMin did not converge")
        rounds = next(rounds for rounds in ROUNDS if objective(solve(max_rounds=rounds).parameters) <= goal)
        seconds, run = fastest(partial(solve, max_rounds=rounds), REPEATS)
    whole, converged = fastest(solve, 1)
    ours = {"rounds": run.rounds, "simulate, s": seconds, "objective": objective(run.parameters)}
    return {"rounds to tol": converged.rounds, "s to tol": whole} | ours


def row(name: str, seconds: float, their_objective: float, ours: dict[str, Any]) -> dict[str, Any]:
    above = ours.pop("objective") / their_objective - 1
    rival = {"rival": name, "rival, s": seconds, "speed-up": seconds / ours["simulate, s"]}
    return ours | rival | {"our objective above its": above}


def against_cvxpy(alpha: float = 0.1, within: float = 1e-4) -> None:
    """The goal is within 1e-4 of the rival's objective, which is the accuracy that SCS is asked for."""
    problem, table = Problem.draw(200, 20), []
    for penalty, solver in (("squared", "OSQP"), ("squared", "SCS"), ("l2", "SCS"), ("l2", "CLARABEL")):
        objective = partial(problem.objective, alpha=alpha, penalty=penalty)
        seconds, W = fastest(partial(problem.with_cvxpy, alpha, penalty, solver), 3)
        goal = objective(W) * (1 + (within if penalty == "l2" else 1e-9))
        ours = race(partial(problem.simulate, alpha, penalty=penalty), objective, goal)
        table.append({"penalty": penalty} | row(f"CVXPY with {solver}", seconds, objective(W), ours))
    print_table(table)


def against_cut_pursuit(python: str, weights: list[float], n: int = 10_000) -> None:
    """Mean estimation in 3 dimensions: 4 regions of the plane, noise 0.5, and the loss ||w - y||^2 / 2."""
    random, (points, graph) = np.random.default_rng(1), planar_graph(n)
    regions = 2 * (points[:, 0] > 0.5) + (points[:, 1] > 0.5)
    observed = random.normal(size=(4, 3))[regions] + 0.5 * random.normal(size=(n, 3))
    scale, upper = np.sqrt(1.5), sparse.triu(graph, format="csr")  # the mean over 3 rows is then the loss
    data = fedgtv.FederatedData.from_arrays([scale * np.eye(3)] * n, list(scale * observed))
    problem, table = Problem(data, graph), []
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "problem.npz"), Path(folder, "result.npz")
        np.savez(source, observed=observed, indptr=upper.indptr, indices=upper.indices)
        for weight in weights:
            script, repeats = Path(__file__).with_name("cut_pursuit_side.py"), REPEATS if weight >= 1 else 1
            subprocess.run([python, "-I", script, source, str(weight), str(repeats), result], check=True)
            theirs, objective = dict(np.load(result)), partial(problem.objective, alpha=weight, penalty="l2")
            goal = objective(theirs["parameters"])
            ours = race(partial(problem.simulate, weight, penalty="l2"), objective, goal)
            table.append({"weight": weight} | row("cut-pursuit", float(theirs["seconds"]), goal, ours))
    print_table(table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cut-pursuit", metavar="PYTHON", help="an interpreter with pycut-pursuit")
    parser.add_argument("--weights", type=float, nargs="+", default=[0.3, 2.0])
    arguments = parser.parse_args()
    if arguments.cut_pursuit:
        against_cut_pursuit(arguments.cut_pursuit, arguments.weights)
    else:
        against_cvxpy()
