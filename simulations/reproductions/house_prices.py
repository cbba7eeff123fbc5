"""Network Lasso on the Sacramento houses of Hallac, Leskovec and Boyd: one house a client."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import fedgtv
from fedgtv.graphs import Coordinates
from simulations.tables import print_table

HELD_OUT = 200


def measure(houses: pd.DataFrame, seed: int) -> dict[str, float]:
    """The held-out houses are clients without rows, which take their models from their neighbours."""
    X, y = houses[["beds_z", "baths_z", "sqft_z"]].to_numpy(), houses["price_z"].to_numpy()
    known = (np.random.default_rng(seed).permutation(len(y)) >= HELD_OUT).astype(int)
    train = (
        [X[i : i + rows] for i, rows in enumerate(known)],
        [y[i : i + rows] for i, rows in enumerate(known)],
    )
    test = {i: (X[i : i + 1], y[i : i + 1]) for i in np.flatnonzero(known == 0).tolist()}
    data = fedgtv.FederatedData.from_arrays(*train, test=test, attributes=houses[["lat", "lon"]])
    graph = Coordinates(latitude="lat", longitude="lon")
    run = fedgtv.simulate(
        data, graph=graph, penalty="l2", tol=1e-4, n_clusters=None, baselines=["global"], seed=seed
    )
    methods = run.summary["methods"]
    return {
        "seed": seed,
        "alpha": run.alpha,
        "network Lasso": methods["gtvmin"]["score"],
        "global": methods["global"]["score"],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    table = pd.read_csv(parser.parse_args().data / "sacramento" / "data.csv")
    print_table([measure(table, seed) for seed in range(5)])
