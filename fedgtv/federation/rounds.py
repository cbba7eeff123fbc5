"""The coordinator's side of GTVMin rounds: it relays vectors along edges and adds up a few scalars."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np
from scipy import sparse

from fedgtv.arrays import Array
from fedgtv.config.conditions import Conditions
from fedgtv.federation.coordinator import Federation, Shapes
from fedgtv.federation.messages import Payload
from fedgtv.federation.node import Scope
from fedgtv.federation.steps import divergence
from fedgtv.solvers.base import Progress, Scalars, Solver, dot
from fedgtv.solvers.choice import solver_name

DIVERGED = 1e8  # a residual this many times the first one is divergence
_versions = count()


@dataclass(frozen=True)
class Models:
    """Every client's coupled vector (n, size) and uncoupled state (n, private size)."""

    shared: Array
    private: Array


@dataclass(frozen=True)
class Solution:
    models: Models
    rounds: int
    converged: bool
    residual: float


@dataclass(frozen=True)
class Route:
    """A node's rows of the coupling, which outsiders its clients hear, and which of its clients are heard."""

    coupling: sparse.csr_array
    outsiders: Array
    boundary: Array

    @classmethod
    def of(cls, coupling: sparse.csr_array, members: Array) -> "Route":
        if len(members) == coupling.shape[0]:
            return cls(coupling, members[:0], members[:0])
        rows = coupling[members]
        place = np.minimum(np.searchsorted(members, rows.indices), len(members) - 1)
        outside = members[place] != rows.indices
        outsiders, ranks = np.unique(rows.indices[outside], return_inverse=True)
        place[outside] = len(members) + ranks
        local = sparse.csr_array(
            (rows.data, place, rows.indptr), (len(members), len(members) + len(outsiders))
        )
        return cls(local, outsiders, np.unique(np.repeat(members, np.diff(rows.indptr))[outside]))


class NodeLostError(Exception):
    """The graph has changed under a solve."""


@dataclass
class Rounds:
    """One solve. `sent` holds the latest vector of every client that has a neighbour on another node."""

    federation: Federation
    solver: Solver
    coupling: sparse.csr_array
    scope: Scope
    start: Models
    conditions: Conditions | None = None
    seed: int = 0
    round: int = 0
    sums: dict[str, float] = field(default_factory=dict)
    memory: Scalars = field(default_factory=dict)
    residuals: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.routes = {
            node: Route.of(self.coupling, members) for node, members in self.federation.members.items()
        }
        self.sent = self.start.shared.copy() if len(self.routes) > 1 else self.start.shared
        self.identity = [self.federation.ledger.position, len(self.routes)]
        self.began = len(self.federation.ledger)

    def run(self, tol: float, max_rounds: int, resumable: bool) -> Solution:
        """With `resumable`, a solve that runs out of rounds leaves a checkpoint from which it can go on."""
        checkpoints = self.federation.ledger.checkpoints
        self.snapshot = "final" if resumable else "solve"
        if not self._resume():
            self._foresee_end(max_rounds, resumable)
            self._begin()
        while True:
            if checkpoints.due or (resumable and checkpoints.folder and self.round >= max_rounds):
                self._save()
            target = tol**2 * self.residuals["reference"]
            order = self.solver.coordinator_step(
                Progress(self.round, self.sums, self.memory, target, self._crossing)
            )
            if order is None or self.round >= max_rounds:
                return Solution(self.collect(), self.round, order is None, self._relative_residual())
            self._foresee_end(max_rounds, resumable)
            self._step(order)

    def _foresee_end(self, max_rounds: int, resumable: bool) -> None:
        """Let what follows the last round ride on it."""
        if self.round + 1 >= max_rounds:
            if resumable and self.federation.ledger.checkpoints.folder:
                self.federation.foresee("snapshot")
            self.federation.foresee("collect")

    def collect(self) -> Models:
        """The clients' models; a lost client keeps the one that it started with."""
        federation = self.federation
        shapes = {name: array.shape[1:] for name, array in vars(self.start).items()}
        stacked = federation.stack(
            federation.ask("collect", lambda node: {}, federation.per_client(shapes)), shapes
        )
        for name, array in stacked.items():
            array[federation.lost] = getattr(self.start, name)[federation.lost]
        federation.ledger.record(stacked["shared"].nbytes, federation.wire_bytes)
        return Models(**stacked)

    def _begin(self) -> None:
        each = vars(self.start)
        self._round_trip(
            "begin", {n: self._problem(n) | self.federation.rows_for(n, each) for n in self.routes}
        )

    def _step(self, order: Scalars) -> None:
        request = {"order": {**order, "round": self.round + 1}}
        self._round_trip("step", dict.fromkeys(self.routes, request))
        if self.residuals.get("last", 0) > DIVERGED**2 * self.residuals.get("first", math.inf):
            worst = np.abs(self.collect().shared).max(axis=1).argmax()
            raise divergence(self.federation.roster.ids[worst], self.round, self.solver.remedy)

    def _round_trip(self, operation: str, requests: dict[int, Payload]) -> None:
        federation = self.federation
        replies = federation.ask(
            operation,
            lambda node: {**requests[node], "heard": self.sent[self.routes[node].outsiders]},
            self._shapes,
        )
        for node, reply in replies.items():
            if not _are_scalars(reply.get("sums")):
                federation.lose(node, "its reply has no proper 'sums'")
        if len(federation.members) < len(self.routes):
            raise NodeLostError
        self.round += 1
        self.sums = {}
        for node, reply in replies.items():
            if len(self.routes[node].boundary):
                self.sent[self.routes[node].boundary] = reply["send"]
            for name, value in reply["sums"].items():
                so_far = self.sums.get(name, 0.0)
                self.sums[name] = max(so_far, value) if name.startswith("max_") else so_far + value
        self._note_residuals()

    def _note_residuals(self) -> None:
        if "reference" in self.sums:
            self.residuals["reference"] = self.sums.pop("reference") or 1.0
        residual = self.sums.get("residual", self.sums.get("estimate"))
        if residual is not None:
            self.residuals["last"] = residual
            self.residuals.setdefault("first", max(residual, self.residuals["reference"]))
        shown = math.nan if residual is None else self._relative_residual()
        self.federation.ledger.record(self._edge_bytes(), self.federation.wire_bytes, shown)

    def _edge_bytes(self) -> int:
        """What was sent along the edges before this round, whether or not it arrived."""
        size, itemsize = self.sent.shape[1], self.sent.itemsize
        if self.conditions is None or self.round == 1:
            return self.coupling.nnz * size * itemsize
        senders = self.conditions.present(self.seed, np.arange(len(self.sent)), self.began + self.round - 1)
        return int(np.diff(self.coupling.indptr) @ senders) * self.conditions.message_bytes(size, itemsize)

    def _relative_residual(self) -> float:
        return math.sqrt(self.residuals.get("last", math.nan) / self.residuals["reference"])

    def _shapes(self, node: int) -> Shapes:
        return {"send": (len(self.routes[node].boundary), self.sent.shape[1])}

    def _problem(self, node: int) -> Payload:
        route = self.routes[node]
        problem = {"coupling": route.coupling, "outsiders": route.outsiders, "version": next(_versions)}
        problem |= {"solver": solver_name(self.solver), "faulty": bool(self.conditions), "began": self.began}
        return {"scope": vars(self.scope), "problem": problem}

    @cached_property
    def _crossing_edges(self) -> sparse.csr_array:
        host = np.zeros(len(self.sent), int)
        for index, members in enumerate(self.federation.members.values()):
            host[members] = index
        edges = self.coupling.tocoo()
        keep = host[edges.row] < host[edges.col]
        return sparse.csr_array((edges.data[keep], (edges.row[keep], edges.col[keep])), edges.shape)

    def _crossing(self) -> float:
        return 2 * dot(self.sent, self._crossing_edges @ self.sent) if len(self.routes) > 1 else 0.0

    def _save(self) -> None:
        replies = self.federation.ask(
            "snapshot", lambda node: {}, sound=lambda node, reply: isinstance(reply.get("state"), dict)
        )
        if len(replies) < len(self.routes):
            raise NodeLostError
        own = {
            name: getattr(self, name) for name in ("identity", "round", "sums", "memory", "residuals", "sent")
        }
        self.federation.ledger.save(
            self.snapshot, {"own": own, "states": [reply["state"] for reply in replies.values()]}
        )

    def _resume(self) -> bool:
        ledger = self.federation.ledger
        saved = ledger.checkpoints.load(self.snapshot)
        if saved is None or saved["own"]["identity"] != self.identity:
            return False
        vars(self).update(ledger.rewind_to(saved)["own"])
        states = dict(zip(self.routes, saved["states"], strict=True))
        self.federation.tell("restore", lambda node: {**self._problem(node), "state": states[node]})
        return True


def solve(
    federation: Federation,
    solver: Solver,
    coupling: sparse.csr_array,
    scope: Scope,
    start: Models,
    conditions: Conditions | None = None,
    seed: int = 0,
    **limits: Any,
) -> Solution:
    """Run rounds within `limits` (those of `Rounds.run`). If a node is lost, go on without its clients."""
    while True:
        if len(federation.lost):
            alive = sparse.diags_array(
                np.isin(np.arange(coupling.shape[0]), federation.lost, invert=True) * 1.0
            )
            coupling = sparse.csr_array(alive @ coupling @ alive)
        rounds = Rounds(federation, solver, coupling, scope, start, conditions, seed)
        try:
            return rounds.run(**limits)
        except NodeLostError:
            start = rounds.collect()


def _are_scalars(sums: Any) -> bool:
    return isinstance(sums, dict) and all(
        isinstance(v, int | float) and math.isfinite(v) for v in sums.values()
    )
