"""Where groups outweigh clusters, plain clustering finds the groups and fair clustering the clusters."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np
from sklearn.metrics import adjusted_rand_score

import fedgtv
from fedgtv.clustering.generators import m_sbm
from fedgtv.datasets import clustered_regression
from simulations.tables import print_table

SEEDS = range(5)

Outcome = tuple[Any, Any, Any, Any]  # fair labels, plain labels, true clusters, groups


def on_m_sbm(solver: str, seed: int) -> Outcome:
    graph = m_sbm(5000, 5, 5, seed=seed)
    fair = fedgtv.FairSpectralClustering(5, solver=solver).fit(graph.weights, sensitive_features=graph.groups)
    plain = fedgtv.FairSpectralClustering(5, solver=solver).fit(graph.weights)
    return fair.labels_, plain.labels_, graph.clusters, graph.groups


def on_federation(embedding: Literal["parameters", "representation"], n_rows: int, seed: int) -> Outcome:
    data = clustered_regression(180, 3, n_rows=n_rows, n_groups=3, group_effect=2, seed=seed)
    run = fedgtv.simulate(data, embedding=embedding, seed=seed)
    return run.clusters, run.plain_clusters, data.true_clusters, data.groups


def summary(name: str, trial: Callable[[int], Outcome]) -> dict[str, Any]:
    scores = np.array(
        [
            [adjusted_rand_score(*pair) for pair in [(fair, clusters), (plain, clusters), (plain, groups)]]
            for fair, plain, clusters, groups in map(trial, SEEDS)
        ]
    )
    names = ["fair against clusters", "plain against clusters", "plain against groups"]
    means = {name: f"{mean:.2f}" for name, mean in zip(names, scores.mean(axis=0), strict=True)}
    return {"mean ARI": name} | means | {"fair, worst seed": f"{scores[:, 0].min():.2f}"}


def main() -> None:
    trials = {f"m-SBM, {solver}": partial(on_m_sbm, solver) for solver in ("auto", "admm")}
    for n_rows in (10, 30, 100):
        trials[f"federation, {n_rows} rows, parameters"] = partial(on_federation, "parameters", n_rows)
        trials[f"federation, {n_rows} rows, representation"] = partial(
            on_federation, "representation", n_rows
        )
    print_table([summary(name, trial) for name, trial in trials.items()])


if __name__ == "__main__":
    main()
