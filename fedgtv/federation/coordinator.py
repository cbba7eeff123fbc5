"""The coordinator's line to the nodes: requests out, checked replies back, lost nodes left behind."""

import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from flwr.app import Message
from flwr.serverapp import Grid

from fedgtv.arrays import Array
from fedgtv.errors import FedGTVWarning, InputError, RunError, some
from fedgtv.federation import messages
from fedgtv.federation.history import Ledger
from fedgtv.federation.messages import AFTER, BEFORE, MALFORMED, Payload
from fedgtv.federation.roster import Roster

SHORTEST_PAUSE, LONGEST_PAUSE = 0.005, 0.25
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
        self.losses: list[str] = []
        """For each lost node, a sentence that names its clients and the cause."""
        self.wire_bytes = 0
        """The size of the last round trip."""
        self._before: defaultdict[int, list[Payload]] = defaultdict(list)
        self._after: list[str] = []
        self._foreseen: dict[str, dict[int, Payload]] = {}

    def seat(self, roster: Roster, members: dict[int, Array], movable: bool) -> None:
        self.roster, self.members, self.movable = roster, members, movable

    def tell(self, operation: str, request: Callable[[int], Payload]) -> None:
        """Have every live node do something that needs no reply, just before what it is asked next."""
        self._foreseen = {}
        for node in self.members:
            self._before[node].append({"operation": operation, **request(node)})

    def foresee(self, operation: str) -> None:
        """End the next round trip with an operation without arguments, so that asking for it is free."""
        self._after.append(operation)

    def ask(
        self,
        operation: str,
        request: Callable[[int], Payload],
        shapes: Callable[[int], Shapes] = lambda node: {},
        sound: Callable[[int, Payload], bool] = lambda node, reply: True,
    ) -> dict[int, Payload]:
        """One round trip with every live node. A node whose reply is missing or unsound is lost for good.

        `shapes(node)` names the arrays that the reply must hold; -1 stands for any length.
        """
        faults: dict[int, str] = {}
        if operation in self._foreseen:
            replies, self.wire_bytes = self._foreseen.pop(operation), 0
        else:
            replies, faults = self.exchange(operation, {node: request(node) for node in self.members})
        for node in [node for node in self.members if node not in faults]:
            if flaw := _flaw(replies[node], shapes(node)):
                faults[node] = flaw
            elif not sound(node, replies[node]):
                faults[node] = "its reply is malformed"
        for node, reason in faults.items():
            self.lose(node, reason)
        return {node: replies[node] for node in self.members}

    def gather(
        self, operation: str, each: Mapping[str, Array], shapes: Shapes, sent_bytes: int = 0, **common: Any
    ) -> dict[str, Array]:
        """Send every node its clients' rows of `each`, and stack the answers, whose rows have `shapes`."""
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
            # A node without rows cannot know how long a user's encoder makes its vectors.
            filled = {node: reply for node, reply in replies.items() if reply[name].size} or replies
            shape = Counter(reply[name].shape[1:] for reply in filled.values()).most_common(1)[0][0]
            single = all(reply[name].dtype == np.float32 for reply in filled.values())
            stacked[name] = np.zeros((len(self.roster.ids), *shape), np.float32 if single else float)
            for node, reply in filled.items():
                if node in self.members and reply[name].shape[1:] != shape:
                    self.lose(node, f"its {name!r} has another shape than the other nodes'")
                elif node in self.members:
                    stacked[name][self.members[node]] = reply[name]
        return stacked

    def lose(self, node: int, reason: str) -> None:
        clients = self.members.pop(node)
        self.lost = np.union1d(self.lost, clients)
        # Keep the checkpoints of the whole federation, from which it can resume once the node is back.
        self.ledger.checkpoints.folder = None
        whose = f"the node of client {some(self.roster.ids[client] for client in clients)}"
        if not self.members:
            raise RunError(f"no node is left; lost {whose}: {reason}")
        self.losses.append(f"Lost {whose} after round {len(self.ledger):,}: {reason}.")
        warnings.warn(f"lost {whose}: {reason}; the others go on", FedGTVWarning, stacklevel=2)

    def exchange(
        self, operation: str, requests: dict[int, Payload]
    ) -> tuple[dict[int, Payload], dict[int, str]]:
        """The nodes' replies, unchecked, and for each node without one the reason."""
        after, self._after, self.wire_bytes = self._after, [], 0
        waiting, faults = self._push(operation, requests, after)
        replies: dict[int, Payload] = {}
        for _ in polls(self.timeout):
            for message in self.grid.pull_messages(list(waiting)):
                # An error reply does not say which node it is from, so replies are matched by message id.
                if (node := waiting.pop(message.metadata.reply_to_message_id, None)) is None:
                    continue
                if isinstance(content := self._open(message, after), str):
                    faults[node] = content
                else:
                    replies[node] = content
            if not waiting:
                break
        self._foreseen = {name: {n: reply[AFTER][name] for n, reply in replies.items()} for name in after}
        return replies, faults | dict.fromkeys(waiting.values(), f"no reply within {self.timeout:g} seconds")

    def _push(
        self, operation: str, requests: dict[int, Payload], after: list[str]
    ) -> tuple[dict[str, int], dict[int, str]]:
        """The node of each message that Flower took, and the nodes whose messages it refused."""
        outgoing = {}
        for node, request in requests.items():
            riders = {BEFORE: self._before.pop(node, None), AFTER: after}
            riders = {key: rider for key, rider in riders.items() if rider}
            content = messages.pack({"operation": operation, **request, **riders})
            self.wire_bytes += messages.size(content)
            outgoing[node] = Message(content, node, "train")
        taken = set(self.grid.push_messages(list(outgoing.values())))
        ids = {node: message.metadata.message_id for node, message in outgoing.items()}
        refused = {node: "Flower refused the message to it" for node in ids if ids[node] not in taken}
        return {ids[node]: node for node in ids if node not in refused}, refused

    def _open(self, message: Message, after: list[str]) -> Payload | str:
        """The reply's payload, or what is wrong with it."""
        if message.has_error():
            return " ".join(str(message.error.reason).split()).removesuffix(".")
        try:
            payload = {**messages.unpack(message.content)}
            stops = payload.keys() & {"refusal", "failure"}
            if after and not stops:
                payload[AFTER] = {name: {**payload[AFTER][name]} for name in after}
        except MALFORMED:
            return "its reply is malformed"
        if stops:
            raise InputError(payload["refusal"]) if "refusal" in stops else RunError(payload["failure"])
        self.wire_bytes += messages.size(message.content)
        return payload


def polls(timeout: float) -> Iterator[None]:
    """Yield at once, and then after ever longer pauses until `timeout` seconds have passed."""
    began = time.monotonic()
    yield
    while (waited := time.monotonic() - began) < timeout:
        time.sleep(min(max(waited / 20, SHORTEST_PAUSE), LONGEST_PAUSE))
        yield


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
