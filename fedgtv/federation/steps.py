"""A node's side of GTVMin rounds."""

from dataclasses import dataclass

import numpy as np

from fedgtv.arrays import Array
from fedgtv.errors import Divergence
from fedgtv.federation.messages import Payload
from fedgtv.federation.node import Node, Request
from fedgtv.federation.scope import Scope
from fedgtv.solvers.base import Scalars, dot
from fedgtv.solvers.choice import SOLVERS
from fedgtv.solvers.problem import Problem

LARGEST_PARAMETER = 1e30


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
        models, losses = node.models(self.problem["models"], scope), node.losses(scope)
        learner, W = node.learner(scope), models.parameters
        if learner.convex:  # only a cold start gives a client without neighbours its minimum-norm fit
            W[np.diff(self.problem["coupling"].indptr) == 0] = learner.initial()
        node.saved["problem"] = self.problem
        node.saved["state"] = {"w": W, "send": W, "private": models.personal}
        losses.private = models.personal.copy()
        origin = np.broadcast_to(learner.initial(), W.shape)
        gradient = losses.gradient(origin) if "gradient" in learner.offers else np.zeros((0, 0))
        reply = Step({"round": 1}, self.heard).perform(node)
        reply["sums"]["reference"] = dot(gradient, gradient)
        return reply


@dataclass(frozen=True)
class Step(Request, name="step"):
    order: Scalars
    heard: Array

    def perform(self, node: Node) -> Payload:
        saved, state, number = node.saved["problem"], node.saved["state"], self.order["round"]
        problem = node.memo("problem", saved["version"], lambda: _problem(node))
        solver = node.plan.solver or SOLVERS[saved["solver"]]()
        problem.losses.private = state["private"].copy()
        with np.errstate(over="ignore", invalid="ignore"):
            try:
                sums = node.solver_round(solver, problem, state, self.heard, self.order)
            except Exception as error:
                error.add_note(f"in round {number} of GTVMin")
                raise
            state["private"] = problem.losses.private
            if not (
                np.isfinite(list(sums.values())).all() and dot(state["w"], state["w"]) < LARGEST_PARAMETER**2
            ):
                worst = np.nan_to_num(np.abs(state["send"]), nan=np.inf).max(axis=1).argmax()
                raise divergence(problem.losses.shard.ids[worst], number, solver.remedy)
        _show_solution(node)
        return {"send": state.get("told", state["send"])[problem.boundary], "sums": sums}


@dataclass(frozen=True)
class End(Request, name="end"):
    """Free the solver's memory. The solution stays behind the handle."""

    def perform(self, node: Node) -> Payload:
        if "problem" not in node.saved:  # another node was lost before the first round
            return {}
        saved, state = node.saved.pop("problem"), node.saved.pop("state")
        node.forget("problem")
        node.saved["models"][saved["models"]] |= {
            "parameters": np.require(state["w"], requirements="W"),
            "personal": state["private"].copy(),
        }
        return {}


@dataclass(frozen=True)
class Snapshot(Request, name="snapshot"):
    def perform(self, node: Node) -> Payload:
        return {"state": node.saved["state"]}


@dataclass(frozen=True)
class Restore(Request, name="restore"):
    problem: Payload
    state: dict[str, Array]

    def perform(self, node: Node) -> Payload:
        node.saved["problem"] = self.problem
        node.saved["state"] = {name: array.copy() for name, array in self.state.items()}
        _show_solution(node)
        return {}


def divergence(client: object, round_number: int, remedy: str) -> Divergence:
    return Divergence(f"client {str(client)!r} diverged in round {round_number}; {remedy}")


def _show_solution(node: Node) -> None:
    """Put the solution so far behind the handle, so that it can be scored between rounds."""
    saved, state = node.saved["problem"], node.saved["state"]
    models = node.models(saved["models"], Scope(**saved["scope"]))
    models.parameters, models.personal = state["w"], state["private"]
    node.keep(saved["models"], models)


def _problem(node: Node) -> Problem:
    saved, plan = node.saved["problem"], node.plan
    scope = Scope(**saved["scope"])
    return Problem(
        node.learner(scope),
        node.losses(scope),
        plan.penalty,
        saved["coupling"],
        saved["outsiders"],
        plan.options.seed,
    )
