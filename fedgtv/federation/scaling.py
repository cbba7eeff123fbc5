"""Measuring the columns' scales, and bringing models back from standardised rows."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from fedgtv.arrays import Array
from fedgtv.data.column_moments import LARGEST, SHAPES, Question, Sums, column_sums, fit_scaling
from fedgtv.data.scaling import Scaling
from fedgtv.federation.coordinator import Federation
from fedgtv.federation.local import LocalModels
from fedgtv.federation.messages import Payload
from fedgtv.federation.node import Node, Request
from fedgtv.federation.scope import Scope
from fedgtv.models.linear_losses import LinearLearner
from fedgtv.models.mixture import MixtureLearner


@dataclass(frozen=True)
class ColumnSums(Request, name="column_sums"):
    centres: Array
    noise: Array
    limits: Array | None

    def perform(self, node: Node) -> Payload:
        return dict(column_sums(node.shard.rows, Question(self.centres, self.noise, self.limits)))


@dataclass(frozen=True)
class Restore(Request, name="restore"):
    """Copy models that were trained in `scope` into the units of the encoded rows."""

    scope: Scope
    source: str
    target: str

    def perform(self, node: Node) -> Payload:
        source, learner = node.models(self.source, self.scope), node.learner(self.scope)
        assert learner.row_scaling is not None
        personal = source.personal.copy()
        if isinstance(learner, MixtureLearner):
            personal = learner.restored_private(personal)
        node.keep(self.target, LocalModels(learner.row_scaling.restore(source.parameters), personal))
        return {}


def measure_scaling(federation: Federation, learner: LinearLearner) -> Scaling:
    """The nodes must have been briefed."""
    kinds = {"regression": learner.quadratic, "intercept": learner.intercept, "is_sparse": learner.sparse}
    return fit_scaling(partial(_pooled, federation), learner.n_features, **kinds)


def _pooled(federation: Federation, question: Question) -> Sums:
    request = ColumnSums(**vars(question))
    shapes = {name: (rows, len(question.centres)) for name, rows in SHAPES.items()}
    replies = federation.ask(lambda node: request, lambda node: shapes).values()
    return {
        name: (np.max if name == LARGEST else np.sum)([reply[name] for reply in replies], axis=0)
        for name in shapes
    }
