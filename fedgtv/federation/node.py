"""A Flower node and the clients that it hosts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from fedgtv.arrays import Array
from fedgtv.config.options import Plan
from fedgtv.config.privacy.coverage import uncovered
from fedgtv.data import Encoding, FederatedData, Rows
from fedgtv.federation.conditions.attacks import Liars
from fedgtv.federation.folds import row_folds
from fedgtv.federation.messages import Payload
from fedgtv.federation.privacy.surrogate import Surrogate
from fedgtv.models.base import Learner, Losses, Schema, Shard
from fedgtv.models.choice import model_for

Operation = Callable[..., Payload]
OPERATIONS: dict[str, Operation] = {}
_OPEN: dict[str, Operation] = {}
_PRIVATE: dict[str, Operation] = {}


def operation(function: Operation) -> Operation:
    """Let the coordinator call `function(node, **payload)` by its name, unless the run is private."""
    return _register(_OPEN, function)


def private_operation(function: Operation) -> Operation:
    """Let the coordinator of a private run call `function(node, budget, **payload)` by its name."""
    return _register(_PRIVATE, function)


def _register(table: dict[str, Operation], function: Operation) -> Operation:
    table[function.__name__] = function
    OPERATIONS[function.__name__] = partial(_perform, function.__name__)
    return function


def _perform(name: str, node: "Node", /, **payload: Any) -> Payload:
    """The node's own plan decides, not the request."""
    if node.plan.budget is None:
        return _OPEN[name](node, **payload)
    if name not in _PRIVATE:
        raise uncovered(f"the operation {name!r}", "the node refuses it")
    return _PRIVATE[name](node, node.plan.budget, **payload)


@dataclass(frozen=True)
class Scope:
    """What an operation trains on: all training rows or those outside one fold, and the model's ridge."""

    fold: int | None = None
    ridge: float | None = None


class Node:
    """`saved` is all that must last from one message to the next; the rest is rebuilt from it when needed.

    In a simulation `source` is the whole federation's data, and the node hosts whichever clients the
    coordinator places on it. In a deployment `source` is the node's own data and `partition` is None.
    """

    def __init__(self, plan: Plan, source: FederatedData, index: int, partition: Array | None) -> None:
        self.plan, self.source, self.index, self.partition = plan, source, index, partition
        self.saved: dict[str, Any] = {}
        self._memo: dict[str, tuple[Any, Any]] = {}

    def memo(self, name: str, version: Any, build: Callable[[], Any]) -> Any:
        """Keep the result of `build` until the node is set up anew or `version` changes."""
        version = self.saved["setup"]["version"], version
        if name not in self._memo or self._memo[name][0] != version:
            self._memo.pop(name, None)
            self._memo[name] = version, build()
        return self._memo[name][1]

    @property
    def first_data(self) -> FederatedData:
        """The clients that the node holds before the coordinator moves any."""
        return self.source if self.partition is None else self.source.take(self.partition)

    @property
    def schema(self) -> Schema:
        return Schema.from_dict(self.saved["setup"]["schema"])

    @property
    def shard(self) -> Shard:
        return self.memo("rows", None, self._encode)[0]

    def rows(self, kind: str, scope: Scope) -> Rows:
        """The "train", "validation" or "test" rows."""
        if kind == "train":
            return self.losses(scope).shard.rows
        if kind == "validation":
            return self.shard.rows.where(self._folds == scope.fold)
        return self.memo("rows", None, self._encode)[1] or self.shard.rows.where(
            np.zeros(len(self.shard.rows.y), bool)
        )

    @property
    def row_learner(self) -> Learner:
        """The model itself, whose losses read rows."""

        def prepare() -> Learner:
            model = self.plan.model or model_for(self.schema)
            return model.encoded(Encoding.from_dict(self.saved["setup"]["encoding"])).prepare(self.schema)

        return self.memo("learner", None, prepare)

    def learner(self, scope: Scope) -> Learner:
        """What solvers train: the model, or in a private run its surrogate."""
        learner = self.row_learner
        if self.plan.privacy:
            return Surrogate(learner, self.plan.privacy.step_size, self.saved.get("centres"))
        return learner if scope.ridge is None else learner.with_ridge(scope.ridge)

    def losses(self, scope: Scope, private: Array | None = None) -> Losses:
        """The clients' losses, holding `private` if that is given."""
        version = scope, self.saved.get("spent", {}).get("gradient")
        losses = self.memo("losses", version, lambda: self._build_losses(scope))
        if private is not None:
            losses.private = private.copy()
        return losses

    def liars(self, scope: Scope) -> Liars | None:
        """Which clients lie and how; None on a sound network."""
        if (conditions := self.plan.conditions) is None:
            return None
        known = conditions, self.plan.options.seed, self.saved["setup"]["n_clients"]
        return self.memo("liars", scope, lambda: Liars(*known, self.learner(scope), self.losses(scope).shard))

    def told(self, scope: Scope, W: Array, time: int) -> Array:
        """The clients' vectors as they give them out."""
        liars = self.liars(scope)
        return liars.tell(W, time) if liars else W

    @property
    def _folds(self) -> Array:
        return self.memo("folds", None, lambda: row_folds(self.shard, self.plan.options.seed))

    def _encode(self) -> tuple[Shard, Rows | None]:
        setup = self.saved["setup"]
        data = self.source if self.partition is None else self.source.take(setup["positions"])
        train, test = data.encode(Encoding.from_dict(setup["encoding"]))
        return Shard(train, np.ones(data.n_clients), setup["positions"], data.client_ids), test

    def _build_losses(self, scope: Scope) -> Losses:
        shard = self.shard if scope.fold is None else self.shard.where(self._folds != scope.fold)
        if self.plan.options.weight_by_rows:
            shard = replace(shard, weights=shard.rows.counts / self.saved["setup"]["mean_count"])
        return self.learner(scope).losses(shard)
