"""A solver's round under simulated conditions."""

import numpy as np

from fedgtv.arrays import Array
from fedgtv.federation.conditions.attacks import Attackers
from fedgtv.federation.conditions.links import Delivered, Links
from fedgtv.solvers.base import Scalars, Solver, State, coupling_gradient, dot
from fedgtv.solvers.problem import Heard, Problem

CHECK_EVERY = 5


def faulty_round(
    solver: Solver,
    problem: Problem,
    state: State,
    outsiders: Array,
    order: Scalars,
    attackers: Attackers,
    began: int,
) -> dict[str, float]:
    """Like `Solver.node_step`, but what leaves the clients is state["told"].

    `began` counts the run's rounds before this solve. The first round sets the solve up, and is spared.
    """
    conditions, number = attackers.conditions, order["round"]
    links = problem.memo("links", None, lambda: Links(problem, conditions))
    truth = Heard(problem, state.get("told", state["send"]), outsiders)
    if number == 1:
        links.open(state, truth.stacked)
    else:
        links.carry(state, truth.stacked, began + number - 1)
    before = {"w": state["w"], "send": state["send"], "private": state["private"]}
    sums = solver.node_step(problem, state, Delivered(links, state["held"]), order)
    w_was_sent = state["w"] is before["send"]
    if number > 1 and conditions.attendance < 1:
        present = conditions.present(problem.seed, problem.losses.shard.positions, began + number)[:, None]
        state["private"] = problem.losses.private
        for name in before.keys() - {"w"} if w_was_sent else before:
            state[name] = np.where(present, state[name], before[name])
        problem.losses.private = state["private"].copy()
    state["told"] = attackers.sent(state["send"], began + number)
    # A residual computed from stale copies can vanish far from the solution, so the solver's own is not used.
    sums = {name: value for name, value in sums.items() if name not in ("residual", "estimate")}
    if w_was_sent and number % CHECK_EVERY == 0 and "gradient" in problem.learner.offers:
        sums["residual"] = _true_residual(problem, state, truth, ~attackers.lying)
    return sums


def _true_residual(problem: Problem, state: State, truth: Heard, honest: Array) -> float:
    """The honest clients' squared optimality residual, given their neighbours' latest vectors."""
    W = state["w"]
    gradient = problem.losses.gradient(W)
    if problem.squared:
        stationarity = (gradient + coupling_gradient(problem, W, truth))[honest]
        return dot(stationarity, stationarity)
    weights, (theirs, ours) = problem.coupling.data, truth.by_edge()
    stationarity = (gradient + problem.edge_weights @ state["u"])[honest]
    U = weights[:, None] * state["u"]
    gap = (U - problem.penalty.dual_prox(U + ours - theirs, weights, 1.0))[honest[problem.receivers]]
    return dot(stationarity, stationarity) + dot(gap, gap) / 2  # both ends count an edge
