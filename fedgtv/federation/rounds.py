"""The coordinator's side of GTVMin rounds: it relays vectors along edges and adds up a few scalars."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np
from scipy import sparse

from fedgtv.arrays import Array
from fedgtv.federation.coordinator import Federation, Shapes
from fedgtv.federation.handles import Models
from fedgtv.federation.messages import Payload
from fedgtv.federation.node import Request
from fedgtv.federation.requests import Load
from fedgtv.federation.scope import Scope
from fedgtv.federation.steps import Begin, Boundary, End, Restore, Snapshot, Step, divergence
from fedgtv.solvers.base import Progress, Scalars, Solver, dot
from fedgtv.solvers.choice import solver_name

DIVERGED = 1e8  # a residual this many times the first one is divergence
WARM_START = "warm start"  # the checkpoint that a solve of format version 1 is migrated to
_versions = count()


@dataclass(frozen=True)
class Solution:
    """How a solve ended. `residual` is relative, as `tol` is."""

    solver: Solver
    rounds: int
    converged: bool
    residual: float


@dataclass(frozen=True)
class Task:
    """A solve: `coupling` holds alpha A_ij, and `models` are the start and become the solution.

    With `final`, a solve that runs out of rounds leaves a checkpoint from which it can go on.
    """

    solver: Solver
    coupling: sparse.csr_array
    scope: Scope
    models: Models
    initial: Array
    tol: float
    max_rounds: int
    final: bool
    edge_bytes: Callable[[sparse.csr_array, int, int], int]
    """From the coupling, the round and the round trips before the solve to what clients sent before it."""
    after_round: Callable[[], bool]
    """Whether to stop."""
    fetch: Callable[[], Array]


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
    task: Task
    coupling: sparse.csr_array
    round: int = 0
    earlier_rounds: int = 0
    """Those that led to a warm start from a checkpoint."""
    sums: dict[str, float] = field(default_factory=dict)
    memory: Scalars = field(default_factory=dict)
    residuals: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        members, initial = self.federation.members, self.task.initial
        self.routes = {node: Route.of(self.coupling, clients) for node, clients in members.items()}
        self.sent = np.zeros((self.coupling.shape[0] * (len(members) > 1), len(initial)), initial.dtype)
        self.identity = [self.federation.history.position, len(self.routes)]
        self.began = len(self.federation.history)
        self.checkpoint = "final" if self.task.final else "solve"

    def run(self) -> Solution:
        task, checkpoints, stop = self.task, self.federation.history.checkpoints, False
        if not self._resume():
            self._begin()
            stop = task.after_round()
        while True:
            if not stop and (checkpoints.due or self._saves_after(self.round)):
                self._save()
            target = task.tol**2 * self.residuals["reference"]
            order = task.solver.coordinator_step(
                Progress(self.round, self.sums, self.memory, target, self._crossing)
            )
            rounds = self.earlier_rounds + self.round
            if order is None or stop or rounds >= task.max_rounds:
                return Solution(task.solver, rounds, order is None, self._relative_residual())
            self._step(order)
            stop = task.after_round()

    def _saves_after(self, number: int) -> bool:
        last = self.earlier_rounds + number >= self.task.max_rounds
        return last and self.task.final and self.federation.history.checkpoints.folder is not None

    def _begin(self) -> None:
        federation, task, routes = self.federation, self.task, self.routes
        self._load_warm_start()
        if len(self.sent) and task.models.assigned:
            self.sent[:] = task.models.assigned.picked
        elif any(len(route.boundary) for route in routes.values()):
            # Only nodes need this trip: between clients these vectors are the first round's messages.
            places = {
                n: np.searchsorted(federation.members[n], route.boundary) for n, route in routes.items()
            }
            replies = federation.ask(lambda n: Boundary(task.scope, task.models.key, places[n]), self._shapes)
            if len(replies) < len(routes):
                raise NodeLostError
            for node, reply in replies.items():
                self.sent[routes[node].boundary] = reply["send"]
        self._round_trip(lambda node, heard: Begin(self._problem(node), heard))

    def _load_warm_start(self) -> None:
        federation, models = self.federation, self.task.models
        saved = federation.history.checkpoints.load(WARM_START) if self.task.final else None
        if saved and [len(part["parameters"]) for part in saved["nodes"]] == list(
            map(len, federation.members.values())
        ):
            parts = dict(zip(self.routes, saved["nodes"], strict=True))
            federation.tell(lambda node: Load(models.key, state={}, **parts[node]))
            models.note_change(self.task.scope)
            self.earlier_rounds = saved["rounds"]

    def _step(self, order: Scalars) -> None:
        order = {**order, "round": self.round + 1}
        self._round_trip(lambda node, heard: Step(order, heard))
        if self.residuals.get("last", 0) > DIVERGED**2 * self.residuals.get("first", math.inf):
            worst = np.abs(self.task.fetch()).max(axis=1).argmax()
            raise divergence(self.federation.roster.ids[worst], self.round, self.task.solver.remedy)

    def _round_trip(self, request: Callable[[int, Array], Request]) -> None:
        federation = self.federation
        if self._saves_after(self.round + 1):  # request the state with the last round, to save a round trip
            federation.prefetch(Snapshot())
        self.task.models.note_change(self.task.scope)
        replies = federation.ask(
            lambda node: request(node, self.sent[self.routes[node].outsiders]), self._shapes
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
        self.federation.history.record(self.task.edge_bytes(self.coupling, self.round, self.began), shown)

    def _relative_residual(self) -> float:
        return math.sqrt(self.residuals.get("last", math.nan) / self.residuals["reference"])

    def _shapes(self, node: int) -> Shapes:
        return {"send": (len(self.routes[node].boundary), self.sent.shape[1])}

    def _problem(self, node: int) -> Payload:
        route, task = self.routes[node], self.task
        return {
            "scope": vars(task.scope),
            "models": task.models.key,
            "coupling": route.coupling,
            "outsiders": route.outsiders,
            "solver": solver_name(task.solver),
            "has_edges": bool(self.coupling.nnz),
            "began": self.began,
            "version": next(_versions),
        }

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
            lambda node: Snapshot(), sound=lambda node, reply: isinstance(reply.get("state"), dict)
        )
        if len(replies) < len(self.routes):
            raise NodeLostError
        kept = ("identity", "round", "earlier_rounds", "sums", "memory", "residuals", "sent")
        own = {name: getattr(self, name) for name in kept}
        self.federation.history.save(
            self.checkpoint, {"own": own, "states": [reply["state"] for reply in replies.values()]}
        )

    def _resume(self) -> bool:
        history = self.federation.history
        saved = history.checkpoints.load(self.checkpoint)
        if saved is None or saved["own"]["identity"] != self.identity:
            return False
        vars(self).update(history.rewind_to(saved)["own"])
        states = dict(zip(self.routes, saved["states"], strict=True))
        self.federation.tell(lambda node: Restore(self._problem(node), states[node]))
        self.task.models.note_change(self.task.scope)
        return True


def solve(federation: Federation, task: Task) -> Solution:
    """Run the task's rounds. If a node is lost, go on without its clients from where the others stand."""
    coupling, solution = task.coupling, None
    while solution is None:
        if len(federation.lost):
            alive = sparse.diags_array(
                np.isin(np.arange(coupling.shape[0]), federation.lost, invert=True) * 1.0
            )
            coupling = sparse.csr_array(alive @ coupling @ alive)
        with suppress(NodeLostError):
            solution = Rounds(federation, task, coupling).run()
        federation.tell(lambda node: End())
    return solution


def _are_scalars(sums: Any) -> bool:
    return isinstance(sums, dict) and all(
        isinstance(v, int | float) and math.isfinite(v) for v in sums.values()
    )
