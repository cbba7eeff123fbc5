"""Error against epsilon. The noise is secret, so the figures differ a little from one run to the next."""

import argparse
from typing import Any

import numpy as np

import fedgtv
from fedgtv.datasets import clustered_regression
from simulations.tables import print_table

EPSILONS = (0.5, 1, 2, 4, 8, 16)
ROWS = (50, 200, 1000)
ALPHA = 0.3


def measure(n_rows: int, epsilon: float | None, seed: int) -> dict[str, float]:
    data = clustered_regression(n_clients=100, n_rows=n_rows, n_test=n_rows, seed=seed)
    privacy = epsilon and {"epsilon": epsilon}
    run = fedgtv.simulate(data, graph="knn", alpha=ALPHA, n_clusters=4, privacy=privacy, seed=seed)
    alone = fedgtv.simulate(data, graph=np.zeros((100, 100)), alpha=0, n_clusters=None, privacy=privacy)
    ours, summary = run.summary["methods"]["gtvmin"], run.summary
    assert data.test is not None
    tests = map(data.test.of, range(data.n_clients))
    errors = [
        np.square(run.predict(client, X) - y).mean()
        for client, (X, y) in zip(data.client_ids, tests, strict=True)
    ]
    return {
        "epsilon spent": summary["privacy"]["epsilon"] if privacy else np.inf,
        "parameter error": ours["parameter_error"],
        "each client alone": alone.summary["methods"]["gtvmin"]["parameter_error"],
        "wrong edges": summary["graph"]["wrong_share"],
        "ARI": ours["ari"],
        "test MSE": float(np.mean(errors)),
        "released MSE is off by": abs(ours["score"] - np.mean(errors)) if privacy else 0.0,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2)
    seeds = range(parser.parse_args().seeds)
    table: list[dict[str, Any]] = []
    for n_rows in ROWS:
        for epsilon in (*EPSILONS, None):
            runs = [measure(n_rows, epsilon, seed) for seed in seeds]
            means = {name: float(np.mean([run[name] for run in runs])) for name in runs[0]}
            table.append({"rows a client": n_rows, "epsilon": epsilon or "no privacy"} | means)
    print_table(table)


if __name__ == "__main__":
    main()
