"""GTVMin on a faulty network, and among clients that lie."""

import argparse
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve

import fedgtv
from fedgtv.datasets import clustered_regression
from fedgtv.graphs.matrices import from_neighbours
from simulations.tables import print_table

ALPHA = 0.1
NETWORKS: dict[str, dict[str, Any]] = {
    "sound": {},
    "30% dropout, up to 5 rounds stale": {"dropout": 0.3, "staleness": 5},
    "20% participation": {"participation": 0.2},
    "20% stragglers, up to 10 rounds stale": {"stragglers": 0.2, "staleness": 10},
    "50% of messages lost": {"lost_messages": 0.5},
    "4 bits": {"bits": 4},
    "1 bit": {"bits": 1},
    "largest 20% of entries": {"keep": 0.2},
    "30% dropout, 5 stale, 20% lost, 4 bits": {
        "dropout": 0.3,
        "staleness": 5,
        "lost_messages": 0.2,
        "bits": 4,
    },
}
LIARS: dict[str, dict[str, Any]] = {
    "random, 10": {"hostile": 0.1},
    "collude, 10": {"hostile": 0.1, "attack": "collude"},
    "flip, 10": {"hostile": 0.1, "attack": "flip"},
    "drag, 1": {"hostile": 0.1, "attack": "drag", "magnitude": 1},
    "drag, 0.1": {"hostile": 0.1, "attack": "drag", "magnitude": 0.1},
    "drag, 0.01": {"hostile": 0.1, "attack": "drag", "magnitude": 0.01},
    "corrupted, 10": {"corrupted": 0.1},
}


def true_graph(data: fedgtv.FederatedData, seed: int) -> sparse.csr_array:
    """Each client picks 5 others of its true cluster."""
    random, clusters = np.random.default_rng(seed), data.true_clusters
    assert clusters is not None
    peers = [np.setdiff1d(np.flatnonzero(clusters == own), client) for client, own in enumerate(clusters)]
    return from_neighbours(np.array([random.choice(others, 5, replace=False) for others in peers]))


def optimum(data: fedgtv.FederatedData, graph: sparse.csr_array) -> np.ndarray:
    """From the normal equations of the whole federation."""
    rows = [(np.column_stack([X, np.ones(len(y))]), y) for X, y in map(data.train.of, range(data.n_clients))]
    coupling = sparse.kron(sparse.csgraph.laplacian(graph), sparse.eye_array(rows[0][0].shape[1]))
    system = sparse.block_diag([X.T @ X / len(y) for X, y in rows]) + ALPHA * coupling
    return spsolve(system.tocsc(), np.concatenate([X.T @ y / len(y) for X, y in rows])).reshape(len(rows), -1)


def networks() -> list[dict[str, Any]]:
    data = clustered_regression(n_rows=5)
    graph = true_graph(data, 0)
    best, table = optimum(data, graph), []
    for name, conditions in NETWORKS.items():
        run = fedgtv.simulate(data, graph=graph, alpha=ALPHA, n_clusters=None, conditions=conditions)
        table.append(
            {
                "network": name,
                "solver": run.summary["solver"],
                "converged": run.converged,
                "relative distance from the optimum": np.linalg.norm(run.parameters - best)
                / np.linalg.norm(best),
                "rounds": run.rounds,
                "MB": run.summary["methods"]["gtvmin"]["bytes"] / 1e6,
            }
        )
    return table


def honest_errors(seed: int) -> np.ndarray:
    """(clean run and each kind of liar, method). Every method chooses its alpha by validation."""
    data = clustered_regression(seed=seed)
    fixed = {"graph": true_graph(data, seed), "alpha": [0.001, 0.003, 0.01, 0.03, 0.05, 0.1, 1.0]}
    methods: tuple[dict[str, Any], ...] = {}, fixed | {"penalty": "l2"}, fixed
    common: dict[str, Any] = {"n_clusters": None, "seed": seed, "tol": 1e-4}
    runs = (
        [fedgtv.simulate(data, conditions=conditions, **method, **common) for method in methods]
        for conditions in (None, *LIARS.values())
    )
    return np.array([[run.summary["methods"]["gtvmin"]["parameter_error"] for run in row] for row in runs])


def liars(seeds: int) -> list[dict[str, Any]]:
    errors = np.array([honest_errors(seed) for seed in range(seeds)])
    ratios, methods = errors / errors[:, :1], ("learned graph", "network Lasso, fixed", "squared, fixed")
    return [
        {"lie, magnitude": name}
        | {
            method: f"{errors[:, row, at].mean():.2g}"
            + (f" ({ratios[:, row, at].max():,.1f}x)" if row else "")
            for at, method in enumerate(methods)
        }
        for row, name in enumerate(("none", *LIARS))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2)
    seeds = parser.parse_args().seeds
    print_table(networks())
    print("The honest clients' mean squared parameter error, and the worst seed's ratio to the clean run:\n")
    print_table(liars(seeds))


if __name__ == "__main__":
    main()
