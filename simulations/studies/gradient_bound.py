"""Each bound over the deviation in the study bound_alpha.toml, as the median over its seeds.

python -m simulations.studies.gradient_bound
"""

import tomllib
from pathlib import Path

import numpy as np

import fedgtv
from fedgtv.datasets import clustered_regression
from simulations.tables import print_table

STUDY = tomllib.loads(Path(__file__).with_name("bound_alpha.toml").read_text())
BOUNDS = ("bound", "sharp_bound", "gradient_bound")


def ratios(alpha: float, seed: int) -> list[float]:
    settings = {name: value for name, value in STUDY["data"].items() if name != "name"}
    options = {name: STUDY[name] for name in ("model", "n_clusters", "tol", "graph")}
    run = fedgtv.simulate(clustered_regression(**settings, seed=seed), alpha=alpha, seed=seed, **options)
    deviation, *bounds = (
        sum(one[term] for one in run.summary["certificates"]) for term in ("deviation", *BOUNDS)
    )
    return [bound / deviation for bound in bounds]


if __name__ == "__main__":
    rows = []
    for alpha in STUDY["grid"]["alpha"]:
        medians = np.median([ratios(alpha, seed) for seed in range(STUDY["seeds"])], axis=0)
        rows.append({"alpha": alpha, **dict(zip(BOUNDS, medians.tolist(), strict=True))})
    print_table(rows)
