"""One cell of a study: a run at one point of the grid with one seed, and its figures."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from inspect import signature
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from fedgtv.api.pipeline import coordinate, train_baseline
from fedgtv.api.simulation import in_process
from fedgtv.config.options import Options, Plan
from fedgtv.config.scenario import GENERATORS, Scenario
from fedgtv.data import FederatedData
from fedgtv.errors import FedGTVWarning, InputError, RunError
from fedgtv.evaluation.curves import curve_table
from fedgtv.evaluation.metrics import METRICS, choose_metrics
from fedgtv.evaluation.scoring import FOR_RARE_CLASSES, score_notes
from fedgtv.federation.coordinator import Federation
from fedgtv.federation.setup import set_up
from fedgtv.methods.choice import choose_methods, named_methods
from fedgtv.methods.gtvmin.method import GTVMin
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


@dataclass(frozen=True)
class Cell:
    """`methods` holds each method in any form that `simulate` takes, by the name that results give it."""

    scenario: Scenario
    methods: dict[str, Any]
    name: str

    def plan(self, label: str) -> Plan:
        plan = Plan(Options.of(self.scenario.options | {"method": self.methods[label]}))
        plan.callbacks = [partial(self._report, callback, label) for callback in plan.callbacks]
        return plan

    def _report(self, callback: Callable[..., object], label: str, record: dict[str, Any]) -> object:
        return callback(record | {"method": label, "cell": self.name})


class _Started(Exception):
    """The run has passed its checks."""


def run_cell(cell: Cell) -> Outcome:
    """Each method has a federation of its own, so its figures do not depend on which others are listed.

    All is on one thread, so that sums are taken in the same order however many workers there are.
    """
    try:
        with cell.scenario.importing(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", FedGTVWarning)
            plans, data = {label: cell.plan(label) for label in cell.methods}, _seeded_data(cell.scenario)
            with threadpool_limits(1):
                runs = {
                    label: in_process(data, plan, partial(_measure, plan)) for label, plan in plans.items()
                }
    except Exception as error:
        return Outcome(error=reason(error))
    first = next(iter(runs.values()))
    texts = [str(one.message) for one in caught if issubclass(one.category, FedGTVWarning)]
    metrics = choose_metrics(next(iter(plans.values())).options.metrics, first.task)
    if notes := score_notes(first.figures):
        metrics += [METRICS[name] for name in FOR_RARE_CLASSES]
    return Outcome(
        {label: _numbers(run.figures) for label, run in runs.items()},
        score_name({"scored_on": "test" if data.has_test else "train", "metric": metrics[0].label}),
        warnings=" ".join(dict.fromkeys(texts + notes)),
        metrics={metric.name: metric.higher_is_better for metric in metrics},
        curves=[
            record | {"method": label}
            for label, run in runs.items()
            for record in run.curves.to_dict("records")
        ],
    )


def try_out(cell: Cell) -> str:
    """Take each method as far as its first round of training, by which it has refused what it will refuse.

    Returns the data's fingerprint.
    """

    def stop(phase: str, rounds: int, residual: float) -> None:
        if phase != "set-up":
            raise _Started

    with cell.scenario.importing(), warnings.catch_warnings(action="ignore"):
        plans, data = [cell.plan(label) for label in cell.methods], _seeded_data(cell.scenario)
        for plan in plans:
            with suppress(_Started):
                in_process(data, plan, partial(_measure, plan), stop)
    return data.fingerprint()


class _Measured(NamedTuple):
    figures: dict[str, Any]
    curves: Any
    task: str


def _measure(plan: Plan, federation: Federation) -> _Measured:
    """GTVMin is a whole run with its clusters and certificates. Any other method is trained as a baseline."""
    ((name, method),) = named_methods(plan.options).items()
    if isinstance(method, GTVMin):
        results = coordinate(federation, plan)[0]
        figures = results.summary["methods"][name] | _our_figures(results.summary)
        return _Measured(figures, results.curves, results.schema.task)
    clients = set_up(federation, plan)
    choose_methods(clients)  # raises the method's objections
    figures = train_baseline(clients, name, method)["figures"]
    return _Measured(figures, curve_table(clients), clients.schema.task)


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
