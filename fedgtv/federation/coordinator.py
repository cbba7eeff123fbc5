"""The coordinator's line to the nodes: requests out, checked replies back, lost nodes left behind."""

import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

import numpy as np
from flwr.app import Message
from flwr.serverapp import Grid

from fedgtv.arrays import Array
from fedgtv.errors import FedGTVWarning, InputError, RunError, some
from fedgtv.federation import messages
from fedgtv.federation.history import History
from fedgtv.federation.messages import AFTER, BEFORE, MALFORMED, Payload
from fedgtv.federation.node import Request
from fedgtv.federation.roster import Roster

SHORTEST_PAUSE, LONGEST_PAUSE = 0.005, 0.25
Shapes = Mapping[str, tuple[int, ...]]


class Federation:
    """`members` gives each live node's clients as ascending positions in the roster."""

    roster: Roster
    movable: bool
    """Whether any node can host any client, as in a simulation."""

    def __init__(self, grid: Grid, history: History, timeout: float) -> None:
        self.grid, self.history, self.timeout = grid, history, timeout
        self.members: dict[int, Array] = {}
        self.lost = np.empty(0, int)
        self.loss_notes: list[str] = []
        """For each lost node, a sentence that names its clients and the cause."""
        self._before: defaultdict[int, list[Payload]] = defaultdict(list)
        self._after: list[Request] = []
        self._prefetched: dict[str, dict[int, Payload]] = {}

    def seat(self, roster: Roster, members: dict[int, Array], movable: bool) -> None:
        self.roster, self.members, self.movable = roster, members, movable

    def tell(self, request: Callable[[int], Request]) -> None:
        """Have every live node do something that needs no reply, just before what it is asked next."""
        self._prefetched = {}
        for node in self.members:
            self._before[node].append(request(node).to_payload())

    def prefetch(self, request: Request) -> None:
        """End the next round trip with `request`, so that asking for it straight afterwards is free."""
        self._after.append(request)

    def ask(
        self,
        request: Callable[[int], Request | None],
        shapes: Callable[[int], Shapes] = lambda node: {},
        sound: Callable[[int, Payload], bool] = lambda node, reply: True,
    ) -> dict[int, Payload]:
        """One round trip with each live node that has a request. One without a sound reply is lost for good.

        `shapes(node)` names the arrays that the reply must hold; -1 stands for any length.
        """
        requests = {node: one for node in self.members if (one := request(node)) is not None}
        faults: dict[int, str] = {}
        if (name := next((one.name for one in requests.values()), "")) in self._prefetched:
            replies = self._prefetched.pop(name)
        else:
            replies, faults = self.exchange(requests)
        for node in [node for node in requests if node not in faults]:
            if flaw := _flaw(replies[node], shapes(node)):
                faults[node] = flaw
            elif not sound(node, replies[node]):
                faults[node] = "its reply is malformed"
        for node, reason in faults.items():
            self.lose(node, reason)
        return {node: replies[node] for node in requests if node in self.members}

    def per_client(self, shapes: Shapes) -> Callable[[int], Shapes]:
        return lambda node: {name: (len(self.members[node]), *shape) for name, shape in shapes.items()}

    def lose(self, node: int, reason: str) -> None:
        clients = self.members.pop(node)
        self.lost = np.union1d(self.lost, clients)
        # Keep the checkpoints of the whole federation, from which it can resume once the node is back.
        self.history.checkpoints.folder = None
        whose = f"the node of client {some(self.roster.ids[client] for client in clients)}"
        if not self.members:
            raise RunError(f"no node is left; lost {whose}: {reason}")
        self.loss_notes.append(f"Lost {whose} after round {self.history.rounds:,}: {reason}.")
        warnings.warn(f"lost {whose}: {reason}; the others go on", FedGTVWarning, stacklevel=2)

    def exchange(self, requests: Mapping[int, Request]) -> tuple[dict[int, Payload], dict[int, str]]:
        """The nodes' replies, unchecked, and for each node without one the reason."""
        after, self._after = {request.name: request.to_payload() for request in self._after}, []
        waiting, faults = self._push(requests, after)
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
        self._prefetched = {name: {n: reply[AFTER][name] for n, reply in replies.items()} for name in after}
        return replies, faults | dict.fromkeys(waiting.values(), f"no reply within {self.timeout:g} seconds")

    def _push(self, requests: Mapping[int, Request], after: Payload) -> tuple[dict[str, int], dict[int, str]]:
        """The node of each message that Flower took, and the nodes whose messages it refused."""
        outgoing = {}
        for node, request in requests.items():
            riders = {BEFORE: self._before.pop(node, None), AFTER: after}
            riders = {key: rider for key, rider in riders.items() if rider}
            content = messages.pack(request.to_payload() | riders)
            self.history.wire_bytes += messages.size(content)
            outgoing[node] = Message(content, node, "train")
        taken = set(self.grid.push_messages(list(outgoing.values())))
        ids = {node: message.metadata.message_id for node, message in outgoing.items()}
        refused = {node: "Flower refused the message to it" for node in ids if ids[node] not in taken}
        return {ids[node]: node for node in ids if node not in refused}, refused

    def _open(self, message: Message, after: Payload) -> Payload | str:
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
        self.history.wire_bytes += messages.size(message.content)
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
