"""What the coordinator can have the clients do, in terms of models rather than messages."""

import math
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import numpy as np
from scipy import sparse

from fedgtv.arrays import Array
from fedgtv.config.options import Plan
from fedgtv.data import Encoding
from fedgtv.federation import rounds
from fedgtv.federation.conditions.tolerance import tolerant_solver
from fedgtv.federation.coordinator import Federation, Shapes
from fedgtv.federation.folds import N_FOLDS, fold_counts
from fedgtv.federation.history import Ledger
from fedgtv.federation.messages import Payload
from fedgtv.federation.node import Scope
from fedgtv.federation.placement import place
from fedgtv.federation.rounds import Models, Solution
from fedgtv.models.base import Learner, Model, Schema
from fedgtv.models.choice import model_for
from fedgtv.solvers.base import Solver
from fedgtv.solvers.choice import choose_solver

MOST_PATIENCE = 10  # tuning takes at most this many times its usual rounds on a slow network
CORRUPTED_ROUNDS = 500
_versions = count()


@dataclass(frozen=True)
class Scores:
    """Each client's mean loss and mean score (squared error in model units, or accuracy) on `counts` rows."""

    loss: Array
    score: Array
    counts: Array

    @property
    def loss_sums(self) -> Array:
        return self.loss * self.counts

    def mean(self, values: Array) -> float:
        """The mean over all rows of a per-client mean."""
        return float(values @ self.counts / self.counts.sum()) if self.counts.any() else np.nan


@dataclass(frozen=True)
class Trainer:
    """Every method but `solve` costs one round trip. `scope` says which rows and ridge it trains with."""

    federation: Federation
    plan: Plan
    encoding: Encoding
    schema: Schema
    model: Model
    learner: Learner
    solver: Solver
    scope: Scope = field(default_factory=Scope)
    barred: Array | None = None
    """A mask of clients that are not believed, and so count for nothing in a pooled model."""

    @classmethod
    def set_up(cls, federation: Federation, plan: Plan) -> "Trainer":
        """Fit the encoding from the nodes' sums, size the model and choose the solver."""
        replies = federation.ask("summarise", lambda node: {})
        summaries = [reply["summary"] for reply in replies.values()]
        encoding = Encoding.from_summaries(summaries, task=plan.model.task if plan.model else None)
        schema = Schema(encoding.task, encoding.n_classes, tuple(encoding.feature_shape), plan.options.seed)
        model = plan.model or model_for(schema)
        if model.needs_moments:
            brief_nodes(federation, encoding, schema)
            schema = _with_moments(federation, schema)
        learner = model.encoded(encoding).prepare(schema)
        solver = solver_for(plan, learner)
        brief_nodes(federation, encoding, schema)
        return cls(federation, plan, encoding, schema, model, learner, solver)

    @property
    def ledger(self) -> Ledger:
        return self.federation.ledger

    @property
    def n_clients(self) -> int:
        return len(self.federation.roster.ids)

    @property
    def counts(self) -> Array:
        """Each client's rows in this scope; 0 for a lost or barred client."""
        counts = self.federation.roster.counts.copy()
        counts[self.federation.lost] = 0
        if self.barred is not None:
            counts[self.barred] = 0
        return (
            counts
            if self.scope.fold is None
            else counts - fold_counts(counts, self.scope.fold, self.schema.seed)
        )

    @property
    def honest(self) -> Array:
        """The clients that do not lie. It is ground truth, and only says whose scores there are."""
        if self.plan.conditions is None:
            return np.ones(self.n_clients, bool)
        return ~np.logical_or(*self.plan.conditions.liars(self.schema.seed, self.n_clients))

    def folds(self, most: int) -> list["Trainer"]:
        """Trainers that each leave one fold out, for up to `most` folds that leave rows on both sides."""
        trainers = map(self.without_fold, range(N_FOLDS))
        return [inner for inner in trainers if 0 < inner.counts.sum() < self.counts.sum()][:most]

    def without_fold(self, fold: int) -> "Trainer":
        return replace(self, scope=replace(self.scope, fold=fold))

    def with_ridge(self, ridge: float) -> "Trainer":
        return replace(self, scope=replace(self.scope, ridge=ridge), learner=self.learner.with_ridge(ridge))

    def rehost(self, graph: sparse.csr_array) -> None:
        """Move clients between nodes, where that is possible, so that few edges of `graph` cross."""
        federation = self.federation
        if federation.movable and 1 < len(federation.members) < self.n_clients and not len(federation.lost):
            federation.members = dict(
                zip(federation.members, place(graph, len(federation.members)), strict=True)
            )
            brief_nodes(federation, self.encoding, self.schema)

    def initial(self) -> Models:
        starts = self.learner.initial(), self.learner.initial_private()
        return Models(*(np.tile(start, (self.n_clients, 1)) for start in starts))

    def solve(
        self,
        graph: sparse.csr_array,
        alpha: float,
        start: Models | None = None,
        *,
        tol: float,
        max_rounds: int | None = None,
        resumable: bool = False,
    ) -> Solution:
        coupling = graph * alpha if alpha else sparse.csr_array(graph.shape)
        if start is None:
            start = self.initial()
        elif self.learner.convex and (alone := np.diff(coupling.indptr) == 0).any():
            # Only a cold start gives a client without neighbours its minimum-norm fit.
            start = replace(start, shared=np.where(alone[:, None], self.learner.initial(), start.shared))
        solver, conditions = self.solver, self.plan.conditions
        if conditions and not coupling.nnz:  # nothing is sent, so the network does not matter
            solver, conditions = choose_solver(self.plan.solver, self.learner, self.plan.penalty), None
        budget = max_rounds or solver.default_rounds
        if conditions and not (resumable and max_rounds):  # only the user's own limit is kept to the round
            if conditions.corrupted:  # fresh noise in every round leaves nothing to converge to
                budget = min(budget, CORRUPTED_ROUNDS)
            budget = math.ceil(budget * min(1 + conditions.lag, MOST_PATIENCE))
        limits: dict[str, Any] = {"tol": tol, "max_rounds": budget, "resumable": resumable}
        return rounds.solve(
            self.federation, solver, coupling, self.scope, start, conditions, self.schema.seed, **limits
        )

    def account(self) -> dict[str, Any] | None:
        """The run's privacy guarantee, if it has one."""
        return None

    def evaluate(self, models: Models, kind: str) -> Scores:
        """Score each client's model on its "train", "validation" or "test" rows."""
        shapes: Shapes = {"loss": (), "score": (), "counts": ()}
        answer = self._gather("evaluate", vars(models), shapes, kind=kind)
        for values in answer.values():  # liars report no scores
            values[~self.honest] = 0
        return Scores(**answer)

    def local_objective(self, models: Models) -> Array:
        """L_i, as it stands in the GTVMin objective."""
        return self._gather("local_objective", vars(models), {"value": ()})["value"]

    def steepness(self) -> tuple[Array, Array]:
        """Each client's loss and squared gradient norm at the shared starting point."""
        answer = self._gather("steepness", {}, {"value": (), "slope": ()})
        return answer["value"], answer["slope"]

    def represent(self, spec: Payload | None = None) -> Array:
        return self._gather("represent", {"private": self.initial().private}, {"vectors": (-1,)}, spec=spec)[
            "vectors"
        ]

    def local_pass(
        self, models: Models, anchor: Array, strength: Array, first: int, passes: int = 1
    ) -> Models:
        """Each client runs `Losses.proximal` for rounds `first`, `first` + 1, ... on a vector sent to it."""
        each = {**vars(models), "anchor": anchor, "strength": strength}
        shapes = {name: array.shape[1:] for name, array in vars(models).items()}
        return Models(**self._gather("local_pass", each, shapes, anchor.nbytes, first=first, count=passes))

    def candidate_losses(self, table: Array, picks: Array, private: Array) -> Array:
        """(n, c): each client's loss on its own rows under the vectors `table[picks[i]]`."""
        federation = self.federation
        shapes = {"losses": picks.shape[1:]}
        requests = self.table_requests(table, picks, private)
        replies = federation.ask(
            "score_candidates", lambda node: requests[node][1], federation.per_client(shapes)
        )
        self.ledger.record(picks.size * (table[0].nbytes + 8), federation.wire_bytes)
        return federation.stack(replies, shapes)["losses"]

    def table_requests(self, table: Array, picks: Array, private: Array) -> dict[int, tuple[Array, Payload]]:
        """For each node, which rows of `table` its clients pick, and a request that holds only those."""
        requests = {}
        for node, members in self.federation.members.items():
            needed = np.zeros(len(table), bool)
            needed[picks[members]] = True
            local_picks = (np.cumsum(needed, dtype=np.int32) - 1)[picks[members]]
            request = {"table": table[needed], "picks": local_picks, "private": private[members]}
            requests[node] = np.flatnonzero(needed), {"scope": vars(self.scope), **request}
        return requests

    def export(self, models: Models) -> list[bytes] | None:
        """What the clients' predictions need besides their vectors; empty for a lost client."""
        if self.learner.parametric:
            return None
        federation, exported = self.federation, [b""] * self.n_clients
        scope = {"scope": vars(self.scope)}

        def sound(node: int, reply: Payload) -> bool:
            items = reply.get("exported")
            whole = isinstance(items, list) and len(items) == len(federation.members[node])
            return whole and all(isinstance(item, np.ndarray) for item in reply["exported"])

        for node, reply in federation.ask(
            "export", lambda node: scope | federation.rows_for(node, vars(models)), sound=sound
        ).items():
            for client, item in zip(federation.members[node], reply["exported"], strict=True):
                exported[client] = item.tobytes()
        return exported

    def _gather(
        self, operation: str, each: dict[str, Array], shapes: Shapes, sent: int = 0, **common: Any
    ) -> Payload:
        return self.federation.gather(operation, each, shapes, sent, scope=vars(self.scope), **common)


def solver_for(plan: Plan, learner: Learner) -> Solver:
    return (tolerant_solver if plan.conditions else choose_solver)(plan.solver, learner, plan.penalty)


def brief_nodes(federation: Federation, encoding: Encoding, schema: Schema) -> None:
    setup = {
        "encoding": encoding.to_dict(),
        "schema": vars(schema),
        "mean_count": federation.roster.counts.mean(),
        "n_clients": len(federation.roster.ids),
        "version": next(_versions),
    }
    federation.tell("set_up", lambda node: {**setup, "positions": federation.members[node]})


def _with_moments(federation: Federation, schema: Schema) -> Schema:
    width = int(np.prod(schema.feature_shape))
    shapes = {"first": (width,), "second": (width, width)}
    replies = federation.ask("feature_sums", lambda node: {}, lambda node: shapes).values()
    mean, second = (sum(reply[name] for reply in replies) / federation.roster.counts.sum() for name in shapes)
    return replace(
        schema, feature_mean=mean.tolist(), feature_covariance=(second - np.outer(mean, mean)).tolist()
    )
