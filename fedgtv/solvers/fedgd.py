"""FedGD and FedSGD: plain gradient steps on the whole objective."""

from dataclasses import dataclass

import numpy as np

from fedgtv.arrays import Array, keyed_uniform
from fedgtv.solvers.base import Progress, Scalars, Solver, State, coupling_gradient, dot
from fedgtv.solvers.problem import Heard, Problem
from fedgtv.support import checks

FULL_GRADIENT_EVERY = 25


@dataclass(frozen=True)
class FedGD(Solver):
    """w_i -= step_size (grad L_i + 2 alpha sum_j A_ij (w_i - w_j)); plain gradient descent.

    Parameters
    ----------
    step_size : float, optional
        By default 1 over a bound on the objective's curvature.
    """

    step_size: float | None = None

    tolerant = True
    default_rounds = 100_000
    remedy = "lower the solver's step_size"

    def __post_init__(self) -> None:
        if self.step_size is not None:
            checks.number("step_size", self.step_size, positive=True)

    @property
    def needs(self) -> tuple[str, ...]:
        return ("gradient",) if self.step_size else ("gradient", "smoothness")

    def node_step(self, problem: Problem, state: State, heard: Heard, order: Scalars) -> dict[str, float]:
        W = state["w"] = state["send"]
        step_size = self.step_size or order.get("step_size")
        if step_size is None:
            return {"max_smoothness": float((problem.losses.smoothness() + 4 * problem.degree).max())}
        direction, sums = self._direction(problem, W, coupling_gradient(problem, W, heard), order["round"])
        state["send"] = W - step_size * direction
        return sums

    def _direction(self, problem: Problem, W: Array, pull: Array, round_number: int) -> tuple[Array, Scalars]:
        gradient = problem.losses.gradient(W) + pull
        return gradient, {"residual": dot(gradient, gradient)}

    def coordinator_step(self, progress: Progress) -> Scalars | None:
        if "max_smoothness" in progress.sums:
            progress.memory["step_size"] = 1 / (progress.sums["max_smoothness"] or 1)
        return None if super().coordinator_step(progress) is None else dict(progress.memory)


@dataclass(frozen=True)
class FedSGD(FedGD):
    """FedGD on a fresh mini-batch each round, with the step shrunk by 1 + round / `decay_rounds`.

    Parameters
    ----------
    step_size : float, optional
        The first step; by default as for `FedGD`.
    batch_size : int, default=32
        The rows that each client draws in a round.
    decay_rounds : int, default=200
        The round in which the step has halved.
    """

    batch_size: int = 32
    decay_rounds: int = 200

    stochastic = True
    default_rounds = 2000

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.whole("batch_size", self.batch_size)
        checks.whole("decay_rounds", self.decay_rounds)

    def _direction(self, problem: Problem, W: Array, pull: Array, round_number: int) -> tuple[Array, Scalars]:
        shard = problem.losses.shard
        rows = shard.rows
        draws = keyed_uniform(problem.seed, "batch", shard.positions[rows.owner], rows.rank, round_number)
        chosen = np.zeros(len(draws), bool)
        chosen[np.lexsort((draws, rows.owner))] = rows.rank < self.batch_size
        batch = problem.learner.losses(shard.where(chosen))
        batch.private = problem.losses.private
        measured = round_number % FULL_GRADIENT_EVERY == 0
        sums = super()._direction(problem, W, pull, round_number)[1] if measured else {}
        return (batch.gradient(W) + pull) / (1 + round_number / self.decay_rounds), sums
