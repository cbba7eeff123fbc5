"""Bringing the clients' models to the coordinator."""

from dataclasses import dataclass

import numpy as np

from fedgtv.arrays import Array
from fedgtv.federation.coordinator import Federation
from fedgtv.federation.handles import Models
from fedgtv.federation.messages import Payload
from fedgtv.federation.requests import Fetch
from fedgtv.models.base import Learner


@dataclass(frozen=True)
class Fetched:
    """Every client's model. A lost client has the initial one, and exports nothing."""

    parameters: Array
    personal: Array
    exported: list[bytes] | None
    """What each client's predictions need besides, such as a fitted estimator or its class shares."""


def fetch(federation: Federation, learner: Learner, models: Models, whole: bool) -> Fetched:
    starts = {"parameters": learner.initial(), "personal": learner.initial_private()[: None if whole else 0]}
    shapes = {name: start.shape for name, start in starts.items()}

    def sound(node: int, reply: Payload) -> bool:
        if (items := reply.get("exported")) is None:
            return learner.parametric or not whole
        fitting = isinstance(items, list) and len(items) == len(federation.members[node])
        return fitting and all(isinstance(item, np.ndarray) for item in items)

    request, n = Fetch(models.scope, models.key, whole), len(federation.roster.ids)
    replies = federation.ask(lambda node: request, federation.per_client(shapes), sound)
    arrays, exported = {}, None
    for name, start in starts.items():
        arrays[name] = np.tile(
            start.astype(np.result_type(*(reply[name] for reply in replies.values()))), (n, 1)
        )
    for node, reply in replies.items():
        for name, array in arrays.items():
            array[federation.members[node]] = reply[name]
        if reply.get("exported") is not None:
            exported = exported or [b""] * n
            for client, item in zip(federation.members[node], reply["exported"], strict=True):
                exported[client] = item.tobytes()
    return Fetched(**arrays, exported=exported)
