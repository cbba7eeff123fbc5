"""A comparison as a table for a paper: methods down, the grid's points across."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import pandas as pd

from fedgtv.report.wording import counted, method_name, number
from fedgtv.studies.measures import Measure, option_name

POINTS_ACROSS = 3  # more do not fit a page, and go into further blocks
LATEX = {
    **{sign: f"\\{sign}" for sign in "#$%&_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*-,"},  # after \\ or each other they would change their meaning
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
}


@dataclass(frozen=True)
class Markup:
    """How one format writes the pieces of a table."""

    text: Callable[[str], str]
    plus_minus: str
    less: str
    bold: str
    missing: str


def _one_line(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)


def _latex_text(text: str) -> str:
    def escaped(found: re.Match[str]) -> str:
        return LATEX[found[0]]

    return re.sub(r"""[#$%&_{}\\~^<>|"`\[\]*]|-(?=-)|,(?=,)""", escaped, _one_line(text))


def _markdown_text(text: str) -> str:
    text = re.sub(r"([\\`*_\[\]|$~#])", r"\\\1", _one_line(text))
    return text.replace("&", "&amp;").replace("<", "&lt;")


IN_LATEX = Markup(_latex_text, r"$\pm$", "$<$", r"\textbf{{{}}}", "--")
IN_MARKDOWN = Markup(_markdown_text, "\N{PLUS-MINUS SIGN}", "&lt;", "**{}**", "\N{EN DASH}")


@dataclass(frozen=True)
class PaperTable:
    """`rows` come from `Study.compare`, and `axes` are the options that vary among them."""

    rows: pd.DataFrame
    axes: list[str]
    measure: Measure
    against: str
    title: str
    seeds: int

    def markdown(self) -> str:
        parts = [self._caption(IN_MARKDOWN)]
        for settings, body in self._blocks(IN_MARKDOWN):
            header = ["Method", *(cell for setting in settings for cell in (setting, "p"))]
            lines = [header, ["---", *["---:"] * (len(header) - 1)], *body]
            parts.append("\n".join(f"| {' | '.join(line)} |" for line in lines))
        return "\n\n".join(parts) + "\n"

    def latex(self) -> str:
        """It needs no package."""
        lines = [r"\begin{table}", r"\centering", rf"\caption{{{self._caption(IN_LATEX)}}}", r"\small"]
        for settings, body in self._blocks(IN_LATEX):
            wrapped = r"\multicolumn{{2}}{{p{{0.22\linewidth}}}}{{\centering {}}}"
            lines += [
                r"\par\medskip",
                rf"\begin{{tabular}}{{l{'rr' * len(settings)}}}",
                r"\hline",
                " & ".join(["", *map(wrapped.format, settings)]) + r" \\",
                "Method" + r" & mean $\pm$ s.d. & $p$" * len(settings) + r" \\",
                r"\hline",
                *(" & ".join(line) + r" \\" for line in body),
                r"\hline",
                r"\end{tabular}",
            ]
        return "\n".join([*lines, r"\end{table}", ""])

    def _caption(self, markup: Markup) -> str:
        label, tests = self.measure.label, int(self.rows["p"].count())
        sentences = [self.title + "." * (self.title[-1:] not in ".?!")]
        sentences += [
            f"{label[0].upper()}{label[1:]}: mean and standard deviation over {counted(self.seeds, 'seed')}."
        ]
        if self.measure.higher_is_better is not None:
            sentences += [f"The {'highest' if self.measure.higher_is_better else 'lowest'} mean is bold."]
        if tests:
            sentences += [
                f"p is from a two-sided paired t-test against {method_name(self.against)}, "
                f"with Holm's correction for {counted(tests, 'comparison')}."
            ]
        if self.rows["seeds"].between(1, self.seeds - 1).any():
            sentences += ["Where some seeds have no result, the number that do is in parentheses."]
        return markup.text(" ".join(sentences).strip())

    def _blocks(self, markup: Markup) -> Iterator[tuple[list[str], list[list[str]]]]:
        """The heading of each point, and a line of cells for each method."""
        methods = list(self.rows["method"].unique())
        points = [self.rows[at : at + len(methods)] for at in range(0, len(self.rows), len(methods))]
        for first in range(0, len(points), POINTS_ACROSS):
            across = points[first : first + POINTS_ACROSS]
            columns = [[markup.text(method_name(method)) for method in methods]]
            columns += [column for point in across for column in self._columns(point, markup)]
            yield (
                [markup.text(self._setting(point)) for point in across],
                list(map(list, zip(*columns, strict=True))),
            )

    def _setting(self, point: pd.DataFrame) -> str:
        values = {option_name(key): point[key].iloc[0] for key in self.axes}
        texts = [
            value if name == "data" else f"{name} = {value if isinstance(value, str) else f'{value:g}'}"
            for name, value in values.items()
        ]
        return ", ".join(texts) or self.measure.label

    def _columns(self, point: pd.DataFrame, markup: Markup) -> tuple[list[str], list[str]]:
        rivals = point["mean"][point["method"] != "oracle"]
        best = {True: rivals.max(), False: rivals.min(), None: math.nan}[self.measure.higher_is_better]
        means, tests = [], []
        for row in point.to_dict("records"):
            cell = _mean_and_spread(row["mean"], row["std"], markup)
            cell = (
                markup.bold.format(cell)
                if math.isclose(row["mean"], best) and row["method"] != "oracle"
                else cell
            )
            means.append(cell + f" ({row['seeds']})" * (0 < row["seeds"] < self.seeds))
            p = row["p_holm"]
            tests.append(
                markup.missing if math.isnan(p) else f"{markup.less}0.001" if p < 0.001 else f"{p:.3f}"
            )
        return means, tests


def _mean_and_spread(mean: float, spread: float, markup: Markup) -> str:
    """The mean to three digits, or as far as the spread's first digit, and the spread to the same place."""
    if not math.isfinite(mean):
        return markup.missing if math.isnan(mean) else "inf"
    if not math.isfinite(spread):
        return number(mean)
    leading = math.floor(math.log10(abs(mean))) if mean else 0
    if not -5 < leading < 7:
        return f"{mean:.2e} {markup.plus_minus} {spread:.0e}"
    places = max(0, min(max(2 - leading, -math.floor(math.log10(spread)) if spread else 0), 3 - leading))
    return f"{mean:,.{places}f} {markup.plus_minus} {spread:,.{places}f}"
