"""A study's report, with the figures chosen from what its table holds."""

import base64
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, product
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedgtv.report.drawing import NothingToPlot, share_legend
from fedgtv.report.pages import PANEL, Picture, picture, render
from fedgtv.studies import plotting
from fedgtv.studies.design import as_text
from fedgtv.studies.learning_curves import COSTS, learning_curves
from fedgtv.studies.measures import OPTION_NAMES
from fedgtv.studies.plotting import Where
from fedgtv.studies.study import Study

SECTIONS = {
    "How good are the models?": [["score"], ["worst_decile"], ["parameter_error"]],
    "Are the true clusters found?": [["ari", "plain_ari"]],
    "Are the clusters fair?": [["min_balance", "plain_min_balance"]],
    "What does the theory guarantee?": [["deviation", "gradient_bound", "sharp_bound", "bound"]],
    "What does it cost?": [["rounds"], ["bytes"]],
}
MOST_LINES = 6
MOST_PANELS = 6
COLUMNS = 3


@dataclass(frozen=True)
class Exhibit:
    name: str
    measure: str
    picture: Picture
    panels: int
    left_out: int


def study_report(study: Study) -> tuple[str, dict[str, bytes]]:
    """The page, and each of its figures as a file in the study's format."""
    axes = plotted_axes(study)
    sections = {"Where does it work?": list(_phase_diagrams(study, axes))} if len(axes) > 1 else {}
    for question, figures in SECTIONS.items():
        present = [[name for name in names if study.table[name].notna().any()] for names in figures]
        sections[question] = [_curves(study, names, axes) for names in present if names]
    if len(study.curves):
        sections["How fast do they learn?"] = [_learning(study, cost, axes) for cost in COSTS]
    warned = study.table.drop_duplicates([*study.grid, "seed"]).query("warnings != ''")["warnings"]
    page = render(
        "study.html",
        study=study,
        rows=study.overview(),
        sections={question: exhibits for question, exhibits in sections.items() if exhibits},
        settings=dict(_settings(study)),
        OPTION_NAMES=OPTION_NAMES,
        verdict=_verdict(study),
        warned=warned.tolist(),
    )
    exhibits = [exhibit for exhibits in sections.values() for exhibit in exhibits if exhibit.picture.pdf]
    return page, {exhibit.name: _file(exhibit.picture, study.figure_format) for exhibit in exhibits}


def _file(drawn: Picture, extension: str) -> bytes:
    return drawn.pdf if extension == "pdf" else base64.b64decode(drawn.source.partition(",")[2])


def plotted_axes(study: Study) -> list[str]:
    """The axes that vary: numbers before names, and otherwise in the grid's order."""
    varied = [key for key, values in study.grid.items() if len(values) > 1]
    return sorted(varied, key=lambda key: isinstance(study.grid[key][0], str))


def _curves(study: Study, measures: list[str], axes: list[str]) -> Exhibit:
    """Along the first axis. The others are lines if nothing else needs the colours, and otherwise panels."""
    x, *others = axes or ["method"]
    lines = sum(len(_methods_with(study, name)) for name in measures)
    together = lines == 1 and math.prod(len(study.grid[key]) for key in others) <= MOST_LINES

    def draw(figure: Figure, panels: list[tuple[Axes, Where]]) -> None:
        _draw_each(panels, lambda ax, where: plotting.curves(study, ax, measures, x, where))
        drawn = [ax for ax, _ in panels if ax.axison]
        if len(panels) > 1:
            _share(study, measures, figure, drawn)

    return _exhibit(
        measures[0], measures[0], {} if together else {key: study.grid[key] for key in others}, draw
    )


def _learning(study: Study, cost: str, axes: list[str]) -> Exhibit:
    def draw(figure: Figure, panels: list[tuple[Axes, Where]]) -> None:
        _draw_each(panels, lambda ax, where: learning_curves(study, ax, study.metrics[0], cost, where))
        if len(panels) > 1:
            share_legend([ax for ax, _ in panels if ax.axison])

    return _exhibit(f"learning-{cost}", study.metrics[0], {key: study.grid[key] for key in axes}, draw)


def _phase_diagrams(study: Study, axes: list[str]) -> Iterator[Exhibit]:
    x, y, *others = axes
    for measure in ("ari", "score"):

        def draw(figure: Figure, panels: list[tuple[Axes, Where]], measure: str = measure) -> None:
            images = _draw_each(
                panels, lambda ax, where: plotting.phase_diagram(study, ax, measure, x, y, where)
            )
            plotting.colour_bar(study, measure, images[0], [ax for ax, _ in panels])

        if methods := _methods_with(study, measure):
            facets = {key: study.grid[key] for key in others} | {"method": methods}
            yield _exhibit(f"phase-{measure}", measure, facets, draw)


def _exhibit(
    name: str,
    measure: str,
    facets: dict[str, list[Any]],
    draw: Callable[[Figure, list[tuple[Axes, Where]]], None],
) -> Exhibit:
    """A figure with a panel for each combination of the facets' values."""
    wheres = [
        dict(zip(facets, values, strict=True)) for values in islice(product(*facets.values()), MOST_PANELS)
    ]
    rows = -(-len(wheres) // COLUMNS)
    columns = -(-len(wheres) // rows)

    def draw_panels(figure: Figure) -> None:
        draw(figure, [(figure.add_subplot(rows, columns, at), where) for at, where in enumerate(wheres, 1)])

    size = PANEL if len(wheres) == 1 else (min(10.8, 4.8 * columns), 0.6 + 2.9 * rows)
    left_out = math.prod(map(len, facets.values())) - len(wheres)
    return Exhibit(name, measure, picture(draw_panels, size, pdf=True), len(wheres), left_out)


def _draw_each(panels: list[tuple[Axes, Where]], plot: Callable[[Axes, Where], Any]) -> list[Any]:
    """What `plot` returned for the panels that have data. The others stay blank."""
    drawn = []
    for ax, where in panels:
        ax.set_title(plotting.setting(where), fontsize="medium")
        try:
            drawn.append(plot(ax, where))
        except NothingToPlot:
            ax.set_axis_off()
            if not drawn and ax is panels[-1][0]:
                raise
    return drawn


def _share(study: Study, measures: list[str], figure: Figure, panels: Sequence[Axes]) -> None:
    """One legend, one label and one vertical scale for all the panels."""
    share_legend(panels)
    figure.supylabel(panels[0].get_ylabel(), fontsize="medium")
    for ax in panels:
        ax.set_ylabel("")
        plotting.mark_y(study, ax, measures, {})


def _methods_with(study: Study, measure: str) -> list[str]:
    return list(study.table["method"][study.table[measure].notna()].unique())


def _settings(study: Study) -> Iterator[tuple[str, str]]:
    """The scenario's settings that the grid does not replace."""
    flat = pd.json_normalize(study.scenario).to_dict("records")
    for key, value in (flat[0] if flat else {}).items():
        if not any(f"{key}.".startswith(f"{axis}.") for axis in study.grid):
            yield key, as_text(value)


def _verdict(study: Study) -> list[tuple[str, int]]:
    """At how many points each method but the oracle has the best mean score, to three digits."""
    means = study.summary("score").query("method != 'oracle'").dropna(subset="mean")
    if means["method"].nunique() < 2 or study.measure("score").label == "score":
        return []
    means = means.assign(study=0, mean=means["mean"].map(lambda mean: float(f"{mean:.3g}")))
    best = "max" if study.measure("score").higher_is_better else "min"
    wins = means["mean"] == means.groupby(["study", *study.grid])["mean"].transform(best)
    return list(
        wins.groupby(means["method"], sort=False).sum().sort_values(ascending=False, kind="stable").items()
    )
