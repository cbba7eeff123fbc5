"""The `conditions` option, and who suffers what in which round. Clients are positions in the federation."""

import math
from dataclasses import dataclass

import numpy as np

from fedgtv.arrays import Array, keyed_uniform
from fedgtv.errors import InputError, unknown
from fedgtv.support import checks

ATTACKS = ("random", "collude", "flip", "drag")
MOST_STALENESS = 100
MOST_BITS = 32
LARGEST_LIE = 1e6
# A setting that only tunes others, and those others.
TUNES = {
    "outage": ("dropout",),
    "stragglers": ("staleness",),
    "attack": ("hostile",),
    "magnitude": ("hostile", "corrupted"),
}


@dataclass(frozen=True)
class Conditions:
    """docs/conditions.md describes each setting."""

    participation: float = 1.0
    dropout: float = 0.0
    outage: int = 3
    staleness: int = 0
    stragglers: float = 1.0
    lost_messages: float = 0.0
    corrupted: float = 0.0
    hostile: float = 0.0
    attack: str = "random"
    magnitude: float = 10.0
    bits: int | None = None
    keep: float = 1.0

    nameless = True

    def __post_init__(self) -> None:
        for name in ("participation", "stragglers", "keep"):
            checks.number(name, getattr(self, name), positive=True, at_most=1)
        for name in ("dropout", "lost_messages", "corrupted", "hostile"):
            if checks.number(name, getattr(self, name), at_most=1) == 1:
                raise InputError(f"{name} must be a share below 1, or no client could learn from another")
        if self.corrupted + self.hostile >= 1:
            raise InputError(
                "corrupted and hostile together must stay below 1, so that some client is honest"
            )
        checks.whole("outage", self.outage)
        checks.number("staleness", checks.whole("staleness", self.staleness, 0), at_most=MOST_STALENESS)
        checks.number("magnitude", self.magnitude, positive=True, at_most=LARGEST_LIE)
        if self.bits is not None:
            checks.number("bits", checks.whole("bits", self.bits), at_most=MOST_BITS)
        if self.attack not in ATTACKS:
            raise unknown("attack", self.attack, ATTACKS)

    @property
    def has_effect(self) -> bool:
        return self.lag > 0 or self.compresses or self.has_liars

    @property
    def has_liars(self) -> bool:
        return bool(self.hostile or self.corrupted)

    @property
    def compresses(self) -> bool:
        return self.bits is not None or self.keep < 1

    @property
    def attendance(self) -> float:
        """The chance that a client works in a round."""
        return self.participation * (1 - self.dropout)

    @property
    def lag(self) -> float:
        """About how many rounds more than on a sound network a change takes to reach a neighbour."""
        arrivals = (
            self.attendance * (1 - self.lost_messages) * self.keep * (0.5 if self.bits in (1, 2) else 1)
        )
        return 1 / arrivals - 1 + self.staleness / 2 + self.dropout * (self.outage - 1)

    def present(self, seed: int, clients: Array, time: int | Array) -> Array:
        """Which clients work and send in a round. Each client's outages begin at rounds of its own."""
        if self.attendance == 1:
            return np.ones(np.broadcast(clients, time).shape, bool)
        offsets = (self.outage * keyed_uniform(seed, "outage", clients)).astype(np.int64)
        online = keyed_uniform(seed, "dropout", clients, (time + offsets) // self.outage) >= self.dropout
        return online & (keyed_uniform(seed, "participation", clients, time) < self.participation)

    def delays(self, seed: int, clients: Array, time: int) -> Array:
        """How many rounds old the vector is that each client sends."""
        if not self.staleness:
            return np.zeros(len(clients), int)
        slow = keyed_uniform(seed, "straggler", clients) < self.stragglers
        return slow * ((self.staleness + 1) * keyed_uniform(seed, "delay", clients, time)).astype(np.int64)

    def arrives(self, seed: int, senders: Array, receivers: Array, time: int | Array) -> Array:
        return keyed_uniform(seed, "lost message", senders, receivers, time) >= self.lost_messages

    def liars(self, seed: int, n_clients: int) -> tuple[Array, Array]:
        """Masks of the hostile and of the corrupted clients. Their numbers are rounded up."""
        ranks = keyed_uniform(seed, "liar", np.arange(n_clients)).argsort().argsort()
        hostile, corrupted = (math.ceil(share * n_clients - 1e-9) for share in (self.hostile, self.corrupted))
        if hostile + corrupted >= n_clients:
            raise InputError(
                f"these shares of hostile and corrupted leave none of {n_clients} clients honest"
            )
        return ranks < hostile, ranks >= n_clients - corrupted

    def kept(self, size: int) -> int:
        return max(1, round(self.keep * size))

    def message_bytes(self, size: int, itemsize: int) -> int:
        """The values, their scale if they are rounded, and their places as indices or as a mask."""
        kept = self.kept(size)
        places = min(kept * (size - 1).bit_length(), size) if kept < size else 0
        values = kept * 8 * itemsize if self.bits is None else kept * self.bits + 8 * itemsize
        return math.ceil((values + places) / 8)


def refuse_idle_settings(given: set[str]) -> None:
    """Refuse a setting that is given without the one that it tunes."""
    for name, tuned in TUNES.items():
        if name in given and given.isdisjoint(tuned):
            raise InputError(f"the condition {name!r} has no effect without {' or '.join(map(repr, tuned))}")
