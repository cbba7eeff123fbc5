"""Whether the default run's verdict, intervals and weights hold, and what a wild client does to it."""

import argparse
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import expit

import fedgtv
from fedgtv.arrays import Array
from fedgtv.datasets import clustered_regression
from simulations.studies.automatic_real import coverage
from simulations.tables import print_table


def along(shape: Callable[[Array], Array], seed: int, n: int = 200, rows: int = 10) -> fedgtv.FederatedData:
    """Clients with 10 features, whose parameters lie uniformly on a curve in a random plane."""
    random = np.random.default_rng(seed)
    W = shape(random.uniform(-1, 1, n)) @ np.linalg.qr(random.normal(size=(10, 2)))[0].T
    X = random.normal(size=(n, rows + 20, 10))
    y = np.einsum("nrd,nd->nr", X, W) + 0.1 * random.normal(size=X.shape[:2])
    return fedgtv.FederatedData.from_arrays(X[:, :rows], y[:, :rows], test=(X[:, rows:], y[:, rows:]))


def line(places: Array) -> Array:
    return np.column_stack([places, np.ones(len(places))])


def ring(places: Array) -> Array:
    return np.column_stack([np.cos(np.pi * places), np.sin(np.pi * places)])


def rare_positives(seed: int) -> fedgtv.FederatedData:
    """100 clients of 50 rows from one logistic model, with 1% positives."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(100, 50, 5))
    y = random.random(X.shape[:2]) < expit(X.sum(axis=2) / np.sqrt(5) - 5.1)
    return fedgtv.FederatedData.from_arrays(X, y.astype(int))


def with_wild_client(data: fedgtv.FederatedData, what: str) -> fedgtv.FederatedData:
    """Client 0 has its "target", its first "feature" or one "cell" a thousand times too large."""
    X, y, own = data.train.X.copy(), data.train.y.copy(), data.train.counts[0]
    {"target": y[:own], "feature": X[:own, 0], "cell": X[:1, 0]}[what][:] *= 1000
    return replace(data, train=replace(data.train, X=X, y=y))


def error_of_others(run: fedgtv.Run, data: fedgtv.FederatedData) -> float:
    """The squared parameter error of all clients but the first. The true intercept is 0."""
    assert run.parameters is not None and data.true_parameters is not None
    return float(
        np.square(run.parameters - np.pad(data.true_parameters, [(0, 0), (0, 1)]))[1:].sum(axis=1).mean()
    )


def repeated(run: fedgtv.Run, data: fedgtv.FederatedData) -> fedgtv.Run:
    names = ("graph", "alpha", "model", "penalty_weights", "client_weights")
    return fedgtv.simulate(data, n_clusters=None, **{name: getattr(run, name) for name in names})


KINDS: dict[str, tuple[str, Callable[[int], fedgtv.FederatedData]]] = {
    "one model": ("shared", lambda seed: clustered_regression(n_clusters=1, seed=seed)),
    "4 clusters": ("clusters", lambda seed: clustered_regression(seed=seed)),
    "4 clusters, spread 0.2": ("clusters", lambda seed: clustered_regression(spread=0.2, seed=seed)),
    "4 clusters, 1 row": ("clusters", lambda seed: clustered_regression(600, 4, 5, 1, seed=seed)),
    "a line": ("continuum", lambda seed: along(line, seed)),
    "a ring": ("continuum", lambda seed: along(ring, seed)),
    "one classifier, 1% positives": ("shared", rare_positives),
}


def verdicts(seeds: int) -> list[dict[str, Any]]:
    table = []
    for name, (right, draw) in KINDS.items():
        found, covered, moved = Counter[str](), [], []
        for seed in range(seeds):
            run = fedgtv.simulate(data := draw(seed), n_clusters=None, seed=seed)
            found[run.structure] += 1
            if seed < 3:
                covered += [coverage(run, data)] if data.test else []
                moved.append(np.abs(repeated(run, data).parameters - run.parameters).max())
        others = ", ".join(f"{verdict} {count}" for verdict, count in found.items() if verdict != right)
        table.append(
            {
                "data": name,
                "right verdict": f"{right}: {found[right]} of {seeds}",
                "other verdicts": others,
                "90% intervals cover": np.mean(covered) if covered else "",
                "largest change when passed back": max(moved),
            }
        )
    return table


def wild_clients(seeds: int) -> list[dict[str, Any]]:
    table = []
    for name, setting in {
        "60 clients, 2 clusters": (60, 2, 5, 15),
        "200 clients, 4 clusters": (200, 4, 20, 10),
    }.items():
        datas = [clustered_regression(*setting, n_test=0, seed=seed) for seed in range(seeds)]
        clean = np.mean([error_of_others(fedgtv.simulate(data, n_clusters=None), data) for data in datas])
        line: dict[str, Any] = {"data": name, "error without it": clean}
        for what in ("target", "feature", "cell"):
            runs = (fedgtv.simulate(with_wild_client(data, what), n_clusters=None) for data in datas)
            line[f"times that, {what}"] = np.mean(list(map(error_of_others, runs, datas))) / clean
        table.append(line)
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["verdicts", "wild"])
    parser.add_argument("--seeds", type=int)
    arguments = parser.parse_args()
    print_table(
        verdicts(arguments.seeds or 20)
        if arguments.table == "verdicts"
        else wild_clients(arguments.seeds or 10)
    )


if __name__ == "__main__":
    main()
