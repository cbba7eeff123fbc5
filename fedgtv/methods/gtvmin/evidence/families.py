"""The models whose likelihood the evidence learner can expand, and what it needs to know of each."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedgtv.arrays import Array
from fedgtv.data.rows import Rows
from fedgtv.methods.gtvmin.evidence.likelihoods import (
    Categorical,
    Gaussian,
    Likelihood,
    square_root,
    squares,
)
from fedgtv.models.base import Learner, Shard
from fedgtv.models.blocks import Block, stack
from fedgtv.models.linear_losses import LinearLearner
from fedgtv.models.links import CrossEntropy, LogLoss, SquaredError
from fedgtv.models.numpy_model import NumpyLearner, NumpyLosses

# The nodes send a (size, size) matrix for each component, which bounds the size.
MOST_PARAMETERS = {SquaredError: 150, LogLoss: 150, CrossEntropy: 100}
MOST_USER_PARAMETERS = 100
LONGEST_STEP = 3.0


def has_affordable_curvature(learner: Learner) -> bool:
    if isinstance(learner, NumpyLearner):
        return "curvature" in learner.offers and learner.size <= MOST_USER_PARAMETERS
    if not isinstance(learner, LinearLearner) or getattr(learner, "sparse", False):
        return False
    return learner.size <= MOST_PARAMETERS.get(type(learner.link), 0)


@dataclass(frozen=True)
class Family:
    """The learner works on v, where the model's parameters are `origin + units * v`.

    Attributes
    ----------
    levels, penalised : (size,) bool arrays
        Which parameters are intercepts, and which the ridge shrinks.
    factor : float
        A client's cost is its rows times its mean loss times this.
    has_noise : bool
        Whether the cost has still to be divided by a noise variance, as a regression's has.
    exact : bool
        Whether the cost is quadratic.
    """

    levels: Array
    penalised: Array
    origin: Array
    units: Array
    factor: float
    has_noise: bool
    exact: bool

    @classmethod
    def of(cls, learner: Learner) -> "Family":
        """A built-in model's rows are standardised. A user's model gets its scales from `surveyed`."""
        size, exact = learner.size, learner.quadratic
        levels = np.zeros(size, bool)
        if isinstance(learner, LinearLearner) and learner.intercept:
            levels[-learner.n_outputs :] = True
        origin = learner.initial() if isinstance(learner, NumpyLearner) else np.zeros(size)
        return cls(levels, ~(levels & exact), origin, np.ones(size), 0.5 if exact else 1.0, exact, exact)

    @property
    def size(self) -> int:
        return len(self.levels)

    def surveyed(self, sums: dict[str, Array], regression: bool) -> "Family":
        """For a user's model, from `survey`.

        A regression's loss that vanishes where the predictions are right is a deviance, with a noise level to
        be learned. Any other loss is taken for a negative log likelihood.
        """
        curvature = sums["curvature"] / sums["rows"]
        curvature = np.where(curvature > 0, curvature, curvature.max() or 1.0)
        level = 2 * sums["cost"] / sums["rows"]
        has_noise = bool(regression and sums["cost_when_right"] < 1e-9 * sums["cost"])
        factor = float(1 / level) if has_noise else 1.0
        units = (1.0 if has_noise else 0.5) / np.sqrt(factor * curvature)
        return replace(self, units=units, factor=factor, has_noise=has_noise)

    def shortened(self, steps: Array) -> Array:
        """The expansion of a cost that is not quadratic holds only nearby."""
        lengths = np.linalg.norm(steps, axis=1, keepdims=True)
        return steps if self.exact else steps / np.maximum(1, lengths / LONGEST_STEP)

    def likelihoods(self, learner: Learner, shard: Shard, clients: Array) -> list[tuple[Array, Likelihood]]:
        """Some of a shard's clients, who all have rows, in batches of similar size."""
        rows = shard.rows.take(clients)
        if isinstance(learner, NumpyLearner):
            return [(clients, UserLikelihood(self, learner, rows, [shard.ids[i] for i in clients]))]
        assert isinstance(learner, LinearLearner)
        batches: list[tuple[Array, Likelihood]] = []
        for block in stack(rows, learner.intercept):
            assert isinstance(block, Block)  # sparse rows are left to validation
            counts, real = rows.counts[block.clients], (block.share > 0) * 1.0
            likelihood = (
                Gaussian.of(block.X, block.y, counts)
                if self.exact
                else Categorical(learner.link, learner.n_outputs, block.X, block.y, real, counts)
            )
            batches.append((clients[block.clients], likelihood))
        return batches


class UserLikelihood(Likelihood):
    """A model in plain NumPy with a `hessian`."""

    def __init__(self, family: Family, learner: NumpyLearner, rows: Rows, ids: list[Any]) -> None:
        self.family, self.learner, self.rows, self.ids, self.counts = family, learner, rows, ids, rows.counts
        shard = Shard(rows, family.factor * rows.counts, np.arange(rows.n_clients), ids)
        self.losses = NumpyLosses(learner, shard)

    def take(self, clients: Array) -> "UserLikelihood":
        ids = [self.ids[client] for client in clients]
        return UserLikelihood(self.family, self.learner, self.rows.take(clients), ids)

    def cost(self, W: Array) -> Array:
        with np.errstate(all="ignore"):  # somebody else's model may overflow
            cost = np.fmin(self.losses.value(self._own(W)), 1e100)
        return np.maximum(cost, 0) if self.family.has_noise else cost

    def expand(self, W: Array) -> tuple[Array, Array]:
        units, cost = self.family.units, self.cost(W)
        gradients = self.losses.gradient(self._own(W)) * units
        hessians = self.losses.hessians(self._own(W)) * np.outer(units, units)
        hessians += 1e-6 * self.counts[:, None, None] * np.eye(len(units))
        # Where a loss is flat, as Huber's is far out, its expansion would fall below zero. Bend it up.
        fall = squares(square_root(hessians, gradients)[1])
        flat = (cost > 0) & (fall > 2 * cost) & self.family.has_noise
        bend = 1 / (2 * cost[flat]) - 1 / fall[flat]
        hessians[flat] += bend[:, None, None] * gradients[flat, :, None] * gradients[flat, None, :]
        return square_root(hessians, gradients)

    def scores(self, w: Array) -> Array:
        halves = [self.rows.where(self.rows.rank % 2 == half) for half in range(2)]
        W = self._own(np.tile(w, (self.rows.n_clients, 1)))
        parts = [UserLikelihood(self.family, self.learner, half, self.ids).losses for half in halves]
        return np.stack([part.gradient(W) * self.family.units for part in parts], axis=1)

    def survey(self) -> dict[str, Any]:
        """At the origin: the cost, its curvature, and the cost if the targets were the predictions."""
        origin, rows = np.zeros((self.rows.n_clients, self.family.size)), self.rows
        sums = {
            "cost": self.cost(origin).sum(),
            "curvature": np.einsum("nii->i", self.losses.hessians(self._own(origin))),
            "cost_when_right": 0.0,
        }
        if self.learner.schema.task == "regression" and len(rows.y):
            right = replace(rows, y=self.learner.outputs(self.family.origin, np.ones(1), None, rows.X))
            costs = UserLikelihood(self.family, self.learner, right, self.ids).cost(origin)
            sums["cost_when_right"] = np.abs(costs).sum()
        return sums

    def _own(self, V: Array) -> Array:
        return self.family.origin + self.family.units * V


def wild_features(learner: Learner, rows: Rows, total_rows: int) -> Array:
    """The clients with a standardised feature so large that they alone would decide its coefficient."""
    if not isinstance(learner, LinearLearner):
        return np.zeros(rows.n_clients, bool)
    X = rows.X.reshape(len(rows.y), math.prod(rows.X.shape[1:]))
    largest = np.maximum(X.max(axis=1, initial=0), -X.min(axis=1, initial=0))
    return rows.sums(np.square(largest, dtype=float)) > np.maximum(100 * rows.counts, total_rows / 4)
