"""A Flower node, the clients that it hosts, and the base of everything that it can be asked."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from fedgtv.arrays import Array
from fedgtv.config.options import Plan
from fedgtv.data import Encoding, FederatedData, Rows
from fedgtv.federation.folds import row_folds
from fedgtv.federation.local import LocalClients, LocalModels
from fedgtv.federation.messages import Payload
from fedgtv.federation.scope import Scope
from fedgtv.models.base import Learner, Losses, Schema, Shard
from fedgtv.models.choice import model_for
from fedgtv.solvers.base import Scalars, Solver, State
from fedgtv.solvers.problem import Heard, Problem


class Request(ABC):
    """A message of the engine itself, as a dataclass. Methods send an `Operation`, which `Apply` carries."""

    name: ClassVar[str]
    kinds: ClassVar[dict[str, type["Request"]]] = {}

    def __init_subclass__(cls, name: str) -> None:
        cls.name, cls.kinds[name] = name, cls

    @abstractmethod
    def perform(self, node: "Node") -> Payload: ...

    def to_payload(self) -> Payload:
        fields = {key: vars(value) if key == "scope" else value for key, value in vars(self).items()}
        return {"operation": self.name, **fields}

    @classmethod
    def from_payload(cls, payload: Payload) -> "Request":
        fields: Payload = {key: Scope(**value) if key == "scope" else value for key, value in payload.items()}
        return cls.kinds[fields.pop("operation")](**fields)


@dataclass(frozen=True)
class Turn:
    """The round of a method's loop that an operation belongs to."""

    number: int
    everyone: bool
    """Whether the round waits until every client's message has arrived whole."""


class Node:
    """`saved` is all that must last from one message to the next; the rest is rebuilt from it when needed.

    In a simulation `source` is the whole federation's data, and the node hosts whichever clients the
    coordinator places on it. In a deployment `source` is the node's own data and `partition` is None.
    """

    def __init__(self, plan: Plan, source: FederatedData, index: int, partition: Array | None) -> None:
        self.plan, self.source, self.index, self.partition = plan, source, index, partition
        self.saved: dict[str, Any] = {}
        self._memo: dict[str, tuple[Any, Any]] = {}

    def perform(self, request: Request) -> Payload:
        return request.perform(self)

    def memo(self, name: str, version: Any, build: Callable[[], Any]) -> Any:
        """Keep the result of `build` until the node is set up anew or `version` changes."""
        version = self.saved["setup"]["version"], version
        if name not in self._memo or self._memo[name][0] != version:
            self._memo.pop(name, None)
            self._memo[name] = version, build()
        return self._memo[name][1]

    def forget(self, name: str) -> None:
        self._memo.pop(name, None)

    @property
    def first_data(self) -> FederatedData:
        """The clients that the node holds before the coordinator moves any."""
        return self.source if self.partition is None else self.source.take(self.partition)

    @property
    def schema(self) -> Schema:
        return self.memo("schema", None, lambda: Schema.from_dict(self.saved["setup"]["schema"]))

    @property
    def shard(self) -> Shard:
        return self.memo("rows", None, self._encode)[0]

    def rows(self, kind: str, scope: Scope) -> Rows:
        """The "train", "validation" or "test" rows."""
        if kind == "train":
            return self.losses(scope).shard.rows
        shard, test = self._in_units(scope)
        if kind == "validation":
            return shard.rows.where(self._folds == scope.fold)
        return test or shard.rows.where(np.zeros(len(shard.rows.y), bool))

    @property
    def model_learner(self) -> Learner:
        """The run's model, sized for the data."""

        def prepare() -> Learner:
            model = self.plan.model or model_for(self.schema)
            return model.encoded(Encoding.from_dict(self.saved["setup"]["encoding"])).prepare(self.schema)

        return self.memo("learner", None, prepare)

    def learner(self, scope: Scope) -> Learner:
        """What operations and solvers train."""
        return self.memo("scope's learner", scope, lambda: scope.learner(self.model_learner))

    def losses(self, scope: Scope) -> Losses:
        return self.memo("losses", scope, lambda: self.learner(scope).losses(self._training_shard(scope)))

    def models(self, key: str, scope: Scope) -> LocalModels:
        """The models behind a handle. They are the initial ones until something changes them."""
        stored = self.saved["models"]
        if key not in stored:
            self.keep(key, LocalModels.initial(self.learner(scope), self.shard.rows.n_clients))
        return LocalModels(**stored[key])

    def keep(self, key: str, models: LocalModels) -> None:
        self.saved["models"][key] = dict(vars(models))

    def local_clients(self, scope: Scope, among: Array | None, turn: Turn | None) -> LocalClients:
        """What an operation sees of the clients at the places `among`, or of all."""
        learner = self.learner(scope)

        def some_losses(places: Array) -> Losses:
            shard = self.memo("training shard", scope, lambda: self._training_shard(scope))
            ids = [shard.ids[place] for place in places]
            return learner.losses(
                Shard(shard.rows.take(places), shard.weights[places], shard.positions[places], ids)
            )

        def rows(kind: str) -> Rows:
            if kind == "train":
                return losses.shard.rows
            return self.rows(kind, scope) if among is None else self.rows(kind, scope).take(among)

        losses = (
            self.losses(scope)
            if among is None
            else self.memo("some losses", (scope, among.tobytes()), lambda: some_losses(among))
        )
        return LocalClients(losses, learner, self.schema, self.plan, turn.number if turn else 0, rows)

    # Simulated conditions override the next three.

    def given_out(self, vectors: Array, clients: LocalClients, time: int) -> Array:
        """A vector for each client, as the client gives it out."""
        return vectors

    def delivered(self, vectors: Array, name: str, clients: LocalClients, models: LocalModels) -> Array:
        """What reaches the coordinator of the vectors that clients send as `name` in a round."""
        return vectors

    def solver_round(
        self, solver: Solver, problem: Problem, state: State, outsiders: Array, order: Scalars
    ) -> dict[str, float]:
        return solver.node_step(problem, state, Heard(problem, state["send"], outsiders), order)

    @property
    def _folds(self) -> Array:
        return self.memo("folds", None, lambda: row_folds(self.shard, self.plan.options.seed))

    def _encode(self) -> tuple[Shard, Rows | None]:
        setup = self.saved["setup"]
        data = self.source if self.partition is None else self.source.take(setup["positions"])
        train, test = data.encode(Encoding.from_dict(setup["encoding"]))
        return Shard(train, np.ones(data.n_clients), setup["positions"], data.client_ids), test

    def _in_units(self, scope: Scope) -> tuple[Shard, Rows | None]:
        """The training shard and the test rows, standardised if the scope is."""
        shard, test = self.memo("rows", None, self._encode)
        if (scaling := self.learner(scope).row_scaling) is None:
            self.forget("standardised rows")  # a node holds one copy of its rows at a time
            return shard, test
        return self.memo(
            "standardised rows",
            scope.centred,
            lambda: (replace(shard, rows=scaling.rows(shard.rows)), test and scaling.rows(test)),
        )

    def _training_shard(self, scope: Scope) -> Shard:
        shard = self._in_units(scope)[0]
        shard = shard if scope.fold is None else shard.where(self._folds != scope.fold)
        if self.plan.options.weight_by_rows:
            shard = replace(shard, weights=shard.rows.counts / self.saved["setup"]["mean_count"])
        return shard
