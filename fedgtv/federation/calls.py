"""One round trip of an operation: its fields out to the nodes, and their checked replies combined."""

from dataclasses import dataclass

import numpy as np

from fedgtv.arrays import Array
from fedgtv.errors import Divergence
from fedgtv.federation import replies
from fedgtv.federation.coordinator import Federation
from fedgtv.federation.messages import MALFORMED, Payload
from fedgtv.federation.node import Turn
from fedgtv.federation.operation import (
    Apply,
    Operation,
    download_bytes,
    fields_for,
    fields_of,
    operation_name,
)
from fedgtv.federation.replies import Reply
from fedgtv.federation.scope import Scope


@dataclass(frozen=True)
class Traffic:
    """What one client exchanges. `vectors` has the length and item size of each that a link may compress."""

    other_bytes: int
    vectors: list[tuple[int, int]]


def call(
    federation: Federation, operation: Operation, scope: Scope, models: str, among: Array, turn: Turn | None
) -> tuple[Reply, Traffic]:
    """Run `operation` for the clients marked in `among`."""
    fields, kind, owners = fields_of(operation, len(among)), operation_name(type(operation)), {}

    def request(node: int) -> Apply | None:
        members = federation.members[node]
        places = None if among[members].all() else np.flatnonzero(among[members])
        owners[node] = members if places is None else members[places]
        if not len(owners[node]):
            return None
        return Apply(
            kind, fields_for(fields, owners[node]), scope, models, places, vars(turn) if turn else None
        )

    forms: dict[int, dict[str, tuple[object, ...]]] = {}

    def sound(node: int, answer: Payload) -> bool:
        if "diverged" in answer:
            raise Divergence(str(answer["diverged"]))
        try:
            forms[node] = {
                name: replies.form(part, len(owners[node])) for name, part in answer["parts"].items()
            }
        except MALFORMED:
            return False
        return True

    answers = federation.ask(request, sound=sound)
    usual = _usual_forms(federation, forms)
    reply, other_bytes, vectors = Reply(), download_bytes(fields), []
    for name, form in usual.items():
        nodes = [node for node in answers if node in federation.members and forms[node][name] == form]
        parts = [answers[node]["parts"][name] for node in nodes]
        reply[name] = replies.combined(parts, [owners[node] for node in nodes], len(among))
        row = parts[0]["values"][:1]
        if parts[0].get("vector"):
            vectors.append((row.size, row.itemsize))
        else:
            other_bytes += row.nbytes
    reply.heard = among.copy()
    reply.heard[federation.lost] = False
    return reply, Traffic(other_bytes, vectors)


def _usual_forms(
    federation: Federation, forms: dict[int, dict[str, tuple[object, ...]]]
) -> dict[str, tuple[object, ...]]:
    """The form that most nodes give each entry. A node that gives another is lost."""
    names = dict.fromkeys(name for own in forms.values() for name in own)
    usual = {name: replies.usual_form([own.get(name, ()) for own in forms.values()]) for name in names}
    for node, own in forms.items():
        for name, form in usual.items():
            if (
                node in federation.members
                and own.get(name, ()) != form
                and not replies.is_blank(own.get(name, ()))
            ):
                federation.lose(node, f"its {name!r} has another shape than the other nodes'")
    return {name: form for name, form in usual.items() if form}
