"""Rounds of the GTVMin solvers: beside centralised CG, on long graphs, and for classifiers."""

import argparse
from typing import Any

import numpy as np
from scipy import sparse

import fedgtv
from fedgtv.datasets import rotated_digits
from fedgtv.graphs.matrices import from_pairs
from simulations.benchmarks.problems import Problem, planar_graph
from simulations.tables import print_table

WITHOUT_COARSE = {"name": "cg", "coarse": False}


def random_graph() -> None:
    problem, table = Problem.draw(200, 20), []
    for alpha in (0.01, 0.1, 1.0, 10.0):
        central, ours = problem.bare_solve(alpha)[1], problem.simulate(alpha).rounds
        others = {
            name: problem.simulate(alpha, solver=name).rounds for name in ("accelerated", "fedrelax", "fedgd")
        }
        table.append(
            {"alpha": alpha, "centralised CG": central, "cg": ours, "ratio": ours / central, **others}
        )
    print_table(table)


def long_graphs(side: int = 64) -> None:
    """Clients have 5 features and 2 rows, and each quarter of the graph has parameters of its own."""
    n, random = side**2, np.random.default_rng(0)
    order, (points, planar) = np.arange(n), planar_graph(n)
    cells = order.reshape(side, side)
    ends = (np.r_[cells[1:].ravel(), cells[:, 1:].ravel()], np.r_[cells[:-1].ravel(), cells[:, :-1].ravel()])
    graphs: dict[str, tuple[sparse.csr_array, np.ndarray]] = {
        "ring": (from_pairs(n, order, (order + 1) % n), 4 * order // n),
        "grid": (from_pairs(n, *ends), 2 * (order >= n // 2) + (order % side >= side // 2)),
        "6 nearest in the plane": (planar, 2 * (points[:, 0] > 0.5) + (points[:, 1] > 0.5)),
    }
    table = []
    for name, (graph, quarters) in graphs.items():
        X = random.normal(size=(n, 2, 5))
        y = np.einsum("nmd,nd->nm", X, random.normal(size=(4, 5))[quarters]) + 0.1 * random.normal(
            size=(n, 2)
        )
        problem = Problem(fedgtv.FederatedData.from_arrays(list(X), list(y)), graph)
        for coarse in (True, False):
            solver = {"name": "cg", "coarse": coarse}
            runs = {alpha: problem.simulate(alpha, solver=solver) for alpha in 10.0 ** np.arange(-2, 6)}
            assert all(run.converged for run in runs.values())
            rounds = {f"{alpha:g}": run.rounds for alpha, run in runs.items()}
            table.append({"graph": name, "coarse level": "on" if coarse else "off", **rounds})
    print_table(table)


def classifiers() -> None:
    data, table = rotated_digits(), []
    for model in ("softmax", "svm"):
        for name, solver in (("on", "cg"), ("off", WITHOUT_COARSE)):
            options: dict[str, Any] = {"model": model, "graph": "knn", "solver": solver, "n_clusters": None}
            runs = {
                alpha: fedgtv.simulate(data, alpha=alpha, **options) for alpha in (0.001, 0.01, 0.1, 1, 10)
            }
            assert all(run.converged for run in runs.values())
            table.append(
                {"model": model, "coarse level": name} | {f"{a:g}": run.rounds for a, run in runs.items()}
            )
    print_table(table)


PARTS = {"random": random_graph, "long": long_graphs, "classifiers": classifiers}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    PARTS[parser.parse_args().part]()
