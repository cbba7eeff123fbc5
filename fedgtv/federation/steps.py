"""A node's side of GTVMin rounds."""

import numpy as np

from fedgtv.arrays import Array
from fedgtv.errors import RunError
from fedgtv.federation.conditions.faulty_round import faulty_round
from fedgtv.federation.messages import Payload
from fedgtv.federation.node import Node, Scope, operation
from fedgtv.solvers.base import Scalars, dot
from fedgtv.solvers.choice import SOLVERS
from fedgtv.solvers.problem import Heard, Problem

LARGEST_PARAMETER = 1e30


@operation
def begin(node: Node, scope: Scope, problem: Payload, shared: Array, private: Array, heard: Array) -> Payload:
    """Take a new problem and run its first round."""
    node.saved["problem"] = {**problem, "scope": vars(scope)}
    node.saved["state"] = {"w": shared, "send": shared, "private": private}
    losses, learner = node.losses(scope, private), node.learner(scope)
    origin = np.broadcast_to(learner.initial(), shared.shape)
    gradient = losses.gradient(origin) if "gradient" in learner.offers else np.zeros((0, 0))
    reply = step(node, {"round": 1}, heard)
    reply["sums"]["reference"] = dot(gradient, gradient)
    return reply


@operation
def step(node: Node, order: Scalars, heard: Array) -> Payload:
    saved, state = node.saved["problem"], node.saved["state"]
    problem = node.memo("problem", saved["version"], lambda: _problem(node))
    solver = node.plan.solver or SOLVERS[saved["solver"]]()
    problem.losses.private = state["private"].copy()
    with np.errstate(over="ignore", invalid="ignore"):
        try:
            if saved["faulty"] and (liars := node.liars(Scope(**saved["scope"]))):
                sums = faulty_round(solver, problem, state, heard, order, liars, saved["began"])
            else:
                sums = solver.node_step(problem, state, Heard(problem, state["send"], heard), order)
        except Exception as error:
            error.add_note(f"in round {order['round']} of GTVMin")
            raise
        state["private"] = problem.losses.private
        if not (
            np.isfinite(list(sums.values())).all() and dot(state["w"], state["w"]) < LARGEST_PARAMETER**2
        ):
            worst = np.nan_to_num(np.abs(state["send"]), nan=np.inf).max(axis=1).argmax()
            raise divergence(problem.losses.shard.ids[worst], order["round"], solver.remedy)
    return {"send": state.get("told", state["send"])[problem.boundary], "sums": sums}


@operation
def collect(node: Node) -> Payload:
    saved, state = node.saved["problem"], node.saved["state"]
    return {
        "shared": node.told(Scope(**saved["scope"]), state["w"], saved["began"]),
        "private": state["private"],
    }


@operation
def snapshot(node: Node) -> Payload:
    return {"state": node.saved["state"]}


@operation
def restore(node: Node, scope: Scope, problem: Payload, state: dict[str, Array]) -> Payload:
    node.saved["problem"] = {**problem, "scope": vars(scope)}
    node.saved["state"] = {name: array.copy() for name, array in state.items()}
    return {}


def divergence(client: object, round_number: int, remedy: str) -> RunError:
    return RunError(f"client {str(client)!r} diverged in round {round_number}; {remedy}")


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
