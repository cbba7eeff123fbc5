"""`simulate(data)` on real tables, beside tuned Ditto and mixed-effects models."""

import argparse
import warnings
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
    "computers": ("rating", 0.4, None, []),
    "sleepstudy": ("Reaction", 0.5, None, []),
    "egsingle": ("math", 0.7, None, []),
    "gasoline": ("lgaspcar", 0.35, "year", []),
    "landmine": ("mine", 0.15, None, []),
    "vehicle": ("y", 0.3, None, []),
}
CLASSIFICATIONS = ("landmine", "vehicle")
MOST_RANDOM_TERMS = 7


def load(folder: Path, name: str, seed: int, attributes: bool = False) -> fedgtv.FederatedData:
    target, share, time, others = TABLES[name]
    frame = pd.read_csv(folder / name / "data.csv")
    features = [column for column in frame if column not in ("client", target, time, *others)]
    settings: dict[str, Any] = {"test_share": 1 - share, "seed": seed}
    settings["task"] = "classification" if name in CLASSIFICATIONS else "regression"
    settings["attributes"] = folder / name / "clients.csv" if attributes else None
    return fedgtv.FederatedData.from_frame(frame, "client", target, features, **settings)


def mixed_effects(data: fedgtv.FederatedData) -> float:
    """The lower test error of a random intercept and of random slopes, each by REML on the pooled rows."""
    train, test = data.encode(Encoding.from_summaries([data.summary()]))
    assert test is not None
    X, X_test = (np.column_stack([rows.X, np.ones(len(rows.y))]) for rows in (train, test))
    _, singular_values, directions = np.linalg.svd(X, full_matrices=False)
    basis = directions[singular_values > 1e-8 * singular_values[0]].T  # one-hot blocks are collinear
    errors = []
    for terms in [slice(-1, None), *[slice(None)] * (X.shape[1] <= MOST_RANDOM_TERMS)]:
        with warnings.catch_warnings(action="ignore"):
            fit = MixedLM(train.y, X @ basis, train.owner, X[:, terms]).fit(method="bfgs")
        effects = np.array([fit.random_effects[client].to_numpy() for client in range(data.n_clients)])
        own = (X_test[:, terms] * effects[test.owner]).sum(axis=1)
        errors.append(float(np.mean((X_test @ basis @ fit.fe_params + own - test.y) ** 2)))
    return min(errors)


def coverage(run: fedgtv.Run, data: fedgtv.FederatedData) -> float:
    """The share of the test rows that lie in their 90% intervals."""
    assert data.test is not None
    inside = 0
    for client, client_id in enumerate(data.client_ids):
        X, y = data.test.of(client)
        if data.layout is not None:  # stored cells are positions among a category's levels
            X = pd.DataFrame(
                {
                    column.name: np.array(column.levels, object)[cells.astype(int)]
                    if column.levels
                    else cells
                    for column, cells in zip(data.layout.columns, X.T, strict=True)
                }
            )
        if len(y):
            low, high = run.predict_interval(client_id, X)
            inside += int(((low <= y) & (y <= high)).sum())
    return inside / len(data.test.y)


def measure(folder: Path, name: str, seed: int, rivals: bool) -> dict[str, Any]:
    """Test losses are log losses, or squared errors of the standardised target."""
    data = load(folder, name, seed)
    run = fedgtv.simulate(data, baselines=["ditto"] * rivals, n_clusters=None, seed=seed)
    methods, regression = run.summary["methods"], name not in CLASSIFICATIONS
    line = {"table": name, "structure": run.structure, "gtvmin": methods["gtvmin"]["loss"]}
    line |= {
        "its round trips": run.total_rounds,
        "90% intervals cover": coverage(run, data) if regression else np.nan,
    }
    if rivals:
        line |= {"Ditto": methods["ditto"]["loss"], "Ditto's round trips": methods["ditto"]["rounds"]}
        line["mixed effects"] = mixed_effects(data) if regression else np.nan
    if (folder / name / "clients.csv").exists():
        informed = fedgtv.simulate(load(folder, name, seed, attributes=True), n_clusters=None, seed=seed)
        line["gtvmin with attributes"] = informed.summary["methods"]["gtvmin"]["loss"]
    return line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=list(TABLES), choices=list(TABLES))
    parser.add_argument("--no-rivals", dest="rivals", action="store_false")
    arguments = parser.parse_args()
    lines = pd.DataFrame(
        measure(arguments.data, name, seed, arguments.rivals)
        for name in arguments.only
        for seed in range(arguments.seeds)
    )
    by_table = lines.groupby("table", sort=False)
    table = by_table.mean(numeric_only=True)
    table.insert(0, "structure", by_table["structure"].agg(lambda verdicts: ", ".join(verdicts.unique())))
    print_table(table.reset_index().astype(object).fillna("").to_dict("records"))
    print(f"\nMedian round trips: {table['its round trips'].median():.0f}.")
    for rival in ("mixed effects", "Ditto") if arguments.rivals else ():
        ratios = (table["gtvmin"] / table[rival]).dropna()
        mean = np.exp(np.log(ratios).mean())
        print(f"Loss over that of {rival}: {mean:.3f} in the geometric mean, at most {ratios.max():.3f}.")


if __name__ == "__main__":
    main()
