"""Time and memory against the number of features, for dense and for sparse rows, each in a fresh process.

python -m simulations.benchmarks.wide dense
python -m simulations.benchmarks.wide sparse
"""

import argparse
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.linear_model import Ridge

import fedgtv
from fedgtv.datasets import clustered_regression
from simulations.benchmarks.scale import peak_gigabytes
from simulations.tables import print_table

CLIENTS, ROWS = 40, 30
RUNS: dict[str, dict[str, Any]] = {
    "given": {"graph": "knn", "alpha": 0.1, "model": fedgtv.models.Linear(ridge=1e-3)},
    "global": {"graph": "knn", "alpha": 0.1, "baselines": ["global"]},
    "default": {},
}


def sparse_regression(n_features: int, density: float = 0.001) -> fedgtv.FederatedData:
    """Two clusters. As in text, a feature occurs about as often as one over its rank."""
    random, cells = np.random.default_rng(0), round(density * n_features)
    centres = random.normal(size=(2, n_features))

    def draw(client: int) -> tuple[sparse.csr_array, np.ndarray]:
        ranks = (n_features ** random.random((ROWS, 3 * cells))).astype(int)
        columns = np.concatenate([pd.unique(row)[:cells] for row in ranks])
        values = random.normal(size=len(columns)) / np.sqrt(cells)
        X = sparse.csr_array((values, columns, cells * np.arange(ROWS + 1)), (ROWS, n_features))
        return X, X @ centres[client % 2] + 0.1 * random.normal(size=ROWS)

    train, test = (list(zip(*map(draw, range(CLIENTS)), strict=True)) for _ in range(2))
    return fedgtv.FederatedData.from_arrays(
        train[0], train[1], test=test, true_clusters=np.arange(CLIENTS) % 2
    )


def measure(kind: str, n_features: int, name: str) -> dict[str, Any]:
    """The yardstick is one ridge regression on all rows in one place, by scikit-learn."""
    fedgtv.simulate(clustered_regression(8, 2, 3), **RUNS["global"])
    data = (
        sparse_regression(n_features)
        if kind == "sparse"
        else clustered_regression(CLIENTS, 4, n_features, ROWS)
    )
    idle, began = peak_gigabytes(), time.process_time()
    run = fedgtv.simulate(data, **RUNS[name])
    seconds, peak, began = time.process_time() - began, peak_gigabytes(), time.process_time()
    Ridge().fit(data.train.X, data.train.y)
    timing = {"CPU s": seconds, "over one pooled ridge fit": seconds / (time.process_time() - began)}
    memory = {"MB added": 1024 * (peak - idle), "peak GB": peak}
    score = run.summary["methods"]["global" if name == "global" else "gtvmin"]["score"]
    return {
        "run": name,
        "features": n_features,
        "round trips": len(run.history),
        "converged": run.converged,
        **timing,
        **memory,
        "MSE": score,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["dense", "sparse"])
    parser.add_argument("--features", type=int, nargs="+")
    parser.add_argument("--runs", choices=RUNS, nargs="+", default=list(RUNS))
    arguments = parser.parse_args()
    widths = arguments.features or ([500, 5000] if arguments.kind == "dense" else [50_000])
    cases = [(arguments.kind, width, name) for name in arguments.runs for width in widths]
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        print_table(list(pool.map(measure, *zip(*cases, strict=True))))
