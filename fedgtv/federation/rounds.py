"""The coordinator's side of GTVMin rounds: it runs them, decides when they end, and keeps checkpoints."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count

import numpy as np
from scipy import sparse

from fedgtv.arrays import Array
from fedgtv.federation import inspections
from fedgtv.federation.coordinator import Federation
from fedgtv.federation.handles import Models
from fedgtv.federation.messages import Payload
from fedgtv.federation.node import Request
from fedgtv.federation.requests import Load
from fedgtv.federation.routes import NodeLostError, Relay
from fedgtv.federation.scope import Scope
from fedgtv.federation.steps import Begin, Boundary, End, Restore, Snapshot, Step, divergence
from fedgtv.models.base import Learner
from fedgtv.solvers.base import Progress, Scalars, Solver
from fedgtv.solvers.choice import solver_name
from fedgtv.solvers.coarse import PerPatch
from fedgtv.solvers.penalties import Penalty, is_squared

DIVERGED = 1e8  # a residual this many times the first one is divergence
MOST_TIGHTENING = 1e6  # of the target after one claim; a far result is measured only roughly
PATIENCE = 50  # rounds; a residual that has not fallen in twice its age and this many more has stalled
WARM_START = "warm start"  # the checkpoint that a solve of format version 1 is migrated to
STOPPED_EARLY = "the solver stopped by a rule of its own, away from the solution"
SOLVE_REQUESTS = (
    *(Boundary, Begin, Step, End),
    *(inspections.Survey, inspections.Measure, inspections.Fused, inspections.Propose),
)
"""All that a solve without checkpoints asks of a node. They reach rows only through `Node.losses`."""
_versions = count()


@dataclass(frozen=True)
class Solution:
    """How a solve ended. `residual` is relative, as `tol` is.

    `cause` says why it did not converge, where more rounds are not the whole remedy.
    """

    solver: Solver
    rounds: int
    converged: bool
    residual: float
    cause: str | None = None


@dataclass(frozen=True)
class Task:
    """A solve: `coupling` holds alpha A_ij, and `models` are the start and become the solution.

    With `final`, a solve that runs out of rounds leaves a checkpoint from which it can go on.
    """

    solver: Solver
    coupling: sparse.csr_array
    scope: Scope
    models: Models
    learner: Learner
    tol: float
    max_rounds: int
    final: bool
    edge_bytes: Callable[[sparse.csr_array, int, int], int]
    """From the coupling, the round and the round trips before the solve to what clients sent before it."""
    after_round: Callable[[], bool]
    """Whether to stop."""
    fetch: Callable[[], Array]
    penalty: Penalty
    penalty_weights: Array | None = None
    client_weights: Array | None = None
    all_honest: bool = True
    """Without it the objective has no minimiser that a result could be verified against."""


@dataclass
class Rounds:
    """One solve. `residuals` holds squared ones, and the "target" that verification has lowered."""

    federation: Federation
    task: Task
    coupling: sparse.csr_array
    round: int = 0
    earlier_rounds: int = 0
    """Those that led to a warm start from a checkpoint."""
    sums: Scalars = field(default_factory=dict)
    memory: Scalars = field(default_factory=dict)
    residuals: dict[str, float] = field(default_factory=dict)
    distance: float = math.nan
    cause: str | None = None

    def __post_init__(self) -> None:
        self.relay = Relay(self.federation, self.coupling, self.task.learner.initial())
        self.identity = [self.federation.history.position, len(self.relay.routes)]
        self.began = len(self.federation.history)
        self.checkpoint = "final" if self.task.final else "solve"
        self.saving = False

    def run(self) -> Solution:
        task, stop = self.task, False
        if not self._resume():
            self._begin()
            stop = task.after_round()
        while True:
            if not stop and self.saving:
                self._save()
            order, rounds = self._next_order(), self.earlier_rounds + self.round
            if order is None or stop or rounds >= task.max_rounds:
                break
            self._step(order)
            stop = task.after_round()
        if order is not None and rounds >= task.solver.default_rounds and self._verifiable:
            self.cause = inspections.verify(self.relay, task.tol).slow_cause
        accept = inspections.best_fusion(self.relay, task.penalty) if self._fuses else None
        self.federation.tell(lambda node: End(accept))
        if accept:
            task.models.note_change(task.scope)
        return Solution(task.solver, rounds, order is None and not self.cause, self._shown(), self.cause)

    @property
    def _verifiable(self) -> bool:
        solver, learner = self.task.solver, self.task.learner
        has_minimiser = learner.convex and "gradient" in learner.offers and self.task.all_honest
        return has_minimiser and not solver.measures_distance

    @property
    def _fuses(self) -> bool:
        task = self.task
        has_duals = task.solver.has_coarse_level and type(task.solver).saddle_point is not Solver.saddle_point
        return bool(task.final and has_duals and self.coupling.nnz and not is_squared(task.penalty))

    def _next_order(self) -> Scalars | None:
        """The solver's order, or None at the end. Its claim to have converged must stand verification."""
        task, residuals = self.task, self.residuals
        while True:
            target = min(task.tol**2 * residuals["reference"], residuals.get("target", math.inf))
            shared = self.relay.crossing, task.tol, task.learner.quadratic, self.relay.coarse
            stalled = "target" in residuals and self.round > 2 * residuals["least at"] + PATIENCE
            progress = Progress(self.round, self.sums, self.memory, target, *shared)
            order = None if stalled else task.solver.coordinator_step(progress)
            self.cause = progress.cause
            if not math.isnan(progress.distance):
                self.distance = min(progress.distance, 1.0)
            if order is not None or not self._verifiable:
                return order
            verdict, last = inspections.verify(self.relay, task.tol), residuals.get("last", math.inf)
            if verdict.excess <= 1 or stalled or not 0 < last <= target:
                own_rule = verdict.obstacle and last > target and not stalled
                self.cause = STOPPED_EARLY if own_rule else verdict.obstacle
                self.distance = min(verdict.distance, 1.0) if self.cause else math.nan
                return None
            residuals["target"] = last / min(2 * verdict.excess, MOST_TIGHTENING)

    def _saves_after(self, number: int) -> bool:
        last = self.earlier_rounds + number >= self.task.max_rounds
        return last and self.task.final and self.federation.history.checkpoints.folder is not None

    def _begin(self) -> None:
        task, relay = self.task, self.relay
        self._load_warm_start()
        if len(relay.sent) and task.models.assigned:
            relay.sent[:] = task.models.assigned.picked
        elif any(len(route.boundary) for route in relay.routes.values()):
            # Only nodes need this trip: between clients these vectors are the first round's messages.
            places = {n: np.searchsorted(route.members, route.boundary) for n, route in relay.routes.items()}
            replies = self.federation.ask(
                lambda node: Boundary(task.scope, task.models.key, places[node]), relay.boundary_shapes
            )
            if len(replies) < len(relay.routes):
                raise NodeLostError
            relay.gather(replies, relay.sent)
        problems = self._problems()
        self._round_trip(lambda node, heard: Begin(problems[node], heard), 0)

    def _load_warm_start(self) -> None:
        federation, models = self.federation, self.task.models
        saved = federation.history.checkpoints.load(WARM_START) if self.task.final else None
        sizes = [len(members) for members in federation.members.values()]
        if saved and [len(part["parameters"]) for part in saved["nodes"]] == sizes:
            parts = dict(zip(self.relay.routes, saved["nodes"], strict=True))
            federation.tell(lambda node: Load(models.key, state={}, **parts[node]))
            models.note_change(self.task.scope)
            self.earlier_rounds = saved["rounds"]

    def _step(self, order: Scalars) -> None:
        relay = self.relay
        tables = {name: value.rows for name, value in order.items() if isinstance(value, PerPatch)}
        order = {name: value for name, value in order.items() if name not in tables} | {
            "round": self.round + 1
        }
        patches = relay.new_patches() if self.task.solver.has_coarse_level else {}

        def request(node: int, heard: Array) -> Step:
            by_patch = {name: rows[relay.patch_routes[node].patches] for name, rows in tables.items()}
            return Step(order, heard, by_patch, patches.get(node))

        self._round_trip(request, len(tables))
        if self.residuals.get("last", 0) > DIVERGED**2 * self.residuals.get("first", math.inf):
            worst = np.abs(self.task.fetch()).max(axis=1).argmax()
            raise divergence(self.federation.roster.ids[worst], self.round, self.task.solver.remedy)

    def _round_trip(self, request: Callable[[int, Array], Request], corrections: int) -> None:
        task, relay = self.task, self.relay
        self.saving = self.federation.history.checkpoints.due or self._saves_after(self.round + 1)
        if self.saving:  # request the state with this round, to save a round trip
            self.federation.prefetch(Snapshot())
        task.models.note_change(task.scope)
        replies = relay.ask(
            lambda n: request(n, relay.sent[relay.routes[n].outsiders]), relay.boundary_shapes
        )
        self.round += 1
        relay.gather(replies, relay.sent)
        self.sums = relay.add_up(replies)
        shown = self._shown() if self._note_residual() or task.solver.measures_distance else math.nan
        # For a correction, each client has sent the coordinator one vector and gets one back.
        coarse_bytes = 2 * corrections * self.coupling.shape[0] * relay.sent.shape[1] * relay.sent.itemsize
        self.federation.history.record(
            task.edge_bytes(self.coupling, self.round, self.began) + coarse_bytes, shown
        )

    def _note_residual(self) -> bool:
        residuals = self.residuals
        if "reference" in self.sums:
            residuals["reference"] = self.sums.pop("reference") or 1.0
        if (residual := self.sums.get("residual", self.sums.get("estimate"))) is None:
            return False
        residuals["last"] = residual
        residuals.setdefault("first", max(residual, residuals["reference"]))
        if residual < residuals.get("least", math.inf) / 2:
            residuals["least"], residuals["least at"] = residual, self.round
        return True

    def _shown(self) -> float:
        """The distance where it is known, and otherwise the solver's residual."""
        if not math.isnan(self.distance):
            return self.distance
        return math.sqrt(self.residuals.get("last", math.nan) / self.residuals["reference"])

    def _problems(self) -> dict[int, Payload]:
        task, factors = self.task, self.task.client_weights
        patches = self.relay.new_patches() if task.solver.has_coarse_level else {}
        return {
            node: {
                "scope": vars(task.scope),
                "models": task.models.key,
                "coupling": route.coupling,
                "outsiders": route.outsiders,
                "penalty_weights": task.penalty_weights,
                "client_weights": None if factors is None else factors[route.members],
                "patches": patches.get(node),
                "solver": solver_name(task.solver),
                "has_edges": bool(self.coupling.nnz),
                "began": self.began,
                "version": next(_versions),
            }
            for node, route in self.relay.routes.items()
        }

    def _save(self) -> None:
        replies = self.federation.ask(
            lambda node: Snapshot(), sound=lambda node, reply: isinstance(reply.get("state"), dict)
        )
        if len(replies) < len(self.relay.routes):
            raise NodeLostError
        kept = ("identity", "round", "earlier_rounds", "sums", "memory", "residuals", "distance")
        tree = {"own": {name: getattr(self, name) for name in kept}, "sent": self.relay.sent}
        tree |= {"coarse": self.relay.coarse.kept, "states": [reply["state"] for reply in replies.values()]}
        self.federation.history.save(self.checkpoint, tree)

    def _resume(self) -> bool:
        history, relay = self.federation.history, self.relay
        saved = history.checkpoints.load(self.checkpoint)
        if saved is None or saved["own"]["identity"] != self.identity:
            return False
        vars(self).update(history.rewind_to(saved)["own"])
        relay.sent, relay.coarse.kept = saved["sent"], saved["coarse"]
        states, problems = dict(zip(relay.routes, saved["states"], strict=True)), self._problems()
        self.federation.tell(lambda node: Restore(problems[node], states[node]))
        self.task.models.note_change(self.task.scope)
        return True


def solve(federation: Federation, task: Task) -> Solution:
    """Run the task's rounds. If a node is lost, go on without its clients from where the others stand."""
    coupling = task.coupling
    while True:
        if len(federation.lost):
            alive = sparse.diags_array(
                1.0 * np.isin(np.arange(coupling.shape[0]), federation.lost, invert=True)
            )
            coupling = sparse.csr_array(alive @ coupling @ alive)
        with suppress(NodeLostError):
            return Rounds(federation, task, coupling).run()
        federation.tell(lambda node: End())
