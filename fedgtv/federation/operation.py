"""Operations: the steps of a method that run on the nodes, and the request that carries one there."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from fedgtv.arrays import Array
from fedgtv.errors import InputError
from fedgtv.federation.local import LocalClients, LocalModels
from fedgtv.federation.messages import Payload
from fedgtv.federation.node import Node, Request, Turn
from fedgtv.federation.replies import Each, Mean, Reduction, Sum, Total
from fedgtv.federation.scope import Scope

_KINDS: dict[str, type["Operation"]] = {}


class Operation(ABC):
    """A step that runs on every node, for all its clients at once. Derive a dataclass from it.

    The fields are the message: numbers, texts, arrays, and lists or dicts of those. An array goes to every
    client, a `PerClient` array gives each client its row, and a `Lookup` its rows of a table. No code
    travels: a node knows the class because it has imported the module of the run's method.

    Examples
    --------
    >>> @dataclass
    ... class Gradient(Operation):
    ...     def run(self, node, models):
    ...         return {"gradient": Mean(node.losses.gradient(models.parameters))}
    """

    measures: ClassVar[bool] = False
    """Whether the replies are measurements, such as losses, which simulated attacks and links leave alone."""

    def __init_subclass__(cls) -> None:
        _KINDS[operation_name(cls)] = cls

    @abstractmethod
    def run(self, node: LocalClients, models: LocalModels) -> Mapping[str, Reduction] | None:
        """Change `models`, and return what goes to the coordinator: `Mean`, `Sum`, `Each` and so on."""


class PerClient(np.ndarray):
    """Marks an operation's array that has a row for every client. On a node it holds the local rows."""

    def __new__(cls, values: ArrayLike) -> "PerClient":
        return np.asarray(values).view(cls)


@dataclass(frozen=True)
class Lookup:
    """An operation's field that sends client i the rows ``table[picks[i]]``, and each row once to a node.

    Parameters
    ----------
    table : ndarray of shape (rows, ...)
    picks : ndarray of int, of shape (clients,) or (clients, picks)
    """

    table: Array
    picks: Array

    @property
    def picked(self) -> Array:
        return self.table[self.picks]

    def of(self, clients: Array) -> "Lookup":
        picks, needed = self.picks[clients], np.zeros(len(self.table), bool)
        needed[picks] = True
        return Lookup(self.table[needed], (np.cumsum(needed, dtype=np.int32) - 1)[picks])

    @property
    def client_bytes(self) -> int:
        return self.table[0].nbytes * self.picks[0].size


def operation_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def fields_of(operation: Operation, n_clients: int) -> dict[str, Any]:
    if isinstance(operation, type):
        raise InputError(f"pass an operation and not its class: {operation.__name__}(...)")
    if not isinstance(operation, Operation) or (vars(operation) and not dataclasses.is_dataclass(operation)):
        raise InputError(f"{type(operation).__name__} must be a dataclass that derives from Operation")
    declared: Any = dataclasses.fields(operation) if dataclasses.is_dataclass(operation) else ()
    fields = {field.name: getattr(operation, field.name) for field in declared if field.init}
    for name, value in fields.items():
        rows = value.picks if isinstance(value, Lookup) else value
        if isinstance(value, PerClient | Lookup) and rows.shape[:1] != (n_clients,):
            raise InputError(f"{type(operation).__name__}.{name} needs a row for each of {n_clients} clients")
    return fields


def fields_for(fields: dict[str, Any], clients: Array) -> Payload:
    def part(value: Any) -> Any:
        if isinstance(value, Lookup):
            return {"$lookup": vars(value.of(clients))}
        if isinstance(value, PerClient):
            return np.asarray(value if len(value) == len(clients) else value[clients])
        return value

    return {name: part(value) for name, value in fields.items()}


def download_bytes(value: Any) -> int:
    """What one client receives of the arrays in an operation's fields."""
    if isinstance(value, dict | list | tuple):
        return sum(map(download_bytes, value.values() if isinstance(value, dict) else value))
    if isinstance(value, Lookup):
        return value.client_bytes
    if isinstance(value, np.ndarray):
        return value[:1].nbytes if isinstance(value, PerClient) else value.nbytes
    return value.data.nbytes + value.indices.nbytes if sparse.issparse(value) else 0


@dataclass(frozen=True)
class Apply(Request, name="apply"):
    """Run an operation for the clients at the places `among` on this node, or for all."""

    kind: str
    fields: Payload
    scope: Scope
    models: str
    among: Array | None
    turn: Payload | None

    @property
    def operation(self) -> Operation:
        if self.kind not in _KINDS and self.kind.startswith("fedgtv."):
            import_module(self.kind.partition(":")[0])  # a node loads no more of a method than it runs
        if self.kind not in _KINDS:
            raise InputError(
                f"a node does not know the operation {self.kind!r}; define it at the top level of the "
                "method's module, or of one that it imports"
            )
        fields = {
            name: Lookup(**value["$lookup"]) if isinstance(value, dict) and "$lookup" in value else value
            for name, value in self.fields.items()
        }
        return _KINDS[self.kind](**fields)

    def perform(self, node: Node) -> Payload:
        operation, turn = self.operation, Turn(**self.turn) if self.turn else None
        title, clients = type(operation).__name__, node.local_clients(self.scope, self.among, turn)
        whole = node.models(self.models, self.scope)
        models = whole if self.among is None else whole.take(self.among)
        shape, personal = models.parameters.shape, models.personal
        clients.losses.private = personal.copy()
        entries, parts = _checked(operation.run(clients, models), title, shape[0]), {}
        if models.personal is personal and not operation.measures:
            models.personal = clients.losses.private.copy()
        for name, entry in entries.items():
            if is_vector(operation, entry):
                values = node.given_out(entry.values, clients, clients.round)
                if turn and not turn.everyone:
                    values = node.delivered(values, f"{title}.{name}", clients, models)
                entry = dataclasses.replace(entry, values=values)  # type: ignore[type-var]
            if not np.isfinite(entry.values).all():
                return {"diverged": _not_finite(entry, name, title, clients)}
            parts[name] = entry.part(clients.counts) | {"vector": is_vector(operation, entry)}
        models.settle(shape, title)
        if self.among is not None:
            whole.put(self.among, models)
        node.keep(self.models, whole)
        return {"parts": parts}


def is_vector(operation: Operation, entry: Reduction) -> bool:
    """Whether an entry is what training sends, a vector from each client, and so meets the conditions."""
    vectors = entry.values.ndim == 2 and entry.values.dtype.kind == "f"
    return vectors and isinstance(entry, Each | Mean | Sum) and not operation.measures


def _checked(reply: Any, title: str, n_clients: int) -> dict[str, Reduction]:
    if reply is None:
        return {}
    if not isinstance(reply, Mapping) or not all(isinstance(entry, Reduction) for entry in reply.values()):
        raise InputError(f"{title}.run must return a dict of Mean, Sum, Each, Max or Total, or None")
    entries = {name: dataclasses.replace(one, values=np.asarray(one.values)) for name, one in reply.items()}
    for name, entry in entries.items():
        if not isinstance(entry, Total) and entry.values.shape[:1] != (n_clients,):
            raise InputError(f"{name!r} of {title} has shape {entry.values.shape}, not a row for each client")
        if (getattr(entry, "groups", None) is None) != (getattr(entry, "n_groups", None) is None):
            raise InputError(f"{name!r} of {title} needs both groups and n_groups, or neither")
    return entries


def _not_finite(entry: Reduction, name: str, title: str, clients: LocalClients) -> str:
    who = "a node"
    if not isinstance(entry, Total):
        finite = np.isfinite(entry.values).reshape(len(entry.values), -1).all(axis=1)
        who = f"client {str(clients.losses.shard.ids[int(finite.argmin())])!r}"
    when = f" in round {clients.round}" if clients.round else ""
    return f"{who} diverged{when}: {name!r} of {title} is not finite; lower the step size, or check the data"
