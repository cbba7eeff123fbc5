"""The preconditioned primal-dual method, for penalties that are not smooth."""

import math
from dataclasses import dataclass

import numpy as np

from fedgtv.solvers.base import Progress, Scalars, Solver, State, divide_rows, dot
from fedgtv.solvers.edges import edges_of
from fedgtv.solvers.problem import Heard, Problem

CHECK_EVERY = 5
FIRST_EPOCH = 10
EPOCH_GROWTH = 1.15  # the balance changes ever more rarely, so that the iteration settles


@dataclass(frozen=True)
class PrimalDual(Solver):
    """u = prox(u + B(2 w - w_last) / (2 s)), then w = prox_{tau L}(w - tau B'u) with tau_i = s / edge count.

    B is the incidence matrix, and both ends of an edge keep the same dual u. The coordinator adapts the
    balance s. The residual joins the two optimality conditions, grad L + B'u = 0 and u = prox(u + Bw), and is
    zero only at a solution.
    """

    needs = ("gradient",)
    squared_only = False
    convex_only = True

    def node_step(self, problem: Problem, state: State, heard: Heard, order: Scalars) -> dict[str, float]:
        edges, balance = edges_of(problem), order.get("balance", 1.0)
        W = state["w"] = state["send"]
        if "u" not in state:
            state["u"] = state["u_mark"] = np.zeros((len(edges.weights), W.shape[1]))
            state["base"], state["w_mark"] = heard.stacked, W
        step = 1 / (2 * balance)
        ascent = edges.incidence @ (step * (2 * heard.stacked - state["base"]))
        ascent += state["u"]
        U = problem.penalty.dual_prox(ascent, edges.weights, step)
        force = edges.gather @ U
        sums = {}
        if order["round"] % CHECK_EVERY == 1:
            stationarity = problem.losses.gradient(W) + force
            moved = problem.penalty.dual_prox(U + edges.incidence @ heard.stacked, edges.weights, 1.0)
            sums["primal"], sums["dual"] = dot(stationarity, stationarity), edges.total(U - moved)
            sums["residual"] = sums["primal"] + sums["dual"]
        if order.get("measure"):
            travelled = W - state["w_mark"]
            sums["w_travel"] = dot(problem.edge_counts[:, None] * travelled, travelled)
            sums["u_travel"] = edges.total(U - state["u_mark"])
            state["w_mark"], state["u_mark"] = W, U
        # Over-relaxation nearly halves the rounds, but is safe only with an exact proximal step.
        relaxation = 1.8 if problem.learner.quadratic else 1.0
        state["u"] = state["u"] + relaxation * (U - state["u"])
        state["base"] = state["base"] + relaxation * (heard.stacked - state["base"])
        base, strength = state["base"][: len(W)], problem.edge_counts / balance
        anchor = base - divide_rows(edges.gather @ state["u"], strength)
        state["send"] = problem.losses.proximal(anchor, strength, W, order["round"])
        return sums

    def coordinator_step(self, progress: Progress) -> Scalars | None:
        if super().coordinator_step(progress) is None:
            return None
        sums, memory = progress.sums, progress.memory
        balance = memory.get("balance", 1.0)
        if sums.get("w_travel") and sums.get("u_travel"):
            # The best balance makes primal and dual travel equally far in the method's own norm.
            balance = math.sqrt(balance * math.sqrt(sums["w_travel"] / (2 * sums["u_travel"])))
        memory["balance"] = balance
        measure = progress.round >= memory.get("next", FIRST_EPOCH)
        if measure:
            memory["next"] = progress.round * EPOCH_GROWTH + FIRST_EPOCH
        return {"balance": balance, "measure": measure}
