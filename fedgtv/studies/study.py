"""A finished study, as users hold it."""

from collections.abc import Mapping
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from fedgtv.errors import unknown
from fedgtv.report.pages import render
from fedgtv.studies.cells import Outcome
from fedgtv.studies.measures import MEASURES, Measure

CONFIDENCE = 0.95
UNFINISHED = Outcome(error="not run yet; resume the study")


class Study:
    """What `sweep` and `load_study` return."""

    def __init__(self, description: Mapping[str, Any], title: str, outcomes: Mapping[int, Outcome]) -> None:
        self.title, self.scenario = title, description["scenario"]
        self.grid: dict[str, list[Any]] = description["grid"]
        self.seeds: list[int] = description["seeds"]
        self.methods: list[str] = description["methods"]
        names = {outcome.score_name for outcome in outcomes.values() if outcome.score_name}
        self._score_name = names.pop() if len(names) == 1 else "score"
        self.table = self._tidy_table(outcomes)
        """A row for each point of the grid, seed and method."""

    @property
    def failures(self) -> pd.DataFrame:
        """A row for each cell that failed, with the reason."""
        failed = self.table.loc[self.table["error"] != "", [*self.grid, "seed", "error"]]
        return failed.drop_duplicates().reset_index(drop=True)

    def measure(self, name: str) -> Measure:
        if name not in MEASURES:
            raise unknown("measure", name, MEASURES)
        label, kind, meaning = MEASURES[name]
        if kind == "score":
            kind = "share" if self._score_name.endswith("accuracy") else "size"
        return Measure(label.format(score=self._score_name), kind, meaning)

    def summary(self, measure: str = "score") -> pd.DataFrame:
        """For each point and method: the `mean` over `seeds`, and its 95% interval from `low` to `high`.

        The interval is Student's. For errors, bounds and costs it is taken on the log of the mean (the delta
        method), so that it stays positive; for shares it ends at 1.
        """
        kind = self.measure(measure).kind
        values = self.table.astype({measure: float}).groupby([*self.grid, "method"], sort=False)[measure]
        mean, count = values.mean(), values.count()
        half = stats.t.ppf((1 + CONFIDENCE) / 2, count - 1) * values.sem()
        low, high = mean - half, mean + half
        if kind == "size":
            factor = np.exp((half / mean).mask(half == 0, 0))
            low, high = mean / factor, mean * factor
        elif kind == "share":
            low, high = low.clip(lower=mean.clip(upper=0)), high.clip(upper=1)
        return pd.DataFrame({"mean": mean, "low": low, "high": high, "seeds": count}).reset_index()

    def __repr__(self) -> str:
        cells = len(self.table) // len(self.methods)
        return f"Study({cells:,} cells over {list(self.grid)}, {self.methods}, {len(self.failures):,} failed)"

    def _repr_html_(self) -> str:
        return render("study_summary.html", study=self, rows=self.overview())

    def overview(self) -> pd.DataFrame:
        """The means of the headline measures, for each point and method."""
        headlines = ["score", "worst_decile", "parameter_error", "ari", "min_balance", "rounds"]
        means = self.table.groupby([*self.grid, "method"], sort=False)[headlines].mean().astype(float)
        return means.dropna(axis=1, how="all").reset_index()

    def _tidy_table(self, outcomes: Mapping[int, Outcome]) -> pd.DataFrame:
        rows = []
        for number, values in enumerate(product(*self.grid.values(), self.seeds)):
            cell, outcome = (
                dict(zip([*self.grid, "seed"], values, strict=True)),
                outcomes.get(number, UNFINISHED),
            )
            for method in self.methods:
                figures = {name: outcome.figures.get(method, {}).get(name, np.nan) for name in MEASURES}
                rows.append(
                    cell
                    | {"method": method}
                    | figures
                    | {"error": outcome.error, "warnings": outcome.warnings}
                )
        return pd.DataFrame(rows).astype(
            dict.fromkeys(("clusters_found", "converged", "rounds", "bytes"), "Int64")
        )
