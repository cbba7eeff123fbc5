"""One cell of a study: a run at one point of the grid with one seed, and its figures."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from inspect import signature
from numbers import Real
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from fedgtv.api.pipeline import coordinate
from fedgtv.api.simulation import in_process
from fedgtv.config.options import Options, Plan
from fedgtv.config.scenario import GENERATORS, Scenario
from fedgtv.data import FederatedData
from fedgtv.errors import FedGTVWarning, InputError, RunError
from fedgtv.report.run_plots import score_name
from fedgtv.support import plugins


@dataclass(frozen=True)
class Outcome:
    """The figures of each method, or why there are none."""

    figures: dict[str, dict[str, float]] = field(default_factory=dict)
    score_name: str = ""
    error: str = ""
    warnings: str = ""
    metrics: dict[str, bool] = field(default_factory=dict)
    """Whether higher is better, for each metric, the score first."""
    curves: list[dict[str, Any]] = field(default_factory=list)


class _Started(Exception):
    """The run has passed its checks."""


def run_cell(scenario: Scenario) -> Outcome:
    """On one thread, so that sums are taken in the same order however many workers there are."""
    try:
        with scenario.importing(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", FedGTVWarning)
            plan, data = Plan(Options.of(scenario.options)), _seeded_data(scenario)
            with threadpool_limits(1):
                summary = in_process(data, plan, lambda federation: coordinate(federation, plan))[0].summary
    except Exception as error:
        return Outcome(error=reason(error))
    figures = {name: _numbers(record) for name, record in summary["methods"].items()}
    figures["gtvmin"] |= _numbers(_our_figures(summary))
    texts = dict.fromkeys(str(one.message) for one in caught if issubclass(one.category, FedGTVWarning))
    return Outcome(figures, score_name(summary), warnings=" ".join(texts))


def try_out(scenario: Scenario) -> str:
    """Take the run as far as its first round of training, by which it has refused what it will refuse.

    Returns the data's fingerprint.
    """

    def stop(phase: str, rounds: int, residual: float) -> None:
        if phase != "set-up":
            raise _Started

    with scenario.importing(), warnings.catch_warnings(action="ignore"):
        plan, data = Plan(Options.of(scenario.options)), _seeded_data(scenario)
        with suppress(_Started):
            in_process(data, plan, lambda federation: coordinate(federation, plan), stop)
    return data.fingerprint()


def reason(error: BaseException) -> str:
    text = " ".join(str(error).split())
    return text if isinstance(error, InputError | RunError) else f"{type(error).__name__}: {text}"


def _seeded_data(scenario: Scenario) -> FederatedData:
    """The run's seed also draws the data, or a table's test rows, unless the data has a seed of its own."""
    table: Any = scenario.data if isinstance(scenario.data, Mapping) else {"name": scenario.data}
    source, seed = table.get("name"), {"seed": scenario.options["seed"]}
    if source is None:
        return replace(scenario, data=seed | table).load_data()
    settings = {key: value for key, value in table.items() if key != "name"}
    generator = plugins.resolve("data", source, GENERATORS)
    data = plugins.construct("data", generator, (seed if _takes_seed(generator) else {}) | settings)
    if not isinstance(data, FederatedData):
        raise InputError(f"the study's data is a {type(data).__name__}, not a FederatedData")
    return data


def _takes_seed(generator: Any) -> bool:
    if not callable(generator):
        return False
    parameters = signature(generator).parameters.values()
    return any(one.name == "seed" or one.kind is one.VAR_KEYWORD for one in parameters)


def _our_figures(summary: dict[str, Any]) -> dict[str, Any]:
    """What only GTVMin has: its alpha, graph, fair and plain clusters, and the theorem's terms."""
    figures = {"alpha_used": summary["alpha"], "converged": summary["converged"]}
    figures["wrong_share"] = summary["graph"].get("wrong_share")
    if clusters := summary["clusters"]:
        figures["clusters_found"] = clusters["count"]
        if clusters["fair"]:
            figures |= {key: clusters["fair"][key] for key in ("min_balance", "mean_balance")}
            figures |= {f"plain_{key}": clusters["plain"].get(key) for key in ("ari", "min_balance")}
    if certificates := summary.get("certificates"):
        # The inequality holds cluster by cluster, so it holds for the sums.
        proven = all(one["applies"] for one in certificates)
        for key in ("boundary", "deviation", *("sharp_bound", "bound") * proven):
            figures[key] = sum(one[key] for one in certificates)
        for key in ("gradient_bound", "least_bound"):
            figures[key] = sum(one.get(key, np.nan) for one in certificates)
        figures["lambda2"] = min(one["lambda2"] for one in certificates)
    return figures


def _numbers(record: Mapping[str, Any]) -> dict[str, float]:
    return {key: float(value) for key, value in record.items() if isinstance(value, Real)}
