"""Setting a federation up: the kind of node and of `Clients` that the options call for."""

from dataclasses import dataclass, replace

import numpy as np

from fedgtv.config.options import Plan
from fedgtv.config.units import needs_scaling
from fedgtv.data import Encoding
from fedgtv.federation.clients import Clients
from fedgtv.federation.conditions.clients import FaultyClients
from fedgtv.federation.conditions.node import FaultyNode
from fedgtv.federation.coordinator import Federation
from fedgtv.federation.handles import Handles
from fedgtv.federation.hosting import brief_nodes
from fedgtv.federation.node import Node
from fedgtv.federation.privacy.clients import PrivateClients, private_encoding, private_learner
from fedgtv.federation.privacy.node import PrivateNode
from fedgtv.federation.requests import FeatureSums, Summarise
from fedgtv.federation.scaling import measure_scaling
from fedgtv.federation.views import Shared
from fedgtv.models.base import Schema
from fedgtv.models.choice import model_for
from fedgtv.models.linear import LinearModel
from fedgtv.models.linear_losses import LinearLearner


class FaultyPrivateNode(PrivateNode, FaultyNode):
    pass


@dataclass(frozen=True)
class FaultyPrivateClients(PrivateClients, FaultyClients):
    pass


def node_class(plan: Plan) -> type[Node]:
    if plan.privacy:
        return FaultyPrivateNode if plan.conditions else PrivateNode
    return FaultyNode if plan.conditions else Node


def _clients_class(plan: Plan) -> type[Clients]:
    if plan.privacy:
        return FaultyPrivateClients if plan.conditions else PrivateClients
    return FaultyClients if plan.conditions else Clients


def set_up(federation: Federation, plan: Plan) -> Clients:
    """Fit the encoding from the nodes' sums, and size the model."""
    encoding = private_encoding(federation) if plan.privacy else _pooled_encoding(federation, plan)
    schema = Schema(encoding.task, encoding.n_classes, tuple(encoding.feature_shape), plan.options.seed)
    schema = replace(schema, sparse=encoding.sparse)
    model = plan.model or model_for(schema)
    if model.needs_moments:
        brief_nodes(federation, encoding, schema)
        schema = _with_moments(federation, schema)
    learner = model.encoded(encoding).prepare(schema)
    if plan.privacy:
        learner = private_learner(learner, plan.privacy)
    elif isinstance(learner, LinearLearner) and needs_scaling(plan):
        brief_nodes(federation, encoding, schema)
        schema = replace(schema, scaling=measure_scaling(federation, learner).to_dict())
        learner = model.prepare(schema)
    brief_nodes(federation, encoding, schema)
    return _clients_class(plan)(
        federation, plan, encoding, schema, model, learner, Shared(Handles(federation))
    )


def _pooled_encoding(federation: Federation, plan: Plan) -> Encoding:
    summaries = [reply["summary"] for reply in federation.ask(lambda node: Summarise()).values()]
    task, linear = plan.model.task if plan.model else None, isinstance(plan.model, LinearModel | None)
    return Encoding.from_summaries(summaries, task=task, takes_sparse=linear)


def _with_moments(federation: Federation, schema: Schema) -> Schema:
    width = int(np.prod(schema.feature_shape))
    shapes = {"first": (width,), "second": (width, width)}
    replies = federation.ask(lambda node: FeatureSums(), lambda node: shapes).values()
    mean, second = (sum(reply[name] for reply in replies) / federation.roster.counts.sum() for name in shapes)
    return replace(
        schema, feature_mean=mean.tolist(), feature_covariance=(second - np.outer(mean, mean)).tolist()
    )
