"""The coordinator's handles to models that stay on the nodes."""

from dataclasses import dataclass, field
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from fedgtv.arrays import Array
from fedgtv.federation.coordinator import Federation
from fedgtv.federation.local import LocalModels
from fedgtv.federation.messages import MALFORMED, Payload
from fedgtv.federation.operation import Lookup
from fedgtv.federation.requests import Dump, Load, Release
from fedgtv.federation.scope import Scope

Tree = dict[str, Any]


@dataclass(eq=False)
class Models:
    """A handle to one model for each client. The models stay on the nodes until the handle is dropped.

    `Clients.new_models` and `Clients.copy` make one, and `Clients.fetch` brings the parameters over.
    """

    key: str
    scope: Scope
    """That of the last change, by which the models are scored."""
    assigned: Lookup | None = field(default=None, repr=False)
    """The parameters, for as long as the coordinator knows them because it chose them."""
    owed_bytes: Any = field(default=0, repr=False)
    """For each client, the size of an assigned model that it downloads when it next takes part."""
    changes: int = field(default=0, repr=False)

    def note_change(self, scope: Scope, assigned: Lookup | None = None) -> None:
        self.scope, self.assigned, self.changes = scope, assigned, self.changes + 1


class Handles:
    """Makes handles, has the nodes free the models of dropped ones, and moves models in bulk."""

    def __init__(self, federation: Federation) -> None:
        self.federation = federation
        self._live: WeakValueDictionary[str, Models] = WeakValueDictionary()
        self._on_nodes: list[str] = []
        self._numbers = count()

    def new(self, scope: Scope, assigned: Lookup | None = None) -> Models:
        if dropped := [key for key in self._on_nodes if key not in self._live]:
            self.federation.tell(lambda node: Release(dropped))
            self._on_nodes = [key for key in self._on_nodes if key in self._live]
        models = Models(str(next(self._numbers)), scope, assigned)
        self._live[models.key] = models
        self._on_nodes.append(models.key)
        return models

    @property
    def changed(self) -> list[Models]:
        """The live handles whose models are no longer the initial ones."""
        return [models for models in self._live.values() if models.changes]

    def dump(self, handles: list[Models]) -> list[Tree]:
        """All that is behind each handle, in roster order. The trip is no part of any method's cost."""
        if not handles:
            return []
        federation, request = self.federation, Dump(handles[0].scope, [models.key for models in handles])

        def sound(node: int, reply: Payload) -> bool:
            try:
                parts = [LocalModels(**part) for part in reply["models"]]
                arrays = [a for part in parts for a in (part.parameters, part.personal, *part.state.values())]
                return len(parts) == len(handles) and {len(a) for a in arrays} == {
                    len(federation.members[node])
                }
            except MALFORMED:
                return False

        replies, n = federation.ask(lambda node: request, sound=sound), len(federation.roster.ids)
        dumps = []
        for place, models in enumerate(handles):
            parts = {node: LocalModels(**reply["models"][place]) for node, reply in replies.items()}
            some = next(iter(parts.values()))
            parameters, personal = (
                np.zeros((n, a.shape[1]), a.dtype) for a in (some.parameters, some.personal)
            )
            whole = LocalModels(parameters, personal)
            for node, part in parts.items():
                whole.put(federation.members[node], part)
            known = {"scope": vars(models.scope), "owed_bytes": models.owed_bytes}
            dumps.append(
                {"$models": vars(whole), "assigned": models.assigned and vars(models.assigned), **known}
            )
        return dumps

    def load(self, models: Models, dump: Tree) -> Models:
        whole, members = LocalModels(**dump["$models"]), self.federation.members
        self.federation.tell(lambda node: Load(models.key, **vars(whole.take(members[node]))))
        models.note_change(Scope(**dump["scope"]), dump["assigned"] and Lookup(**dump["assigned"]))
        models.owed_bytes = dump["owed_bytes"]
        return models

    def packed(self, tree: Any) -> Any:
        """A tree of dicts and lists, with the content of each handle in its place."""
        found: list[Models] = []
        _mapped(tree, lambda leaf: found.append(leaf) if isinstance(leaf, Models) else None)
        found = list(dict.fromkeys(found))
        dumps = dict(zip(found, self.dump(found), strict=True))
        return _mapped(tree, lambda leaf: dumps[leaf] if isinstance(leaf, Models) else leaf)

    def unpacked(self, tree: Any) -> Any:
        """The inverse of `packed`, with new handles."""

        def restored(leaf: Any) -> Any:
            if isinstance(leaf, dict):
                return self.load(self.new(Scope()), leaf)
            return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

        return _mapped(tree, restored)


def everyone_gets(vector: Array, n_clients: int) -> Lookup:
    return Lookup(vector[None], np.zeros(n_clients, np.int8))


def _mapped(tree: Any, change: Any) -> Any:
    if isinstance(tree, dict) and "$models" not in tree:
        return {key: _mapped(value, change) for key, value in tree.items()}
    return [_mapped(value, change) for value in tree] if isinstance(tree, list | tuple) else change(tree)
