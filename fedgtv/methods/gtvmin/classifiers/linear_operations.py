"""What the nodes do while the coupling of a large linear classifier is learned."""

from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np
from scipy import sparse

from fedgtv.arrays import Array
from fedgtv.federation.local import LocalClients, LocalModels
from fedgtv.federation.operation import Lookup, Operation
from fedgtv.federation.replies import Each, Reduction, Sum, Total
from fedgtv.graphs.representations import flat_features
from fedgtv.methods.gtvmin.classifiers.lbfgs import SideBySide
from fedgtv.models.linear_losses import LinearLosses
from fedgtv.models.links import SquaredHinge

MOST_LOCAL_STEPS, LOCAL_TOLERANCE = 20, 1e-4


@dataclass(frozen=True)
class SecondMoments(Operation):
    """Each group's sum of x x' over its rows, or only the diagonal of that."""

    groups: Array
    n_groups: int
    diagonal: bool

    measures = True

    def run(self, node: LocalClients, models: LocalModels) -> dict[str, Reduction]:
        rows, present = node.losses.shard.rows, np.unique(self.groups)
        features, intercept = flat_features(rows), cast(LinearLosses, node.losses).learner.intercept
        sums = []
        for group in present:
            X = features[self.groups[rows.owner] == group].astype(float)
            if intercept:
                X = (sparse.hstack if sparse.issparse(X) else np.hstack)([X, np.ones((X.shape[0], 1))])
            total = (X * X).sum(axis=0) if self.diagonal else X.T @ X
            sums.append(total.toarray() if sparse.issparse(total) else total)
        return {"sums": Total(np.array(sums), present, self.n_groups)}


@dataclass(frozen=True)
class RowSums(Operation):
    """For each of the models that a client is sent: its loss, curvature by class, and gradient.

    They are summed over the rows of each group, and leave out the ridge.
    """

    models: Lookup
    groups: Array
    n_groups: int

    measures = True

    def run(self, node: LocalClients, models: LocalModels) -> dict[str, Reduction]:
        sums = row_sums(cast(LinearLosses, node.losses), self.models.picked)
        return {"sums": Sum(np.concatenate(sums, axis=2), self.groups, self.n_groups)}


@dataclass(frozen=True)
class ValidationLosses(Operation):
    """Each client's loss under each of the models that it is sent, summed over its validation rows."""

    models: Lookup

    measures = True

    def run(self, node: LocalClients, models: LocalModels) -> dict[str, Reduction]:
        return {"losses": Each(_validation_losses(node, self.models.picked))}


@dataclass(frozen=True)
class Personalise(Operation):
    """The validation losses after each client has fitted its own rows while pulled towards its centre.

    A client minimises its summed loss + rows * ridge * ||w||^2 + sum(pull * (w - centre)^2) / 2, which is
    nearly its GTVMin model on a random graph. The pull is `slopes` or `intercepts`.
    """

    centres: Lookup
    slopes: float
    intercepts: float
    ridge: float

    measures = True

    def run(self, node: LocalClients, models: LocalModels) -> dict[str, Reduction]:
        losses, centres = cast(LinearLosses, node.losses), self.centres.picked
        learner, ridge = losses.learner, 2 * self.ridge * node.counts[:, None]
        pull = ridge + np.where(
            np.arange(learner.size) < learner.n_features * learner.n_outputs, self.slopes, self.intercepts
        )
        descent = SideBySide(*centres.shape)
        for _ in range(MOST_LOCAL_STEPS):
            values, by_class, gradients = row_sums(losses, (centres + descent.trial)[:, None])
            values = values[:, 0, 0] + (ridge * centres * descent.trial).sum(axis=1)
            descent.update(values, gradients[:, 0] + ridge * centres, pull)
            descent.aim(pull, partial(np.multiply, 1 / (pull + by_class.max(axis=2))))
            # A client stops by itself, so that its result does not depend on who shares its node.
            descent.stop(descent.remaining < LOCAL_TOLERANCE)
            if descent.stopped.all():
                break
        return {"losses": Each(_validation_losses(node, (centres + descent.best)[:, None]))}


def row_sums(losses: LinearLosses, W: Array) -> tuple[Array, Array, Array]:
    """For W of shape (clients, models, size): losses, curvatures by class and gradients, summed over rows."""
    (n, m, size), (width, outputs), link = W.shape, losses.learner.shape, losses.link
    values, curvatures, gradients = np.zeros((n, m, 1)), np.zeros((n, m, outputs)), np.zeros(W.shape)
    for block in losses.blocks:
        b, rows = block.y.shape
        # All the models stand side by side in one matrix, so that one product serves them.
        matrices = (
            W[block.clients].reshape(b, m, width, outputs).swapaxes(1, 2).reshape(b, width, m * outputs)
        )
        Z = block.forward(matrices).reshape(b, rows, m, outputs)
        if losses.offsets is not None:
            Z = Z + losses.offsets[block.clients, None, None]
        real, y = (block.share > 0)[:, :, None, None], block.y[:, :, None]
        values[block.clients] = (link.loss(Z, y)[..., None] * real).sum(axis=1)
        slopes = link.slope(Z, y) * real
        misfit = np.abs(slopes)  # p or 1 - p
        curvatures[block.clients] = (
            2.0 * (misfit > 0) if isinstance(link, SquaredHinge) else misfit * (1 - misfit)
        ).sum(axis=1)
        backward = block.backward(slopes.reshape(b, rows, m * outputs))
        gradients[block.clients] = backward.reshape(b, width, m, outputs).swapaxes(1, 2).reshape(b, m, size)
    return values, curvatures, gradients


def _validation_losses(node: LocalClients, W: Array) -> Array:
    rows = node.rows("validation")
    return np.column_stack([node.losses.evaluate(one, rows)[0] * rows.counts for one in W.swapaxes(0, 1)])
