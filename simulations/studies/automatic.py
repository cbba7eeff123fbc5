"""How close `simulate(data)`, given no graph, alpha or k, comes to pooling the true clusters."""

import argparse
import time
from typing import Any

import numpy as np

import fedgtv
from fedgtv.datasets import clustered_regression
from simulations.tables import print_table

SETTINGS: dict[str, dict[str, Any]] = {
    "5 rows": {"n_rows": 5},
    "10 rows": {"n_rows": 10},
    "30 rows": {"n_rows": 30},
    "1 cluster": {"n_clusters": 1},
    "8 clusters": {"n_clusters": 8},
    "16 clusters": {"n_clusters": 16},
    "4 clusters, sizes 1/rank": {"cluster_sizes": "1/rank"},
    "8 clusters, sizes 1/rank": {"n_clusters": 8, "cluster_sizes": "1/rank"},
    "300 features, 30 rows": {"n_features": 300, "n_rows": 30},
}


def oracle_error(data: fedgtv.FederatedData) -> float:
    """Least squares on each true cluster's rows. It is also told that there is no intercept."""
    rows, fits = data.train, np.zeros_like(data.true_parameters)
    for cluster in np.unique(np.asarray(data.true_clusters)):
        members = data.true_clusters == cluster
        fits[members] = np.linalg.lstsq(rows.X[members[rows.owner]], rows.y[members[rows.owner]])[0]
    return float(np.square(fits - data.true_parameters).sum(axis=1).mean())


def measure(setting: dict[str, Any], seed: int) -> tuple[float, ...]:
    data = clustered_regression(**setting, seed=seed)
    began = time.perf_counter()
    run = fedgtv.simulate(data, seed=seed)
    seconds, ours = time.perf_counter() - began, run.summary["methods"]["gtvmin"]
    right_count = run.summary["clusters"]["count"] == setting.get("n_clusters", 4)
    return ours["parameter_error"] / oracle_error(data), ours["ari"], right_count, run.total_rounds, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--only", default="", help="run only the settings whose name holds this text")
    arguments = parser.parse_args()
    table = []
    for name in (name for name in SETTINGS if arguments.only in name):
        runs = [measure(SETTINGS[name], seed) for seed in range(arguments.seeds)]
        ratio, ari, right_count, rounds, seconds = np.transpose(runs)
        table.append(
            {
                "setting": name,
                "error / oracle's, median": np.median(ratio),
                "worst": ratio.max(),
                "ARI, median": np.median(ari),
                "worst ARI": ari.min(),
                "right k": f"{right_count.sum():.0f} of {len(runs)}",
                "total rounds, median": int(np.median(rounds)),
                "seconds, most": seconds.max(),
            }
        )
    print_table(table)


if __name__ == "__main__":
    main()
