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
from fedgtv.studies.measures import Measure, study_measures
from fedgtv.studies.significance import compare
from fedgtv.studies.tables import PaperTable

CONFIDENCE = 0.95
UNFINISHED = Outcome(error="not run yet; resume the study")


class Study:
    """What `sweep` and `load_study` return.

    Attributes
    ----------
    table : DataFrame
        A row for each point of the grid, seed and method.
    curves : DataFrame
        With `evaluate_every`, a row for each of those and each evaluated round.
    grid, seeds, methods, metrics
        What was run, and the names of the metrics.
    """

    def __init__(self, description: Mapping[str, Any], title: str, outcomes: Mapping[int, Outcome]) -> None:
        self.title, self.scenario = title, description["scenario"]
        self.grid: dict[str, list[Any]] = description["grid"]
        self.seeds: list[int] = description["seeds"]
        self.methods: list[str] = description["methods"]
        self.against: str = description.get("against") or self.methods[0]
        self.figure_format: str = description.get("figures", "pdf")
        names = {outcome.score_name for outcome in outcomes.values() if outcome.score_name}
        directions = {name: up for at in sorted(outcomes) for name, up in outcomes[at].metrics.items()}
        self.metrics = list(directions)
        self._measures = study_measures(names.pop() if len(names) == 1 else "score", directions)
        cells = [
            (dict(zip([*self.grid, "seed"], values, strict=True)), outcomes.get(number, UNFINISHED))
            for number, values in enumerate(product(*self.grid.values(), self.seeds))
        ]
        self.table = self._tidy_table(cells)
        self.curves = pd.DataFrame(
            [cell | record for cell, outcome in cells for record in outcome.curves]
            or dict.fromkeys([*self.grid, "seed", "method", "round", "bytes"], ())
        )

    @property
    def failures(self) -> pd.DataFrame:
        """A row for each cell that failed, with the reason."""
        failed = self.table.loc[self.table["error"] != "", [*self.grid, "seed", "error"]]
        return failed.drop_duplicates().reset_index(drop=True)

    def measure(self, name: str) -> Measure:
        if name not in self._measures:
            raise unknown("measure", name, self._measures)
        return self._measures[name]

    def summary(self, measure: str = "score") -> pd.DataFrame:
        """A measure's mean over the seeds, with its 95% interval.

        Parameters
        ----------
        measure : str
            A column of `table`.

        Returns
        -------
        DataFrame
            For each point and method: `mean`, `low`, `high` and the number of `seeds`.
        """
        kind = self.measure(measure).kind
        values = self.table.astype({measure: float}).groupby([*self.grid, "method"], sort=False)[measure]
        mean, count = values.mean(), values.count()
        low, high = interval(mean, values.sem(), count, kind)
        return pd.DataFrame({"mean": mean, "low": low, "high": high, "seeds": count}).reset_index()

    def compare(self, measure: str = "score", against: str | None = None) -> pd.DataFrame:
        """Test every method against one, at each point of the grid.

        Parameters
        ----------
        measure : str
            A column of `table`.
        against : str, optional
            One of `methods`. By default the study's `against`, or else its first method.

        Returns
        -------
        DataFrame
            For each point and method: the `mean`, `std` and number of `seeds`, the mean `difference` from
            `against`, the two-sided `p` of a t-test paired by seed, and `p_holm`, which is corrected for all
            the tests in this frame.
        """
        self.measure(measure)
        if (against := against or self.against) not in self.methods:
            raise unknown("method", against, self.methods)
        return compare(self.table, list(self.grid), measure, against)

    def to_markdown(self, measure: str = "score", against: str | None = None) -> str:
        """`compare` as a Markdown table with a caption."""
        return self._paper_table(measure, against).markdown()

    def to_latex(self, measure: str = "score", against: str | None = None) -> str:
        """`compare` as a LaTeX `table` with a caption. It needs no package."""
        return self._paper_table(measure, against).latex()

    def _paper_table(self, measure: str, against: str | None) -> PaperTable:
        rows, axes = self.compare(measure, against), [key for key in self.grid if len(self.grid[key]) > 1]
        return PaperTable(
            rows, axes, self.measure(measure), against or self.against, self.title, len(self.seeds)
        )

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

    def _tidy_table(self, cells: list[tuple[dict[str, Any], Outcome]]) -> pd.DataFrame:
        rows = [
            cell
            | {"method": method}
            | {name: outcome.figures.get(method, {}).get(name, np.nan) for name in self._measures}
            | {"error": outcome.error, "warnings": outcome.warnings}
            for cell, outcome in cells
            for method in self.methods
        ]
        return pd.DataFrame(rows).astype(
            dict.fromkeys(("clusters_found", "converged", "rounds", "bytes"), "Int64")
        )


def interval(mean: pd.Series, error: pd.Series, count: pd.Series, kind: str) -> tuple[pd.Series, pd.Series]:
    """Student's interval. For a "size" it is taken on the log of the mean, so that it stays positive."""
    half = stats.t.ppf((1 + CONFIDENCE) / 2, count - 1) * error
    if kind == "size":
        factor = np.exp((half / mean).mask(half == 0, 0))
        return mean / factor, mean * factor
    if kind == "share":
        return (mean - half).clip(lower=mean.clip(upper=0)), (mean + half).clip(upper=1)
    return mean - half, mean + half
