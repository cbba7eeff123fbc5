"""A client's model as a mixture of several models of one kind."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import log_softmax, logsumexp

from fedgtv.arrays import Array
from fedgtv.data.rows import Rows
from fedgtv.models.base import Learner, Losses, Shard, row_scores
from fedgtv.models.outputs import outputs_on

LEAST_WEIGHT = 1e-30  # keeps the log of a weight finite, also in single precision


@dataclass
class MixtureLearner(Learner):
    """A private row holds the mixture weights, and each component's parameters and own private row.

    The coupled vector only stands for the client: it is the weighted mean of the components.
    """

    component: Learner
    n_components: int

    def __post_init__(self) -> None:
        self.size, self.ridge = self.component.size, self.component.ridge
        self.row_scaling = getattr(self.component, "row_scaling", None)

    def initial(self) -> Array:
        return self.component.initial()

    def initial_private(self) -> Array:
        one = np.concatenate([[1 / self.n_components], self.initial(), self.component.initial_private()])
        return np.tile(one, self.n_components).astype(self.initial().dtype)

    def parts(self, private: Array) -> tuple[Array, Array, Array]:
        """Views of the weights (clients, components), and of the components' parameters and private rows."""
        rows = private.reshape(len(private), self.n_components, -1)
        return rows[:, :, 0], rows[:, :, 1 : 1 + self.size], rows[:, :, 1 + self.size :]

    def restored_private(self, private: Array) -> Array:
        """A copy whose components are in the units of the encoded rows."""
        assert self.row_scaling is not None
        components = self.parts(restored := private.copy())[1]
        components[:] = self.row_scaling.restore(components.reshape(-1, self.size)).reshape(components.shape)
        return restored

    def losses(self, shard: Shard) -> Losses:
        return MixtureLosses(self, shard)

    def outputs(self, w: Array, private: Array, exported: bytes | None, X: Any) -> Array:
        weights, parameters, own = (part[0] for part in self.parts(private[None]))
        outputs = [self.component.outputs(*pair, exported, X) for pair in zip(parameters, own, strict=True)]
        return _mixed(np.stack(outputs, axis=1), weights[None])


class MixtureLosses(Losses):
    def __init__(self, learner: MixtureLearner, shard: Shard) -> None:
        super().__init__(shard)
        self.learner, self.component = learner, learner.component.losses(shard)

    def components(self) -> Iterator[Array]:
        """Each component's parameters, while `self.component` holds its private rows."""
        _, parameters, own = self.learner.parts(self.private)
        for number in range(self.learner.n_components):
            self.component.private = own[:, number].copy()
            yield parameters[:, number].copy()
            own[:, number] = self.component.private

    def component_outputs(self, rows: Rows) -> Array:
        """(rows, components) values, or (rows, components, classes) scores."""
        learner = self.learner.component
        return np.stack([outputs_on(learner, self.component, W, rows) for W in self.components()], axis=1)

    def outputs(self, W: Array, rows: Rows) -> Array:
        return _mixed(self.component_outputs(rows), self.learner.parts(self.private)[0][rows.owner])

    def evaluate(self, W: Array, rows: Rows) -> tuple[Array, Array]:
        if not len(rows.y):
            return np.zeros(len(W)), np.zeros(len(W))
        outputs, counts = self.outputs(W, rows), np.maximum(rows.counts, 1)
        losses = row_losses(outputs[:, None], rows.y)[:, 0]
        return rows.sums(losses) / counts, rows.sums(row_scores(outputs, rows.y)) / counts

    def export(self, W: Array) -> list[bytes] | None:
        return self.component.export(W)

    def proximal(self, anchor: Array, strength: Array, at: Array, round_number: int) -> Array:
        raise NotImplementedError("a mixture is trained component by component")


def row_losses(outputs: Array, y: Array) -> Array:
    """(rows, components): the squared error or the log loss of `component_outputs`."""
    if outputs.ndim == 2:
        return (outputs - y[:, None]) ** 2
    return -log_softmax(outputs, axis=2)[np.arange(len(y)), :, np.maximum(y, 0)]  # -1 is an unseen label


def _mixed(outputs: Array, weights: Array) -> Array:
    """The mean of the components' values, or the log of the mean of their probabilities."""
    if outputs.ndim == 2:
        return (outputs * weights).sum(axis=1)
    return logsumexp(
        log_softmax(outputs, axis=2) + np.log(np.maximum(weights, LEAST_WEIGHT))[..., None], axis=1
    )
