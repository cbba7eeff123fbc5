"""The interface of a GTVMin solver, which is written once for a node's whole shard of clients."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from fedgtv.arrays import Array
from fedgtv.solvers.coarse import CoarseLevel
from fedgtv.solvers.problem import Heard, Problem

State = dict[str, Array]
"""A node's memory. "w" is its clients' solution so far, and "send" what their neighbours hear next."""
Scalars = dict[str, Any]
Report = dict[str, Any]
"""What a node returns from a round: numbers, and for the coarse level `PerPatch` rows."""


@dataclass
class Progress:
    """What the coordinator knows after a round. `memory` is the solver's own, and holds only scalars.

    `sums` adds up the nodes' reports; names that start with "max_" take the maximum. `target` is the squared
    residual to reach, and `crossing()` is alpha sum A_ij v_i'v_j over the directed edges between nodes.
    A solver that `measures_distance` sets `distance`, which is relative as `tol` is, and `cause`: why it is
    slow or, if it stops, why it has not converged.
    """

    round: int
    sums: Scalars
    memory: Scalars
    target: float
    crossing: Callable[[], float]
    tol: float
    quadratic: bool
    coarse: CoarseLevel
    distance: float = np.nan
    cause: str | None = None


@dataclass(frozen=True)
class Saddle:
    """A vector for each column of the coupling, a dual for each of `edges_of`, and the duals' step size."""

    vectors: Array
    duals: Array
    sigma: float


class Solver(ABC):
    """A round is one round trip: every node runs `node_step`, then the coordinator `coordinator_step`.

    Examples
    --------
    >>> class Descent(Solver):
    ...     needs = ("gradient",)
    ...
    ...     def node_step(self, problem, state, heard, order):
    ...         W = state["w"] = state["send"]
    ...         pull = 2 * (problem.degree[:, None] * W - heard.weighted_sum())
    ...         gradient = problem.losses.gradient(W) + pull
    ...         state["send"] = W - 0.05 * gradient
    ...         return {"residual": float((gradient**2).sum())}
    """

    needs: Any = ()
    """Optional methods of `Losses` that the solver calls."""
    squared_only: ClassVar[bool] = True
    convex_only: ClassVar[bool] = False
    stochastic: ClassVar[bool] = False
    """Whether it trains for its budget of rounds, so that missing the tolerance is no surprise."""
    tolerant: ClassVar[bool] = False
    """Whether it still finds the solution when clients skip rounds and what they hear is old or inexact.

    Such a solver sets state["w"] = state["send"] first, and makes no use of `Heard.stacked`.
    """
    applies_weights: ClassVar[bool] = False
    """Whether it reads `Problem.metric`, and so works on the parameters themselves."""
    measures_distance: ClassVar[bool] = False
    """Whether it knows its distance to the solution. Any other solver's claim to be there is verified."""
    has_coarse_level: Any = False
    """Whether it reads `Problem.patches`. With a `saddle_point`, fused clients are averaged at the end."""
    default_rounds: ClassVar[int] = 20_000
    remedy: ClassVar[str] = "check the model's gradient and the scale of the data"
    """What to change if it diverges."""

    @abstractmethod
    def node_step(self, problem: Problem, state: State, heard: Heard, order: Scalars) -> Report:
        """Advance `state`, replacing arrays that the solver did not make rather than writing into them.

        In the first round `state` holds only "w" and "send", both the start, and `order` only "round".
        Report "residual", the squared norm of the optimality residual at state["w"], whenever it is known, or
        an "estimate" of it, which is only shown.

        Parameters
        ----------
        problem : Problem
            The node's losses and edges.
        state : dict of arrays
            The node's memory.
        heard : Heard
            The vectors that clients sent in the last round.
        order : dict
            What `coordinator_step` returned, and the "round".

        Returns
        -------
        dict
            Numbers for the coordinator to add up.
        """

    def coordinator_step(self, progress: Progress) -> Scalars | None:
        """The global scalars of the next round, or None once the solution is reached."""
        return None if progress.sums.get("residual", np.inf) <= progress.target else {}

    def saddle_point(self, state: State) -> Saddle | None:
        """Where a primal-dual solver stands. With it, the distance to the solution can be measured."""
        return None


def dot(A: Array, B: Array) -> float:
    return float(np.einsum("ij,ij->", A, B))


def coupling_gradient(problem: Problem, W: Array, heard: Heard) -> Array:
    """The squared penalty's gradient, 2 alpha sum_j A_ij (w_i - w_j)."""
    return 2 * (problem.degree[:, None] * W - heard.weighted_sum())


def divide_rows(A: Array, divisors: Array) -> Array:
    """A / divisors by row, and 0 where the divisor is 0."""
    return A / np.where(divisors > 0, divisors, np.inf)[:, None]
