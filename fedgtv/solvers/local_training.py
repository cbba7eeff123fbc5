"""Local training with an implicit coupling step, for models that need not be convex."""

from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from fedgtv.arrays import Array
from fedgtv.models.user_code import SteppedLosses
from fedgtv.solvers.base import Progress, Scalars, Solver, State, dot
from fedgtv.solvers.edges import edges_of
from fedgtv.solvers.problem import Heard, Problem

CHECK_EVERY = 10
FIRST_SLACK, SLACK_ROUNDS = 8, 40
STABLE = 1.6  # times sigma times a client's load: its least strength. The iteration is stable above 1.5.
BLOCK_NUMBERS = 2**16  # arrays are updated in blocks that stay in the cache


@dataclass(frozen=True)
class LocalTraining(Solver):
    """Each client trains on its loss plus the force f_i that its edges exert, and sends the result v_i.

        u = prox(u + sigma B v),   f = B'u,   w = v - (f - f_last) / s
        v = a local pass from w on L_i(v) + f_i'v + s_i / 2 ||v - w||^2

    This is the primal-dual method with an inexact primal step. At a fixed point v = w, grad L + f = 0, and u
    is a subgradient of the penalty, whatever the number of local steps. The dual step sigma follows the reach
    of a pass and not alpha, so as alpha grows the update tends to gossip with drift correction, and neither
    diverges nor slows. The squared penalty needs only f; any other keeps a vector u for each edge.
    Penalty weights act on the forces alone, so a layer of little weight trains as if the client were alone.
    """

    needs = ("gradient", "reach")
    squared_only = False
    stochastic = True
    applies_weights = True
    default_rounds = 200
    remedy = "lower the model's learning_rate, or check its gradient"

    def node_step(self, problem: Problem, state: State, heard: Heard, order: Scalars) -> dict[str, float]:
        losses = cast(SteppedLosses, problem.losses)
        load = problem.degree if _sums_suffice(problem) else problem.edge_counts
        sums: dict[str, float] = {}
        if "force" not in state:
            # The reach is known only after a pass, so the first one is purely local.
            state["w"] = state["send"].astype(problem.learner.initial().dtype)
            anchor = state["w"].copy()
            state["force"], strength = np.zeros(anchor.shape, anchor.dtype), np.zeros(len(load))
        else:
            strength = np.maximum(
                STABLE * order["sigma"] * load, (load > 0) / (order["slack"] * losses.reach())
            )
            checking = order["round"] % CHECK_EVERY == 0
            couple = _couple_on_host
            if losses.accelerator and _sums_suffice(problem):
                from fedgtv.solvers.on_device import couple_on_device  # loads PyTorch

                couple = couple_on_device
            anchor, sums = couple(problem, state, heard, order["sigma"], strength, checking)
        state["send"] = losses.proximal_in_place(anchor, strength, state["w"], order["round"])
        return sums | {"load": float(load.sum()), "stiffness": float((1 / losses.reach())[load > 0].sum())}

    def coordinator_step(self, progress: Progress) -> Scalars | None:
        if super().coordinator_step(progress) is None:
            return None
        sums = progress.sums
        # Slack is 1 / s over the reach: much lets the early passes run, little settles the forces sooner.
        slack = 1 + (FIRST_SLACK - 1) / (1 + (progress.round / SLACK_ROUNDS) ** 2)
        return {
            "slack": slack,
            "sigma": (sums["stiffness"] or 1.0) / (STABLE * slack * (sums["load"] or 1.0)),
        }


def _sums_suffice(problem: Problem) -> bool:
    """Whether each parameter's force follows from the client's sum over its edges."""
    return problem.squared and (problem.metric is None or problem.metric.weights.ndim == 1)


def _couple_on_host(
    problem: Problem, state: State, heard: Heard, sigma: float, strength: Array, checking: bool
) -> tuple[Any, dict[str, float]]:
    """The anchor of the next pass, and with `checking` the residual."""
    if not checking:
        return _couple(problem, state, heard, sigma, strength), {}
    change = state["force"].copy()
    anchor = _couple(problem, state, heard, sigma, strength)
    change -= state["force"]
    stationarity = problem.losses.gradient(state["w"]) + state["force"]
    return anchor, {"residual": dot(stationarity, stationarity) + dot(change, change)}


def _couple(problem: Problem, state: State, heard: Heard, sigma: float, strength: Array) -> Array:
    """Update "force" and "w" from what was heard, and return the anchor of the next pass, w - f / s."""
    V, force = state["send"], state["force"]
    step = (1 / np.where(strength > 0, strength, np.inf)).astype(V.dtype)[:, None]
    squared = _sums_suffice(problem)
    # With double-precision weights SciPy would copy single-precision vectors, and take three times as long.
    fresh = (
        problem.coupling.astype(V.dtype) @ heard.stacked
        if squared
        else _edge_forces(problem, state, heard, sigma)
    )
    degree = problem.degree.astype(V.dtype)[:, None]
    keep: float | Array = 2 / (2 + sigma)
    if squared and problem.metric:
        keep = (2 / (2 + sigma / problem.metric.weights)).astype(V.dtype)
    W = state["w"]
    rows = max(1, BLOCK_NUMBERS // V.shape[1])
    for block in (slice(first, first + rows) for first in range(0, len(V), rows)):
        new = fresh[block]
        if squared:  # each edge's dual step is sigma times its weight, so that the sum over edges suffices
            new = degree[block] * V[block] - new
            new *= sigma
            new += force[block]
            new *= keep
        change = force[block] - new
        force[block] = new
        change *= step[block]
        np.add(V[block], change, out=W[block])
        new *= step[block]
        np.subtract(W[block], new, out=fresh[block])  # mapping new memory would cost more than all the rest
    return fresh


def _edge_forces(problem: Problem, state: State, heard: Heard, sigma: float) -> Array:
    edges, metric, dtype = edges_of(problem), problem.metric, state["send"].dtype
    sent = heard.stacked
    if metric:
        sent, sigma = metric.forward(sent).astype(dtype), sigma / metric.largest
    ascent = edges.incidence.astype(dtype) @ sent
    ascent *= sigma
    ascent += state.pop("u", 0)
    state["u"] = problem.penalty.dual_prox(ascent, edges.weights.astype(dtype), sigma)
    forces = edges.gather.astype(dtype) @ state["u"]
    return metric.backward_gradient(forces).astype(dtype) if metric else forces
