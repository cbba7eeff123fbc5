"""How close `simulate(data)` comes to the statistical limit when clients have very few rows."""

import argparse

import numpy as np
from scipy.special import softmax

import fedgtv
from fedgtv.datasets import clustered_regression
from simulations.studies.automatic import oracle_error
from simulations.tables import print_table

NOISE = 0.1
# Clients, clusters and rows a client.
SETTINGS = [(200, 4, 2), (2000, 4, 1), (600, 30, 5), (1000, 40, 5), (1000, 100, 10)]


def limit(data: fedgtv.FederatedData) -> float:
    """The error of Bayes' rule, told the centres and the noise, plus that of pooling the true clusters."""
    assert data.true_parameters is not None
    centres, rows = np.unique(data.true_parameters, axis=0), data.train
    posterior = softmax(-rows.sums((rows.X @ centres.T - rows.y[:, None]) ** 2) / (2 * NOISE**2), axis=1)
    return float(np.square(posterior @ centres - data.true_parameters).sum(axis=1).mean()) + oracle_error(
        data
    )


def measure(n_clients: int, n_clusters: int, n_rows: int, seed: int) -> tuple[float, ...]:
    data = clustered_regression(n_clients, n_clusters, 20, n_rows, NOISE, n_test=0, seed=seed)
    run = fedgtv.simulate(data, n_clusters=None, seed=seed)
    right = run.structure == "clusters" and run.memberships.shape[1] == n_clusters
    return run.summary["methods"]["gtvmin"]["parameter_error"], limit(data), right, run.total_rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument(
        "--setting", type=int, nargs=3, action="append", metavar=("CLIENTS", "CLUSTERS", "ROWS")
    )
    arguments = parser.parse_args()
    seeds, table = arguments.seeds, []
    for setting in arguments.setting or SETTINGS:
        error, least, right, rounds = np.transpose(
            [measure(setting[0], setting[1], setting[2], seed) for seed in range(seeds)]
        )
        line = dict(zip(("clients", "clusters", "rows"), setting, strict=True))
        means = {"mean error": error.mean(), "mean limit": least.mean(), "ratio": error.mean() / least.mean()}
        counts = {"right k": f"{right.sum():.0f} of {seeds}", "round trips, median": int(np.median(rounds))}
        table.append(line | means | counts)
    print_table(table)


if __name__ == "__main__":
    main()
