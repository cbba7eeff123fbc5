"""A node's side of GTVMin rounds."""

from dataclasses import dataclass, field

import numpy as np

from fedgtv.arrays import Array
from fedgtv.errors import Divergence
from fedgtv.federation.messages import Payload
from fedgtv.federation.node import Node, Request
from fedgtv.federation.scope import Scope
from fedgtv.solvers.base import Report, Scalars, Solver, State, dot
from fedgtv.solvers.choice import SOLVERS
from fedgtv.solvers.coarse import LocalPatches, PerPatch
from fedgtv.solvers.problem import Problem
from fedgtv.solvers.weighted import WeightedLearner, weighted
from fedgtv.solvers.weights import Metric, with_client_weights

LARGEST_PARAMETER = 1e120  # its square is still far from overflow


@dataclass(frozen=True)
class Boundary(Request, name="boundary"):
    """The starting vectors of the clients at `places`, which have neighbours on other nodes."""

    scope: Scope
    models: str
    places: Array

    def perform(self, node: Node) -> Payload:
        return {"send": node.models(self.models, self.scope).parameters[self.places]}


@dataclass(frozen=True)
class Begin(Request, name="begin"):
    """Take a new problem and run its first round."""

    problem: Payload
    heard: Array

    def perform(self, node: Node) -> Payload:
        scope = Scope(**self.problem["scope"])
        models, learner = node.models(self.problem["models"], scope), node.learner(scope)
        W, heard = models.parameters, self.heard
        if learner.convex:  # only a cold start gives a client without neighbours its minimum-norm fit
            W[np.diff(self.problem["coupling"].indptr) == 0] = learner.initial()
        node.saved["problem"], node.saved["state"] = self.problem, {"private": models.personal}
        solver, problem, state = solve_in_hand(node)
        if isinstance(problem.learner, WeightedLearner):
            W, heard = problem.learner.metric.forward(W), problem.learner.metric.forward(heard)
        state["w"] = state["send"] = W
        reference = 0.0
        if "gradient" in learner.offers and not solver.measures_distance:
            gradient = problem.losses.gradient(np.broadcast_to(problem.learner.initial(), W.shape))
            reference = dot(gradient, gradient)
        reply = Step({"round": 1}, heard).perform(node)
        reply["sums"]["reference"] = reference
        return reply


@dataclass(frozen=True)
class Step(Request, name="step"):
    """One round. `by_patch` is the order's `PerPatch` part, and `patches` the node's view of new patches."""

    order: Scalars
    heard: Array
    by_patch: dict[str, Array] = field(default_factory=dict)
    patches: Payload | None = None

    def to_payload(self) -> Payload:
        unused = [name for name in ("by_patch", "patches") if not getattr(self, name)]
        return {name: value for name, value in super().to_payload().items() if name not in unused}

    def perform(self, node: Node) -> Payload:
        (solver, problem, state), number = solve_in_hand(node, self.patches), self.order["round"]
        order = self.order | {name: PerPatch(rows) for name, rows in self.by_patch.items()}
        with np.errstate(over="ignore", invalid="ignore"):
            try:
                reply = as_reply(node.solver_round(solver, problem, state, self.heard, order))
            except Exception as error:
                error.add_note(f"in round {number} of GTVMin")
                raise
            state["private"] = problem.losses.private
            finite = np.isfinite(list(reply["sums"].values())).all()
            if not (finite and dot(state["w"], state["w"]) < LARGEST_PARAMETER**2):
                worst = np.nan_to_num(np.abs(state["send"]), nan=np.inf).max(axis=1).argmax()
                raise divergence(problem.losses.shard.ids[worst], number, solver.remedy)
        _show_solution(node, problem, state["w"])
        return {"send": state.get("told", state["send"])[problem.boundary], **reply}


@dataclass(frozen=True)
class End(Request, name="end"):
    """Free the solver's memory. The solution, or the proposal to `accept`, stays behind the handle."""

    accept: str | None = None

    def perform(self, node: Node) -> Payload:
        if "problem" not in node.saved:  # another node was lost before the first round
            return {}
        if self.accept:
            _, problem, state = solve_in_hand(node)
            _show_solution(node, problem, state[self.accept])
        stored = node.saved["models"][node.saved.pop("problem")["models"]]
        stored["parameters"] = np.require(stored["parameters"], requirements="W")
        stored["personal"] = np.array(node.saved.pop("state")["private"])
        node.forget("problem")
        return {}


@dataclass(frozen=True)
class Snapshot(Request, name="snapshot"):
    def perform(self, node: Node) -> Payload:
        return {"state": node.saved["state"]}


@dataclass(frozen=True)
class Restore(Request, name="restore solve"):
    problem: Payload
    state: dict[str, Array]

    def perform(self, node: Node) -> Payload:
        node.saved["problem"] = self.problem
        node.saved["state"] = {name: array.copy() for name, array in self.state.items()}
        _, problem, state = solve_in_hand(node)
        _show_solution(node, problem, state["w"])
        return {}


def solve_in_hand(node: Node, patches: Payload | None = None) -> tuple[Solver, Problem, State]:
    """What the node is solving, with new `patches` if they are given."""
    saved, state = node.saved["problem"], node.saved["state"]
    solver = node.plan.solver or SOLVERS[saved["solver"]]()
    problem = node.memo("problem", saved["version"], lambda: _problem(node, solver))
    if patches:
        saved["patches"] = patches
    if saved["patches"] and (patches or not hasattr(problem, "patches")):
        problem.patches = LocalPatches(**saved["patches"])
    problem.losses.private = state["private"].copy()
    return solver, problem, state


def as_reply(report: Report) -> Payload:
    by_patch = {name: value.rows for name, value in report.items() if isinstance(value, PerPatch)}
    sums = {name: value for name, value in report.items() if name not in by_patch}
    return {"sums": sums, "by_patch": by_patch} if by_patch else {"sums": sums}


def divergence(client: object, round_number: int, remedy: str) -> Divergence:
    return Divergence(f"client {str(client)!r} diverged in round {round_number}; {remedy}")


def _show_solution(node: Node, problem: Problem, vectors: Array) -> None:
    """Put the solution so far behind the handle, so that it can be scored between rounds."""
    saved = node.saved["problem"]
    models = node.models(saved["models"], Scope(**saved["scope"]))
    if isinstance(problem.learner, WeightedLearner):
        vectors = problem.learner.metric.backward(vectors).astype(models.parameters.dtype, copy=False)
    models.parameters, models.personal = vectors, node.saved["state"]["private"]
    node.keep(saved["models"], models)


def _problem(node: Node, solver: Solver) -> Problem:
    saved, plan = node.saved["problem"], node.plan
    scope = Scope(**saved["scope"])
    learner, losses = node.learner(scope), node.losses(scope)
    if saved["client_weights"] is not None:
        losses = learner.losses(with_client_weights(losses.shard, saved["client_weights"]))
    metric = None if saved["penalty_weights"] is None else Metric(saved["penalty_weights"])
    if metric and not solver.applies_weights:
        learner, losses, metric = WeightedLearner(learner, metric), weighted(losses, metric), None
    return Problem(
        learner, losses, plan.penalty, saved["coupling"], saved["outsiders"], plan.options.seed, metric
    )
