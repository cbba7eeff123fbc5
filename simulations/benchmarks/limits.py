"""Input near each limit on size, in a fresh process with a cap on its memory. Linux only.

python -m simulations.benchmarks.limits --gigabytes 4
"""

import argparse
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any

import numpy as np
import pandas as pd

import fedgtv
from fedgtv import FederatedData
from simulations.benchmarks.scale import peak_gigabytes
from simulations.tables import print_table

CLIENTS = 10
SHORT_RUN: dict[str, Any] = {"graph": "knn", "alpha": 1.0, "tol": 0.5, "n_clusters": None}


def classes(count: int) -> FederatedData:
    """A row for each class."""
    X, y = np.random.default_rng(0).normal(size=(CLIENTS, count // CLIENTS, 3)), np.arange(count)
    return FederatedData.from_arrays(X, y.reshape(CLIENTS, -1), task="classification")


def cells(n_rows: int) -> FederatedData:
    """One column of 1,000 categories, which makes 1,000 encoded cells a row."""
    random = np.random.default_rng(0)
    columns = {"client": random.integers(CLIENTS, size=n_rows), "code": random.integers(1000, size=n_rows)}
    frame = pd.DataFrame(columns).assign(y=random.normal(size=n_rows))
    return FederatedData.from_frame(frame, "client", "y", categorical=["code"])


def columns(count: int) -> FederatedData:
    random = np.random.default_rng(0)
    return FederatedData.from_arrays(
        random.normal(size=(CLIENTS, 30, count)), random.normal(size=(CLIENTS, 30))
    )


def magnitude() -> FederatedData:
    X = np.random.default_rng(0).uniform(-1e100, 1e100, (CLIENTS, 30, 5))
    return FederatedData.from_arrays(X, X.mean(axis=2))


CASES: dict[str, tuple[str, Callable[[], FederatedData]]] = {
    "classes": ("50,000 classes of one row each", partial(classes, 50_000)),
    "fewer classes": ("3,000 classes of one row each", partial(classes, 3000)),
    "cells": ("0.9e9 encoded cells", partial(cells, 900_000)),
    "fewer cells": ("0.04e9 encoded cells", partial(cells, 40_000)),
    "columns": ("20,000 columns", partial(columns, 20_000)),
    "magnitude": ("Values up to 1e100", magnitude),
}


def attempt(gigabytes: float, case: str) -> dict[str, Any]:
    title, make = CASES[case]
    resource.setrlimit(resource.RLIMIT_AS, (int(gigabytes * 1e9),) * 2)
    data, began = make(), time.perf_counter()
    try:
        outcome = "trained" if fedgtv.simulate(data, **SHORT_RUN).converged else "did not converge"
    except fedgtv.InputError as error:
        outcome = f"refused: {error}"
    return {
        "input": title,
        "outcome": outcome,
        "seconds": time.perf_counter() - began,
        "peak GB": peak_gigabytes(),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=4)
    parser.add_argument("--cases", choices=CASES, nargs="+", default=list(CASES))
    arguments = parser.parse_args()
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        print_table(list(pool.map(partial(attempt, arguments.gigabytes), arguments.cases)))
