"""The stochastic block table of SarcheshmehPour, Tian, Zhang and Jung, with the errors that it leaves out."""

import warnings

import networkx as nx
import numpy as np

import fedgtv
from fedgtv.models import Linear
from simulations.tables import print_table

ROWS, FEATURES, NOISE = 10, 100, 0.001
ALPHA = 0.01 / ROWS  # their weight of 0.01 stands against the summed squared loss, and ours against the mean
# Clusters and their size: the published training errors of GTVMin and of FedAvg.
PUBLISHED = {(2, 100): (1.42e-5, 2.86), (3, 50): (1.83e-5, 4.31), (4, 50): (3.13e-5, 4.77)}


def measure(n_clusters: int, size: int) -> list[dict[str, object]]:
    random, n = np.random.default_rng(0), n_clusters * size
    truth = np.repeat(0.5 * random.integers(2, size=(n_clusters, FEATURES)), size, axis=0)
    X = random.normal(size=(2, n, ROWS, FEATURES))
    y = np.einsum("snmd,nd->snm", X, truth) + NOISE * random.normal(size=X.shape[:3])
    data = fedgtv.FederatedData.from_arrays(X[0], y[0])
    graph = nx.planted_partition_graph(n_clusters, size, 0.5, 0.01, seed=0)
    with warnings.catch_warnings(action="ignore", category=fedgtv.FedGTVWarning):  # they stop at 1,000 too
        problem = {"model": Linear(intercept=False), "graph": graph, "penalty": "l1", "alpha": ALPHA}
        run = fedgtv.simulate(data, **problem, max_rounds=1000, n_clusters=None)
    fits = {
        "GTVMin": run.parameters,
        "global": np.tile(np.linalg.lstsq(X[0].reshape(-1, FEATURES), y[0].ravel())[0], (n, 1)),
        "local": (np.linalg.pinv(X[0]) @ y[0][..., None])[..., 0],
    }
    table = []
    for (method, W), published in zip(fits.items(), (*PUBLISHED[n_clusters, size], ""), strict=True):
        train, test = np.square(np.einsum("snmd,nd->snm", X, W) - y).mean(axis=(1, 2))
        errors = {"training MSE": train, "published": published, "held-out MSE": test}
        parameter_error = np.square(W - truth).sum(axis=1).mean()
        table.append(
            {
                "clients": f"{n_clusters} x {size}",
                "method": method,
                **errors,
                "parameter error": parameter_error,
            }
        )
    return table


if __name__ == "__main__":
    print_table([row for setting in PUBLISHED for row in measure(*setting)])
