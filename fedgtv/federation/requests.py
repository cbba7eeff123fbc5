"""The engine's own requests: setting a node up, and keeping and moving the models behind handles."""

from dataclasses import dataclass

import numpy as np

from fedgtv.arrays import Array
from fedgtv.federation.local import LocalModels
from fedgtv.federation.messages import Payload
from fedgtv.federation.node import Node, Request
from fedgtv.federation.roster import Roster
from fedgtv.federation.scope import Scope


@dataclass(frozen=True)
class Describe(Request, name="describe"):
    def perform(self, node: Node) -> Payload:
        return {
            "index": node.index,
            "movable": node.partition is not None,
            "roster": Roster.of(node.first_data).to_payload(),
            "fingerprint": node.source.fingerprint(),
        }


@dataclass(frozen=True)
class Summarise(Request, name="summarise"):
    def perform(self, node: Node) -> Payload:
        return {"summary": node.first_data.summary()}


@dataclass(frozen=True)
class SetUp(Request, name="set_up"):
    """Tell a node which clients it hosts and how rows are encoded. It forgets all models."""

    encoding: Payload
    schema: Payload
    positions: Array
    mean_count: float
    n_clients: int
    version: int

    def perform(self, node: Node) -> Payload:
        node.saved = {"setup": dict(vars(self)), "models": {}}
        return {}


@dataclass(frozen=True)
class FeatureSums(Request, name="feature_sums"):
    def perform(self, node: Node) -> Payload:
        X = node.shard.rows.X
        X = X.reshape(len(X), int(np.prod(X.shape[1:]))).astype(float)
        return {"first": X.sum(axis=0), "second": X.T @ X}


@dataclass(frozen=True)
class Assign(Request, name="assign"):
    """Give client i the parameters `table[picks[i]]`. Its personal state stays."""

    scope: Scope
    models: str
    table: Array
    picks: Array

    def perform(self, node: Node) -> Payload:
        models = node.models(self.models, self.scope)
        models.parameters = self.table.astype(models.parameters.dtype, copy=False)[self.picks]
        node.keep(self.models, models)
        return {}


@dataclass(frozen=True)
class AssignLeading(Request, name="assign_leading"):
    scope: Scope
    models: str
    parameters: Array

    def perform(self, node: Node) -> Payload:
        models = node.models(self.models, self.scope)
        models.parameters[:, : len(self.parameters)] = self.parameters
        node.keep(self.models, models)
        return {}


@dataclass(frozen=True)
class Copy(Request, name="copy"):
    scope: Scope
    source: str
    target: str

    def perform(self, node: Node) -> Payload:
        source = node.models(self.source, self.scope)
        node.keep(self.target, LocalModels(source.parameters.copy(), source.personal.copy()))
        return {}


@dataclass(frozen=True)
class Release(Request, name="release"):
    models: list[str]

    def perform(self, node: Node) -> Payload:
        for key in self.models:
            node.saved["models"].pop(key, None)
        return {}


@dataclass(frozen=True)
class Fetch(Request, name="fetch"):
    """The parameters as the clients give them out. `whole` adds all else that their predictions need."""

    scope: Scope
    models: str
    whole: bool

    def perform(self, node: Node) -> Payload:
        models, clients = node.models(self.models, self.scope), node.local_clients(self.scope, None, None)
        parameters = node.given_out(models.parameters, clients, 0)
        if not self.whole:
            return {"parameters": parameters, "personal": models.personal[:, :0]}
        clients.losses.private = models.personal.copy()
        exported = clients.losses.export(models.parameters)
        items = [np.frombuffer(item, np.uint8) for item in exported] if exported else None
        return {"parameters": parameters, "personal": models.personal, "exported": items}


@dataclass(frozen=True)
class Dump(Request, name="dump"):
    """Everything behind some handles, for a checkpoint or a move to another node."""

    scope: Scope
    models: list[str]

    def perform(self, node: Node) -> Payload:
        return {"models": [vars(node.models(key, self.scope)) for key in self.models]}


@dataclass(frozen=True)
class Load(Request, name="load"):
    """The inverse of `Dump`, for one handle."""

    models: str
    parameters: Array
    personal: Array
    state: dict[str, Array]

    def perform(self, node: Node) -> Payload:
        state = {name: array.copy() for name, array in self.state.items()}
        node.keep(self.models, LocalModels(self.parameters.copy(), self.personal.copy(), state))
        return {}
