"""Second derivatives of any convex losses: their own where they have them, else differences of gradients."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fedgtv.arrays import Array
from fedgtv.models.user_code import SteppedLosses
from fedgtv.solvers.patches import membership

STEP = 1e-6  # of a finite difference, relative to the parameters
MOST_PROBES = 256  # past this many parameters, one gradient measures several of them


def has_hessians(losses: Any) -> bool:
    """Whether the losses have `hessian_product`, `summed_curvatures` and `curvature` in a metric."""
    return getattr(losses, "summed_curvatures", None) is not None


def has_bound(losses: Any) -> bool:
    """Whether those also take None for W, and then give an upper bound that holds everywhere."""
    return has_hessians(losses) and not isinstance(getattr(losses, "unweighted", losses), SteppedLosses)


def width(losses: Any) -> int:
    """The size of F in `summed_curvatures`: the number of one output's parameters, or 0 if unknown."""
    if not has_hessians(losses):
        return 0
    learner = getattr(losses, "unweighted", losses).learner
    return int(getattr(learner, "shape", [learner.size])[0])


def hessian_product(losses: Any, W: Array) -> Callable[[Array], Array]:
    """V -> H_i V_i at W."""
    if has_hessians(losses):
        return losses.hessian_product(W)
    gradient, reach = losses.gradient(W), STEP * (np.abs(W).max(initial=0) or 1.0)

    def product(V: Array) -> Array:
        lengths = np.abs(V).max(axis=1, keepdims=True)
        steps = reach / np.where(lengths > 0, lengths, 1.0)
        return (losses.gradient(W + steps * V) - gradient) / steps

    return product


def summed_curvatures(losses: Any, W: Any, labels: Array, count: int, *, diagonal: bool) -> Array:
    """For each label its clients' summed Hessian, as F in F kron I: (count, width, width), or its diagonal.

    Losses without Hessians of their own always give the diagonal.
    """
    if has_hessians(losses):
        return losses.summed_curvatures(W, labels, count, diagonal=diagonal)
    return membership(labels, count).T @ diagonals(losses, W)


def diagonals(losses: Any, W: Array) -> Array:
    """(clients, size): about the diagonal of each client's Hessian."""
    product, result = hessian_product(losses, W), np.zeros(W.shape)
    for first in range(min(W.shape[1], MOST_PROBES)):
        probe = np.zeros(W.shape)
        probe[:, first::MOST_PROBES] = 1
        result += probe * np.abs(product(probe))
    return result
