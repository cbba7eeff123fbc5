"""The simulated links between clients.

Nodes exchange their clients' vectors whole and on time. Each node then works out what its clients' links
would have delivered, so that an edge fares the same inside a node as between two.
"""

from functools import cached_property

import numpy as np
from scipy import sparse

from fedgtv.arrays import Array
from fedgtv.config.conditions import Conditions
from fedgtv.federation.conditions.compression import compress
from fedgtv.solvers.base import State
from fedgtv.solvers.problem import Heard, Problem


class Links:
    """A link holds the receiver's copy of the sender's vector.

    `senders` and `receivers` are columns of the coupling. For each of its entries, `inward` is the link from
    the neighbour and `outward` the one to it. Unless messages get lost, all of a sender's links are alike and
    one stands for them.
    """

    def __init__(self, problem: Problem, conditions: Conditions) -> None:
        self.problem, self.conditions = problem, conditions
        own, other, width = problem.receivers, problem.coupling.indices, problem.coupling.shape[1]
        self.senders = self.receivers = np.arange(width)
        self.inward, self.outward = other, own
        if conditions.lost_messages:
            pairs = np.concatenate([other.astype(np.int64) * width + own, own * width + other])
            pairs, links = np.unique(pairs, return_inverse=True)
            self.senders, self.receivers = np.divmod(pairs, width)
            self.inward, self.outward = np.split(links, 2)

    def open(self, state: State, sent: Array) -> None:
        """Everybody knows the vectors from which a solve starts."""
        state["held"] = sent[self.senders]
        state["history"] = np.repeat(sent[None], self.conditions.staleness + 1, axis=0)

    def carry(self, state: State, sent: Array, time: int) -> None:
        """Deliver the messages of round `time`, after which the clients' vectors were `sent`."""
        conditions, seed, positions = self.conditions, self.problem.seed, self.problem.positions
        held, history = state["held"], state["history"]
        history[time % len(history)] = sent
        open_links = conditions.present(seed, positions, time)[self.senders]
        if conditions.lost_messages:
            open_links &= conditions.arrives(seed, positions[self.senders], positions[self.receivers], time)
        links = np.flatnonzero(open_links)
        senders = self.senders[links]
        messages = history[(time - conditions.delays(seed, positions, time)[senders]) % len(history), senders]
        if conditions.compresses:  # what travels is the difference from the receiver's copy
            held[links] += compress(messages - held[links], conditions.kept(held.shape[1]), conditions.bits)
        else:
            held[links] = messages

    @cached_property
    def weights(self) -> tuple[sparse.csr_array, ...]:
        """The coupling with a column per link: inward, then outward."""
        coupling, shape = self.problem.coupling, (self.problem.n_clients, len(self.senders))
        return tuple(
            sparse.csr_array((coupling.data, links, coupling.indptr), shape)
            for links in (self.inward, self.outward)
        )


class Delivered(Heard):
    """What came through the links. Two neighbours of a client may hold different copies of its vector."""

    def __init__(self, links: Links, held: Array) -> None:
        self.problem, self.links, self.held, self.lag = links.problem, links, held, links.conditions.lag

    def weighted_sum(self) -> Array:
        return self.links.weights[0] @ self.held

    def weighted_echo(self) -> Array:
        return self.links.weights[1] @ self.held

    def by_edge(self) -> tuple[Array, Array]:
        return self.held[self.links.inward], self.held[self.links.outward]
