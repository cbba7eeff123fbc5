"""The coordinator's line to the nodes: requests out, checked replies back, lost nodes left behind."""

import time
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from flwr.app import Message
from flwr.serverapp import Grid

from fedgtv.arrays import Array
from fedgtv.errors import FedGTVWarning, InputError, RunError, some
from fedgtv.federation import messages
from fedgtv.federation.ledger import Ledger
from fedgtv.federation.messages import Payload
from fedgtv.federation.roster import Roster

POLL_SECONDS = 0.05
Shapes = Mapping[str, tuple[int, ...]]


class Federation:
    """`members` gives each live node's clients as ascending positions in the roster."""

    roster: Roster
    movable: bool
    """Whether any node can host any client, as in a simulation."""

    def __init__(self, grid: Grid, ledger: Ledger, timeout: float) -> None:
        self.grid, self.ledger, self.timeout = grid, ledger, timeout
        self.members: dict[int, Array] = {}
        self.lost = np.empty(0, int)
        self.wire_bytes = 0
        """The size of the last round trip."""

    def seat(self, roster: Roster, members: dict[int, Array], movable: bool) -> None:
        self.roster, self.members, self.movable = roster, members, movable

    def discover(self, n_nodes: int) -> str:
        """Wait for the nodes, learn which clients they hold, and return a fingerprint of their data."""
        deadline = time.monotonic() + self.timeout
        while len(nodes := list(self.grid.get_node_ids())) < n_nodes:
            if time.monotonic() > deadline:
                raise RunError(
                    f"only {len(nodes)} of {n_nodes} nodes connected within {self.timeout:g} seconds"
                )
            time.sleep(POLL_SECONDS)
        replies, faults = self._exchange("describe", {node: {} for node in nodes})
        if faults:
            raise RunError(f"a node failed before the run began: {next(iter(faults.values()))}")
        # Node ids are random, so the order of clients follows what the nodes say of themselves.
        nodes.sort(key=lambda node: (replies[node]["index"], str(replies[node]["roster"]["ids"][:1])))
        parts = [replies[node]["roster"] for node in nodes]
        roster = Roster.joined(parts)
        blocks = np.split(np.arange(len(roster.ids)), np.cumsum([len(part["ids"]) for part in parts])[:-1])
        members = {node: block for node, block in zip(nodes, blocks, strict=True) if len(block)}
        self.seat(roster, members, all(reply["movable"] for reply in replies.values()))
        return " ".join(dict.fromkeys(replies[node]["fingerprint"] for node in nodes))

    def ask(
        self,
        operation: str,
        request: Callable[[int], Payload],
        shapes: Callable[[int], Shapes] = lambda node: {},
    ) -> dict[int, Payload]:
        """One round trip with every live node. A node whose reply is missing or unsound is lost for good.

        `shapes(node)` names the arrays that the reply must hold; -1 stands for any length.
        """
        replies, faults = self._exchange(operation, {node: request(node) for node in self.members})
        for node, reply in replies.items():
            if flaw := _flaw(reply, shapes(node)):
                faults[node] = flaw
        for node, reason in faults.items():
            self.lose(node, reason)
        return {node: replies[node] for node in self.members}

    def gather(
        self, operation: str, each: Mapping[str, Array], shapes: Shapes, sent_bytes: int = 0, **common: Any
    ) -> dict[str, Array]:
        """Send every node its clients' rows of `each`, and stack the answers, whose row `shapes` are given."""
        replies = self.ask(
            operation, lambda node: {**common, **self.rows_for(node, each)}, self.per_client(shapes)
        )
        stacked = self.stack(replies, shapes)
        self.ledger.record(sent_bytes + sum(array.nbytes for array in stacked.values()), self.wire_bytes)
        return stacked

    def rows_for(self, node: int, each: Mapping[str, Array]) -> Payload:
        members = self.members[node]
        return {name: array if len(members) == len(array) else array[members] for name, array in each.items()}

    def per_client(self, shapes: Shapes) -> Callable[[int], Shapes]:
        return lambda node: {name: (len(self.members[node]), *shape) for name, shape in shapes.items()}

    def stack(self, replies: dict[int, Payload], names: Shapes) -> dict[str, Array]:
        """Per-client answers in roster order, with zeros for lost clients."""
        stacked = {}
        for name in names:
            shape = Counter(reply[name].shape[1:] for reply in replies.values()).most_common(1)[0][0]
            stacked[name] = np.zeros((len(self.roster.ids), *shape))
            for node, reply in replies.items():
                if node in self.members and reply[name].shape[1:] != shape:
                    self.lose(node, f"its {name!r} has another shape than the other nodes'")
                elif node in self.members:
                    stacked[name][self.members[node]] = reply[name]
        return stacked

    def lose(self, node: int, reason: str) -> None:
        clients = self.members.pop(node)
        self.lost = np.union1d(self.lost, clients)
        report = f"lost the node of client {some(self.roster.ids[client] for client in clients)}: {reason}"
        if not self.members:
            raise RunError(f"no node is left; {report}")
        warnings.warn(f"{report}; the others go on", FedGTVWarning, stacklevel=2)

    def _exchange(
        self, operation: str, requests: dict[int, Payload]
    ) -> tuple[dict[int, Payload], dict[int, str]]:
        outgoing = [
            Message(messages.pack({"operation": operation, **request}), node, "train")
            for node, request in requests.items()
        ]
        self.wire_bytes = sum(messages.size(message.content) for message in outgoing)
        # An error reply does not say which node it is from, so replies are matched by message id.
        waiting = dict(zip(self.grid.push_messages(outgoing), requests, strict=True))
        del outgoing
        replies: dict[int, Payload] = {}
        faults: dict[int, str] = {}
        deadline = time.monotonic() + self.timeout
        while True:
            for message in self.grid.pull_messages(list(waiting)):
                node = waiting.pop(message.metadata.reply_to_message_id)
                if isinstance(content := self._open(message), str):
                    faults[node] = content
                else:
                    replies[node] = content
            if not waiting or time.monotonic() > deadline:
                silent = dict.fromkeys(waiting.values(), f"no reply within {self.timeout:g} seconds")
                return replies, faults | silent
            time.sleep(POLL_SECONDS)

    def _open(self, message: Message) -> Payload | str:
        """The reply's payload, or what is wrong with it."""
        if message.has_error():
            return str(message.error.reason)
        try:
            payload = dict(messages.unpack(message.content))
        except (AttributeError, KeyError, IndexError, TypeError, ValueError):
            return "its reply is malformed"
        if "refusal" in payload:
            raise InputError(payload["refusal"])
        if "failure" in payload:
            raise RunError(f"a node raised an exception:\n{payload['failure']}")
        self.wire_bytes += messages.size(message.content)
        return payload


def _flaw(reply: Payload, shapes: Shapes) -> str | None:
    for name, shape in shapes.items():
        array = reply.get(name)
        if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf" or array.ndim != len(shape):
            return f"its reply has no proper {name!r}"
        if any(wanted not in (-1, length) for wanted, length in zip(shape, array.shape, strict=True)):
            return f"its {name!r} has shape {array.shape} in place of {shape}"
        if not np.isfinite(array).all():
            return f"its {name!r} is not finite"
    return None
