"""What solvers see in a private run: a quadratic round each client's last noisy gradient step, and no row."""

from dataclasses import replace

import numpy as np

from fedgtv.arrays import Array
from fedgtv.data.rows import Rows
from fedgtv.models.base import Curvature, Learner, Losses, Shard


class Surrogate(Learner):
    """L_i(w) = ||w - centres_i||^2 / (2 step_size), so a GTVMin solve is one proximal gradient step.

    The coordinator, which only needs to know what it offers, has no `centres`.
    """

    offers = frozenset({"gradient", "smoothness", "curvature"})
    convex = quadratic = True

    def __init__(self, learner: Learner, step_size: float, centres: Array | None = None) -> None:
        self.learner, self.step_size, self.centres = learner, step_size, centres
        self.size, self.ridge = learner.size, learner.ridge

    def initial(self) -> Array:
        return self.learner.initial().astype(float)

    def initial_private(self) -> Array:
        return self.learner.initial_private()

    def losses(self, shard: Shard) -> Losses:
        total = len(shard.rows.y)
        blank = replace(shard, rows=Rows(np.empty((total, 0)), np.zeros(total), shard.rows.counts))
        return SurrogateLosses(
            blank, self.initial() if self.centres is None else self.centres, self.step_size
        )

    def outputs(self, w: Array, private: Array, exported: bytes | None, X: Array) -> Array:
        return self.learner.outputs(w, private, exported, X)


class SurrogateLosses(Losses):
    def __init__(self, shard: Shard, centres: Array, step_size: float) -> None:
        super().__init__(shard)
        self.centres, self.stiffness = centres, shard.weights * (shard.rows.counts > 0) / step_size

    def evaluate(self, W: Array, rows: Rows) -> tuple[Array, Array]:
        raise NotImplementedError("a surrogate reads no rows")

    def value(self, W: Array) -> Array:
        return self.stiffness * np.square(W - self.centres).sum(axis=1) / 2

    def gradient(self, W: Array) -> Array:
        return self.stiffness[:, None] * (W - self.centres)

    def smoothness(self) -> Array:
        return self.stiffness

    def curvature(self, W: Array, shift: Array) -> Curvature:
        total = self.stiffness + shift
        return Curvature(lambda R: R / np.where(total > 0, total, np.inf)[:, None], None)

    def proximal(self, anchor: Array, strength: Array, at: Array, round_number: int) -> Array:
        return at - self.curvature(at, strength).solve(self.gradient(at) + strength[:, None] * (at - anchor))
