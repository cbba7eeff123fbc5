"""FedRelax: block coordinate minimisation by all clients at once."""

from dataclasses import dataclass

import numpy as np

from fedgtv.solvers.base import Scalars, Solver, State, divide_rows, dot
from fedgtv.solvers.problem import Heard, Problem
from fedgtv.support import checks


@dataclass(frozen=True)
class FedRelax(Solver):
    """w_i moves `damping` of the way to argmin L_i(w) + alpha d_i ||w - weighted neighbour mean||^2.

    Parameters
    ----------
    damping : float, default=0.9
        At 1 it oscillates on bipartite graphs.
    local_steps : int, default=1
        The passes that refine a step with no closed form.
    """

    damping: float = 0.9
    local_steps: int = 1

    needs = ("gradient",)
    convex_only = True
    tolerant = True

    def __post_init__(self) -> None:
        checks.number("damping", self.damping, positive=True, at_most=1)
        checks.whole("local_steps", self.local_steps)

    def node_step(self, problem: Problem, state: State, heard: Heard, order: Scalars) -> dict[str, float]:
        W = best = state["w"] = state["send"]
        mean, strength = divide_rows(heard.weighted_sum(), problem.degree), 2 * problem.degree
        gradient = problem.losses.gradient(W) + strength[:, None] * (W - mean)
        for _ in range(self.local_steps):
            best = problem.losses.proximal(mean, strength, best, order["round"])
        state["send"] = W + np.where(strength > 0, self.damping, 1)[:, None] * (best - W)
        return {"residual": dot(gradient, gradient)}
