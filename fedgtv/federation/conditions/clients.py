"""The coordinator's side of simulated conditions: who is heard in a round, and what that costs."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from fedgtv.arrays import Array
from fedgtv.config.conditions import Conditions
from fedgtv.federation.calls import Traffic
from fedgtv.federation.clients import Clients
from fedgtv.federation.conditions.tolerance import tolerant_solver
from fedgtv.federation.node import Turn
from fedgtv.solvers.base import Solver

MOST_PATIENCE = 10  # a solve takes at most this many times its usual rounds on a slow network
CORRUPTED_ROUNDS = 500
DRAWS_AT_ONCE = 100_000


@dataclass(frozen=True)
class FaultyClients(Clients):
    """Draws are keyed by the round's number, so in its k-th round every method meets the same clients."""

    @property
    def conditions(self) -> Conditions:
        assert self.plan.conditions is not None
        return self.plan.conditions

    @property
    def scored(self) -> Array:
        return ~np.logical_or(*self.conditions.liars(self.schema.seed, self.n_clients))

    @property
    def solver(self) -> Solver:
        return tolerant_solver(self.plan.solver, self.learner, self.plan.penalty)

    def objection(self, method: Any) -> str | None:
        for name in getattr(method, "unsupported_conditions", ()):
            if getattr(self.conditions, name) != getattr(Conditions, name):
                return f"cannot run under the condition {name!r}"
        return super().objection(method)

    def _attendance(self, turn: Turn | None) -> tuple[Array, Array]:
        if turn is None or turn.everyone:
            return super()._attendance(turn)
        return self._reached(np.arange(self.n_clients), turn.number)

    def _reached(self, clients: Array, time: Any) -> tuple[Array, Array]:
        """Who is heard and who sends. A client that misses either message of a round discards the round."""
        conditions, seed, coordinator = self.conditions, self.schema.seed, np.array(self.n_clients)
        sending = conditions.present(seed, clients, time)
        ways = ((coordinator, clients), (clients, coordinator))
        down, up = (conditions.arrives(seed, sender, receiver, time) for sender, receiver in ways)
        return sending & down & up, sending

    def _record(self, traffic: Traffic, owed: int, sending: Array, turn: Turn | None) -> None:
        lossy = turn is not None and not turn.everyone
        sizes = (self.conditions.message_bytes(*one) if lossy else math.prod(one) for one in traffic.vectors)
        total = owed + (traffic.other_bytes + sum(sizes)) * int(sending.sum())
        self.history.record(total, rounds=1 if lossy or not total else self._rounds_to_hear(sending))

    def _rounds_to_hear(self, clients: Array) -> int:
        """Until each client has been heard often enough to get a whole message through a narrow link."""
        start = self.learner.initial()
        pieces = math.ceil(start.nbytes / self.conditions.message_bytes(start.size, start.itemsize))
        waiting, rounds = np.flatnonzero(clients), 0
        now = self.observer.round if self.observer else self.history.rounds  # the method's own clock
        missing = np.full(len(waiting), pieces)
        while len(waiting):
            span = min(
                max(DRAWS_AT_ONCE // len(waiting), 1), math.ceil(4 * pieces * (1 + self.conditions.lag))
            )
            times = now + rounds + np.arange(1, span + 1)
            left = missing - np.cumsum(self._reached(waiting, times[:, None])[0], axis=0)
            unfinished = left[-1] > 0
            rounds += span if unfinished.any() else int((left > 0).any(axis=1).sum()) + 1
            waiting, missing = waiting[unfinished], left[-1, unfinished]
        return rounds + self.conditions.staleness

    def _solver_and_limit(self, has_edges: bool, max_rounds: int | None, final: bool) -> tuple[Solver, int]:
        if not has_edges:  # nothing is sent, so the network does not matter
            return super()._solver_and_limit(has_edges, max_rounds, final)
        solver = self.solver
        limit = max_rounds or solver.default_rounds
        if final and max_rounds:  # only the user's own limit is kept to the round
            return solver, limit
        if self.conditions.corrupted:  # fresh noise in every round leaves nothing to converge to
            limit = min(limit, CORRUPTED_ROUNDS)
        return solver, math.ceil(limit * min(1 + self.conditions.lag, MOST_PATIENCE))

    def _edge_bytes(self, coupling: sparse.csr_array, number: int, began: int) -> int:
        """What was sent along the edges before this round, whether or not it arrived."""
        if number == 1:
            return super()._edge_bytes(coupling, number, began)
        start = self.learner.initial()
        senders = self.conditions.present(self.schema.seed, np.arange(self.n_clients), began + number - 1)
        return int(np.diff(coupling.indptr) @ senders) * self.conditions.message_bytes(
            start.size, start.itemsize
        )
