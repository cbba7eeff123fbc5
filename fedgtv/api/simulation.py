"""Runs in this process, on the same Flower apps as every other runtime."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import fields
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from fedgtv.api.flower_apps import client_app, server_app
from fedgtv.api.progress import progress_bar
from fedgtv.api.runner import execute
from fedgtv.arrays import Array
from fedgtv.config.options import Options, Plan, is_word
from fedgtv.config.scenario import Scenario
from fedgtv.data import FederatedData
from fedgtv.errors import InputError
from fedgtv.federation.checkpoints import Checkpoints
from fedgtv.federation.coordinator import Federation
from fedgtv.federation.grid import COORDINATOR_ID, CoordinatorContext, InProcessGrid, NodeContext
from fedgtv.federation.history import History, Watcher
from fedgtv.federation.roster import Roster
from fedgtv.federation.setup import node_class
from fedgtv.results.run import Run
from fedgtv.support.checks import refusing_unknown

T = TypeVar("T")


@refusing_unknown("option")
def simulate(
    data: FederatedData,
    *,
    method: Any = Options.method,
    model: Any = Options.model,
    graph: Any = Options.graph,
    representation: Any = Options.representation,
    penalty: Any = Options.penalty,
    alpha: float | Sequence[float] | Array | str = Options.alpha,
    penalty_weights: Any = Options.penalty_weights,
    client_weights: Any = Options.client_weights,
    weight_by_rows: bool = Options.weight_by_rows,
    solver: Any = Options.solver,
    max_rounds: int | None = Options.max_rounds,
    tol: float = Options.tol,
    n_clusters: int | str | None = Options.n_clusters,
    clustering: Any = Options.clustering,
    embedding: str = Options.embedding,
    baselines: Any = Options.baselines,
    metrics: Any = Options.metrics,
    evaluate_every: int | None = Options.evaluate_every,
    callbacks: Sequence[Callable[[dict[str, Any]], object] | str] | None = Options.callbacks,
    conditions: Any = Options.conditions,
    privacy: Any = Options.privacy,
    nodes: int | str = Options.nodes,
    timeout: float = Options.timeout,
    checkpoint_seconds: float = Options.checkpoint_seconds,
    seed: int = Options.seed,
    out: str | PathLike[str] | None = None,
    resume: bool = False,
    progress: bool = False,
) -> Run:
    """Train a model for every client, and cluster the clients.

    The default method learns a similarity graph with weights A, and solves GTVMin on it:

        minimise  sum_i c_i L_i(w_i) + alpha * sum_{edges ij} A_ij * penalty(w_i - w_j)

    Parameters
    ----------
    data : FederatedData
        The clients and their rows.
    method : str, dict or Method, default="gtvmin"
        The main method: a name, a table of a name and settings, ``"module:attribute"`` or an object.
    model : str, dict or model, default="auto"
        "linear", "logistic", "softmax", "svm", "mlp", "cnn", one of `fedgtv.models`, or your own.
    graph : str, dict, rule or graph, default="learned"
        A rule of `fedgtv.graphs`, a `GraphLearner`, a networkx graph of ids, or a matrix in client order.
    representation : str, dict or callable, default="auto"
        What each client releases for a graph rule.
    penalty : {"squared", "l2", "l1"} or penalty, default="squared"
        What is charged for the difference between neighbours; "l2" is network Lasso.
    alpha : float, list of float or "auto", default="auto"
        The strength of the coupling. A list is validated.
    penalty_weights : array of shape (size,) or (size, size), or "auto", default="auto"
        A weight for each parameter, or a positive definite matrix. "auto" learns them if `alpha` is "auto".
    client_weights : array of shape (clients,) or "auto", default="auto"
        The factors c_i. "auto" learns them if `alpha` is "auto".
    weight_by_rows : bool, default=False
        Multiply each client's loss by its rows over the mean number of rows.
    solver : str, dict or Solver, default="auto"
        "auto" is the fastest built-in solver that suits the model and the penalty.
    max_rounds : int, optional
        The limit on the main method's rounds; for GTVMin, on its final solve.
    tol : float, default=1e-6
        The relative distance from the solution at which the final solve stops.
    n_clusters : int, "auto" or None, default="auto"
        None skips clustering.
    clustering : FairSpectralClustering or dict, optional
        The settings of the clustering.
    embedding : {"parameters", "representation"}, default="parameters"
        What is clustered.
    baselines : list, optional
        Methods to train beside the main one, each in any form that `method` takes.
    metrics : list of str or callable, optional
        The first is the score. By default it is the accuracy or the mean squared error.
    evaluate_every : int, optional
        Score every method after this many rounds, for `Run.curves`.
    callbacks : list of callable, optional
        Each gets every record of the curves as a dict, and stops that method's training by returning True.
    conditions : dict, optional
        Simulated participation, stragglers, lossy links and hostile clients.
    privacy : dict, optional
        Differential privacy, with at least an "epsilon".
    nodes : int, "each" or "auto", default="auto"
        How many Flower nodes host the clients. It changes the result only by rounding.
    timeout : float, default=600
        Seconds to wait for a node.
    checkpoint_seconds : float, default=10
        The least time between two checkpoints of a loop.
    seed : int, default=0
        Seeds all randomness but privacy noise.
    out : path, optional
        A folder for checkpoints and the finished run.
    resume : bool, default=False
        Go on from what is in `out`.
    progress : bool, default=False
        Show a live progress bar.

    Returns
    -------
    Run
        The models, graph, clusters and figures.

    Examples
    --------
    >>> import fedgtv
    >>> data = fedgtv.datasets.clustered_regression(n_clients=40, n_clusters=2, n_features=5)
    >>> run = fedgtv.simulate(data, baselines=["local"])
    >>> len(set(run.clusters))
    2
    """
    arguments = locals()
    options = Options(**{option.name: arguments[option.name] for option in fields(Options)})
    return _simulate(data, Plan(options), None, out, resume, progress)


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
    contexts = [NodeContext(node_class(plan)(plan, data, node, clients)) for node, clients in members.items()]
    outcome: list[T] = []

    def main(grid: Any) -> None:
        federation = Federation(grid, History(Checkpoints(), watcher), plan.options.timeout)
        federation.seat(Roster.of(data), members, movable=True)
        outcome.append(job(federation))

    server_app(InProcessGrid(client_app, contexts), CoordinatorContext(main))
    return outcome[0]


def _simulate(
    data: FederatedData, plan: Plan, scenario: Scenario | None, out: Any, resume: bool, progress: bool
) -> Run:
    if resume and out is None:
        raise InputError("resume needs `out`, the folder to resume from")
    folder = None if out is None else Path(out)

    def job(federation: Federation) -> Run:
        return execute(federation, plan, data.fingerprint, scenario, folder, resume)

    with progress_bar(plan.options.tol) if progress else nullcontext() as watcher:
        return in_process(data, plan, job, watcher)
