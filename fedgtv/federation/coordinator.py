"""The coordinator's line to the nodes: requests out, checked replies back, lost nodes left behind."""

import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

import numpy as np
from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fedgtv.arrays import Array
from fedgtv.errors import FedGTVWarning, InputError, RunError, some
from fedgtv.federation import messages
from fedgtv.federation.history import History
from fedgtv.federation.messages import AFTER, BEFORE, MALFORMED, Payload
from fedgtv.federation.node import Request
from fedgtv.federation.roster import Roster
from fedgtv.federation.state import BEHIND, Outbox
from fedgtv.support import packing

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
        """A sentence for each lost node, which names its clients and the cause, and for each lost write."""
        self.outbox: Outbox | None = None
        """Only nodes in other processes need one."""
        self._before: defaultdict[int, list[Payload]] = defaultdict(list)
        self._after: list[Request] = []
        self._prefetched: list[tuple[Request, dict[int, Payload]]] = []

    def seat(self, roster: Roster, members: dict[int, Array], movable: bool) -> None:
        self.roster, self.members, self.movable = roster, members, movable

    def tell(self, request: Callable[[int], Request]) -> None:
        """Have every live node do something that needs no reply, just before what it is asked next."""
        self._prefetched = []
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
        if (replies := self._take_prefetched(requests)) is None:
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
        whose, clients = self._whose(node), self.members.pop(node)
        self.lost = np.union1d(self.lost, clients)
        # Keep the checkpoints of the whole federation, from which it can resume once the node is back.
        self.history.checkpoints.folder = None
        if not self.members:
            raise RunError(f"no node is left; lost {whose}: {reason}")
        self.loss_notes.append(f"Lost {whose} after round {self.history.rounds:,}: {reason}.")
        warnings.warn(f"lost {whose}: {reason}; the others go on", FedGTVWarning, stacklevel=2)

    def exchange(self, requests: Mapping[int, Request]) -> tuple[dict[int, Payload], dict[int, str]]:
        """The nodes' replies, unchecked, and for each node without one the reason."""
        after, self._after = self._after, []
        contents = {node: self._content(node, request, after) for node, request in requests.items()}
        replies, faults = self._round_trip(contents, len(after))
        if self.outbox:
            self._mend(self.outbox, replies, faults, len(after))
        self._prefetched = [
            (request, {node: reply[AFTER][place] for node, reply in replies.items()})
            for place, request in enumerate(after)
        ]
        return replies, faults

    def _whose(self, node: int) -> str:
        return f"the node of client {some(self.roster.ids[client] for client in self.members[node])}"

    def _take_prefetched(self, requests: Mapping[int, Request]) -> dict[int, Payload] | None:
        for place, (request, replies) in enumerate(self._prefetched):
            if requests and all(node in replies and _same(one, request) for node, one in requests.items()):
                return self._prefetched.pop(place)[1]
        return None

    def _content(self, node: int, request: Request, after: list[Request]) -> RecordDict:
        payload = request.to_payload()
        if before := self._before.pop(node, None):
            payload[BEFORE] = before
        if after:
            payload[AFTER] = [later.to_payload() for later in after]
        return self.outbox.numbered(node, payload) if self.outbox else messages.pack(payload)

    def _mend(
        self, outbox: Outbox, replies: dict[int, Payload], faults: dict[int, str], n_after: int
    ) -> None:
        """Ask again those nodes whose state is behind, now with the requests that it lacks."""
        behind = [node for node, reply in replies.items() if BEHIND in reply]
        for node in replies.keys() - behind:
            outbox.confirm(node)
        if not behind:
            return
        again, failed = self._round_trip({node: outbox.with_missed(node) for node in behind}, n_after)
        for node in behind:
            if node in failed or BEHIND in again[node]:
                faults[node] = failed.get(node, "its reply is malformed")
                del replies[node]
            else:
                replies[node] = again[node]
                whose = self._whose(node) if node in self.members else "a node"
                note = f"After round {self.history.rounds:,}, {whose} had lost a write of its state"
                self.loss_notes.append(f"{note}, and repeated that work.")

    def _round_trip(
        self, contents: dict[int, RecordDict], n_after: int
    ) -> tuple[dict[int, Payload], dict[int, str]]:
        waiting, faults = self._push(contents)
        replies: dict[int, Payload] = {}
        for _ in polls(self.timeout):
            for message in self.grid.pull_messages(list(waiting)):
                # An error reply does not say which node it is from, so replies are matched by message id.
                if (node := waiting.pop(message.metadata.reply_to_message_id, None)) is None:
                    continue
                if isinstance(content := self._open(message, n_after), str):
                    faults[node] = content
                else:
                    replies[node] = content
            if not waiting:
                break
        return replies, faults | dict.fromkeys(waiting.values(), f"no reply within {self.timeout:g} seconds")

    def _push(self, contents: dict[int, RecordDict]) -> tuple[dict[str, int], dict[int, str]]:
        """The node of each message that Flower took, and the nodes whose messages it refused."""
        self.history.wire_bytes += sum(map(messages.size, contents.values()))
        outgoing = {node: Message(content, node, "train") for node, content in contents.items()}
        taken = set(self.grid.push_messages(list(outgoing.values())))
        ids = {node: message.metadata.message_id for node, message in outgoing.items()}
        refused = {node: "Flower refused the message to it" for node in ids if ids[node] not in taken}
        return {ids[node]: node for node in ids if node not in refused}, refused

    def _open(self, message: Message, n_after: int) -> Payload | str:
        """The reply's payload, or what is wrong with it."""
        if message.has_error():
            return " ".join(str(message.error.reason).split()).removesuffix(".")
        try:
            payload = {**messages.unpack(message.content)}
            stops = payload.keys() & {"refusal", "failure"}
            if n_after and not stops and not (self.outbox and BEHIND in payload):
                payload[AFTER] = [{**payload[AFTER][place]} for place in range(n_after)]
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


def _same(one: Request, other: Request) -> bool:
    if type(one) is not type(other):
        return False
    (text, arrays), (other_text, other_arrays) = (packing.split(each.to_payload()) for each in (one, other))
    return text == other_text and all(map(np.array_equal, arrays, other_arrays))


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
