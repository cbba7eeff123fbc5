"""`simulate(data)` on real tables, beside tuned local and global fits and a mixed-effects model."""

import argparse
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.regression.mixed_linear_model import MixedLM

import fedgtv
from fedgtv.data import Encoding
from simulations.tables import print_table

# Table: target, share of rows to train on, time column, and columns that are no features.
TABLES = {
    "school": ("y", 0.2, None, ["school_gender", "school_denomination"]),
    "hsb82": ("mAch", 0.3, None, ["meanses", "sector", "cses"]),
    "parkinsons": ("total_UPDRS", 0.05, "test_time", ["age", "sex", "motor_UPDRS"]),
    "fmi_daily": ("tmax_next", 0.2, "day", ["lat", "lon"]),
}


def load(folder: Path, name: str, by_time: bool, seed: int) -> fedgtv.FederatedData:
    target, share, time, others = TABLES[name]
    frame = pd.read_csv(folder / name / "data.csv")
    features = [column for column in frame if column not in ("client", target, time, *others)]
    split: dict[str, Any] = {"test_share": 1 - share, "time": time if by_time else None, "seed": seed}
    split["attributes"] = folder / name / "clients.csv"
    return fedgtv.FederatedData.from_frame(frame, "client", target, features, task="regression", **split)


def mixed_effects(data: fedgtv.FederatedData) -> float:
    """The test error of fixed slopes with a random intercept per client, by REML on the pooled rows."""
    train, test = data.encode(Encoding.from_summaries([data.summary()]))
    assert test is not None
    X, X_test = (np.column_stack([rows.X, np.ones(len(rows.y))]) for rows in (train, test))
    _, singular_values, directions = np.linalg.svd(X, full_matrices=False)
    basis = directions[singular_values > 1e-8 * singular_values[0]].T  # one-hot blocks are collinear
    with warnings.catch_warnings(action="ignore"):
        fit = MixedLM(train.y, X @ basis, train.owner).fit()
    intercepts = np.array([fit.random_effects[client].iloc[0] for client in range(data.n_clients)])
    return float(np.mean((X_test @ basis @ fit.fe_params + intercepts[test.owner] - test.y) ** 2))


def measure(data: fedgtv.FederatedData, seed: int) -> dict[str, float]:
    """Test errors of the standardised target."""
    run = fedgtv.simulate(
        replace(data, attributes=None), baselines=["local", "global"], n_clusters=None, seed=seed
    )
    informed = fedgtv.simulate(data, n_clusters=None, seed=seed)
    errors = {name: figures["loss"] for name, figures in run.summary["methods"].items()}
    errors["mixed effects"] = mixed_effects(data)
    return errors | {"gtvmin with attributes": informed.summary["methods"]["gtvmin"]["loss"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=20)
    arguments = parser.parse_args()
    table = []
    for name, (_, share, time, _) in TABLES.items():
        for by_time in (False, True) if time else (False,):
            seeds = range(arguments.seeds)
            errors = pd.DataFrame(measure(load(arguments.data, name, by_time, seed), seed) for seed in seeds)
            ratio = errors["gtvmin"] / errors[["local", "global"]].min(axis=1)
            row = {"table": name, "training rows": f"{'first' if by_time else 'random'} {share:.0%}"}
            ratios = {
                "ours / better of local and global": f"{ratio.median():.3f}",
                "worst": f"{ratio.max():.3f}",
            }
            table.append(row | errors.median().to_dict() | ratios)
    print_table(table)


if __name__ == "__main__":
    main()
