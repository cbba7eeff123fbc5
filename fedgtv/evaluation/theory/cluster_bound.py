"""Theorem 1 of "Analysis of Total Variation Minimization for Clustered Federated Learning", term by term."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from fedgtv.arrays import Array
from fedgtv.evaluation.theory.connectivity import algebraic_connectivity
from fedgtv.evaluation.theory.gradient_bound import gradient_bound

ROUNDING = 1e-13  # the share of the objective by which the premise may fail


@dataclass(frozen=True)
class Certificate:
    """For a set C of clients and a centre c. Where it `applies`, deviation <= sharp_bound <= bound.

    With `penalty_weights` M, every norm but the errors' is sqrt(w'Mw). Losses include `client_weights`.
    """

    size: int
    lambda2: float
    """Of the Laplacian of the subgraph that C induces."""
    boundary: float
    """The weight of the edges that leave C."""
    epsilon: float
    """sum_C L_i(c)."""
    radius: float
    """The largest ||w_j|| outside C."""
    deviation: float
    """sum_C ||w_i - mean_C w||^2."""
    bound: float
    """(epsilon + 2 alpha boundary (||c||^2 + radius^2)) / (alpha lambda2)."""
    sharp_bound: float
    """The same proof with nothing thrown away."""
    premise: bool
    """Whether moving all of C to c does not lower the objective, as at any minimiser."""
    applies: bool
    verdict: str
    error_of_mean: float | None = None
    """Given the truth: the squared norm of the part of w_i - true w_i that all of C share (eq. 11)."""
    error_about_mean: float | None = None
    """That of the rest (eq. 12). It is the deviation if C has one true model."""
    gradient_bound: float = math.inf
    """A bound for convex losses that needs no premise, and stays tight at a large alpha."""
    least_bound: float = math.inf
    """The least of the bounds that apply."""


def certificate(
    graph: sparse.csr_array,
    alpha: float,
    parameters: Array,
    members: Array,
    center: Array,
    *,
    own_losses: Array,
    center_losses: Array,
    gradient_changes: Array | None = None,
    errors: Array | None = None,
    objection: str | None = None,
) -> Certificate:
    """`members` are positions. The losses L_i(w_i), L_i(c) and the `errors` w_i - true w_i are the members'.

    `gradient_changes` are grad L_i(members' mean) - grad L_i(w_i), and are given for convex losses only.
    `objection` is a reason, known to the caller, why the theorem does not cover this problem.
    """
    outside = np.ones(len(parameters), bool)
    outside[members] = False
    edges, W = graph[members], parameters[members].astype(float)
    inner, leaving = edges[:, members], edges * outside
    lambda2, boundary = algebraic_connectivity(inner), float(leaving.sum())
    radius = math.sqrt(np.einsum("ij,ij->i", parameters, parameters, dtype=float)[outside].max(initial=0))
    epsilon, own = float(center_losses.sum()), float(own_losses.sum())

    spread = W - W.mean(axis=0)
    deviation = _dot(spread, spread)
    inner_variation = _dot(spread, inner.sum(axis=1)[:, None] * spread - inner @ spread)
    # With u = w - c, an edge that leaves C changes by ||u_j||^2 - ||u_i - u_j||^2 = u_i'(2 u_j - u_i).
    boundary_change = _dot(
        W - center, 2 * (leaving @ parameters) - leaving.sum(axis=1)[:, None] * (W + center)
    )
    loose = epsilon + 2 * alpha * boundary * (_dot(center, center) + radius**2)
    sharp = epsilon - own + alpha * boundary_change
    premise = sharp - alpha * inner_variation >= -ROUNDING * (abs(loose) + abs(own))
    if premise:  # this only removes rounding
        sharp = max(sharp, alpha * inner_variation)

    finite = objection is None and alpha * lambda2 > 0
    bound, sharp_bound = (top / (alpha * lambda2) if finite else math.inf for top in (loose, sharp))
    by_gradient = math.inf
    if finite and gradient_changes is not None:
        by_gradient = gradient_bound(inner, leaving.sum(axis=1), alpha, lambda2, spread, gradient_changes)
    lowest_loss = min(own_losses.min(), center_losses.min())
    objection = objection or _objection(alpha, len(members), lowest_loss, premise)
    verdict = _verdict(objection, bound, sharp_bound, by_gradient, _dot(W, W))
    terms = lambda2, boundary, epsilon, radius, deviation, bound, sharp_bound
    return Certificate(
        len(members),
        *terms,
        bool(premise),
        objection is None,
        verdict,
        *_components(errors),
        gradient_bound=by_gradient,
        least_bound=by_gradient if objection else min(by_gradient, sharp_bound),
    )


def _objection(alpha: float, size: int, lowest_loss: float, premise: bool) -> str | None:
    if size < 2:
        return "the cluster has only one client"
    if alpha == 0:
        return "alpha is 0, so nothing couples the clients"
    if lowest_loss < 0:
        return "a client's loss is negative"
    if not premise:
        return (
            "the parameters are not a minimiser: moving the whole cluster to its centre lowers the objective"
        )
    return None


def _verdict(
    objection: str | None, bound: float, sharp_bound: float, by_gradient: float, trivial: float
) -> str:
    """No deviation exceeds `trivial`, the members' summed squared norms, so a higher bound says nothing."""
    if objection:
        remedy = " The gradient bound holds all the same." if by_gradient <= trivial else ""
        return f"The theorem does not apply, because {objection}.{remedy}"
    if math.isinf(bound):
        return "The bound is vacuous: the cluster is not connected in the graph, so lambda2 is 0."
    if min(sharp_bound, by_gradient) > trivial:
        return (
            "The bound is vacuous: even its sharp form allows more deviation than the parameters' own size."
        )
    if sharp_bound > trivial:
        return "The gradient bound holds, but the theorem's two forms are too large to say anything."
    least = " The gradient bound is tighter still." if by_gradient < sharp_bound else ""
    if bound > trivial:
        return f"The bound holds, but only its sharp form is small enough to say anything.{least}"
    return f"The bound holds, in the paper's form and in the sharp one.{least}"


def _components(errors: Array | None) -> tuple[float | None, float | None]:
    if errors is None:
        return None, None
    shared = errors.mean(axis=0)
    return len(errors) * _dot(shared, shared), _dot(errors - shared, errors - shared)


def _dot(A: Array, B: Array) -> float:
    return float(np.vdot(A, B))
