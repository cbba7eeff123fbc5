"""GTVMin beside the baselines. Nobody is told the graph, a strength or the number of clusters."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import fedgtv
from fedgtv.datasets import clustered_regression, rotated_digits
from simulations.studies.automatic_real import load
from simulations.tables import print_table

Maker = Callable[..., fedgtv.FederatedData]
USUAL = "local,global,fedavg,ditto,ifca,cfl,oracle"
SMALLEST = 0.002  # a smaller share of the score is a tie, however certain


def federations(folder: Path | None) -> dict[str, Maker]:
    generated: dict[str, Maker] = {
        "Synthetic regression, 10 rows a client": clustered_regression,
        "Synthetic regression, spread 0.2 within clusters": partial(clustered_regression, spread=0.2),
        "Rotated digits": rotated_digits,
    }
    tables = ("school", "parkinsons") if folder else ()
    return generated | {name: partial(load, folder, name, False) for name in tables if folder}


def measure(make: Maker, seed: int, baselines: list[str]) -> pd.DataFrame:
    data = make(seed=seed)
    names = [name for name in baselines if name != "oracle" or data.true_clusters is not None]
    summary = fedgtv.simulate(data, baselines=names, seed=seed).summary
    figures = pd.DataFrame.from_dict(summary["methods"], orient="index")
    return figures.assign(method=figures.index, seed=seed, metric=summary["metric"])


def outcome(ours: pd.Series, theirs: pd.Series, higher_is_better: bool) -> str:
    lead = (ours - theirs) * (1 if higher_is_better else -1)
    if abs(lead.mean()) <= SMALLEST * ours.mean() or lead.min() < 0 < lead.max():
        return "ties"
    return "wins" if lead.mean() > 0 else "**loses**"


def rows(runs: pd.DataFrame) -> list[dict[str, Any]]:
    metric, scores = runs["metric"].iloc[0], runs.pivot(index="seed", columns="method", values="score")
    columns = {
        "score": f"test {metric}",
        "worst_decile": "worst tenth",
        "parameter_error": "parameter error",
        "ari": "ARI",
    }
    table = []
    for method, figures in runs.groupby("method", sort=False).mean(numeric_only=True).iterrows():
        row = {"method": method} | {
            header: "" if np.isnan(figures[key]) else f"{figures[key]:.4g}"
            for key, header in columns.items()
            if key in figures
        }
        verdict = (
            "" if method == "gtvmin" else outcome(scores["gtvmin"], scores[method], metric == "accuracy")
        )
        table.append(
            row | {"rounds": round(figures["rounds"]), "MB": figures["bytes"] / 1e6, "GTVMin": verdict}
        )
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the folder of real tables; without it they are left out")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--baselines", type=lambda names: names.split(","), default=USUAL)
    arguments = parser.parse_args()
    for title, make in federations(arguments.data).items():
        print(f"### {title}\n")
        print_table(
            rows(pd.concat(measure(make, seed, arguments.baselines) for seed in range(arguments.seeds)))
        )


if __name__ == "__main__":
    main()
