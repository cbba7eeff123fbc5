"""Runs in this process, on the same Flower apps as every other runtime."""

from collections.abc import Callable
from contextlib import nullcontext
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from fedgtv.api.progress import progress_bar
from fedgtv.api.runner import conduct
from fedgtv.apps import client_app, server_app
from fedgtv.config.options import Options, Plan, is_word
from fedgtv.config.scenario import Scenario
from fedgtv.data import FederatedData
from fedgtv.errors import InputError
from fedgtv.federation.checkpoints import Checkpoints
from fedgtv.federation.coordinator import Federation
from fedgtv.federation.grid import COORDINATOR_ID, InProcessGrid, LocalContext
from fedgtv.federation.history import Ledger, Watcher
from fedgtv.federation.node import Node
from fedgtv.federation.roster import Roster
from fedgtv.results.run import Run

T = TypeVar("T")


def simulate(
    data: FederatedData,
    *,
    model: Any = Options.model,
    graph: Any = Options.graph,
    penalty: Any = Options.penalty,
    alpha: Any = Options.alpha,
    solver: Any = Options.solver,
    max_rounds: int | None = Options.max_rounds,
    tol: float = Options.tol,
    n_clusters: int | str | None = Options.n_clusters,
    clustering: Any = Options.clustering,
    baselines: Any = Options.baselines,
    nodes: int | str = Options.nodes,
    seed: int = Options.seed,
    out: str | PathLike[str] | None = None,
    resume: bool = False,
    progress: bool = False,
    **more: Any,
) -> Run:
    """Build a similarity graph, solve GTVMin on it and cluster the clients.

        minimise  sum_i L_i(w_i) + alpha * sum_{edges ij} A_ij * penalty(w_i - w_j)

    model: "auto", "linear", "logistic", "softmax", "svm", "mlp", "cnn", one of `fedgtv.models` or your own.
    graph: "learned", a rule of `fedgtv.graphs`, a networkx graph of client ids, or a matrix in client order.
    penalty: "squared", "l2" (network Lasso) or "l1".
    alpha: a number, a list to validate along, or "auto".
    tol: on the optimality residual, relative to its value at the initial parameters.
    n_clusters: a number, "auto", or None to skip clustering. clustering: a `FairSpectralClustering`.
    baselines: names of methods to train beside it. nodes: how many Flower nodes host the clients, or "each".
    out: a folder for checkpoints and the finished run; `resume` goes on from what is in it.

    docs/options.md lists these in full, and `more`: representation, weight_by_rows, embedding, conditions,
    privacy, timeout and checkpoint_seconds.
    """
    problem = {"model": model, "graph": graph, "penalty": penalty, "alpha": alpha, "seed": seed}
    solving = {"solver": solver, "max_rounds": max_rounds, "tol": tol, "nodes": nodes}
    afterwards = {"n_clusters": n_clusters, "clustering": clustering, "baselines": baselines}
    return _simulate(
        data, Plan(Options.of(problem | solving | afterwards | more)), None, out, resume, progress
    )


def run_scenario(
    scenario: Scenario, out: str | PathLike[str] | None = None, resume: bool = False, progress: bool = False
) -> Run:
    with scenario.importing():
        plan = Plan(Options.of(scenario.options))
        return _simulate(scenario.load_data(), plan, scenario, out, resume, progress)


def in_process(
    data: FederatedData, plan: Plan, job: Callable[[Federation], T], watcher: Watcher | None = None
) -> T:
    """Host the clients on nodes in this process, and have the `ServerApp` do `job` with them."""
    if not isinstance(data, FederatedData):
        raise InputError(
            f"data must be a FederatedData, not a {type(data).__name__}; see FederatedData.from_frame"
        )
    nodes, n = plan.options.nodes, data.n_clients
    count = 1 if is_word(nodes, "auto") else n if is_word(nodes, "each") else min(nodes, n)
    members = dict(enumerate(np.array_split(np.arange(n), count), COORDINATOR_ID + 1))
    contexts = [LocalContext(node, Node(plan, data, node, clients)) for node, clients in members.items()]
    outcome: list[T] = []

    def main(grid: InProcessGrid) -> None:
        federation = Federation(grid, Ledger(Checkpoints(), watcher), plan.options.timeout)
        federation.seat(Roster.of(data), members, movable=True)
        outcome.append(job(federation))

    server_app(InProcessGrid(client_app, contexts), LocalContext(COORDINATOR_ID, main))
    return outcome[0]


def _simulate(
    data: FederatedData, plan: Plan, scenario: Scenario | None, out: Any, resume: bool, progress: bool
) -> Run:
    if resume and out is None:
        raise InputError("resume needs `out`, the folder to resume from")
    folder = None if out is None else Path(out)

    def job(federation: Federation) -> Run:
        return conduct(federation, plan, data.fingerprint, scenario, folder, resume)

    with progress_bar(plan.options.tol) if progress else nullcontext() as watcher:
        return in_process(data, plan, job, watcher)
