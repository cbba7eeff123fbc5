"""`Clients`: all that a method can have the federation do."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from fedgtv.arrays import Array
from fedgtv.config.options import is_word
from fedgtv.config.units import is_unit_free
from fedgtv.errors import InputError
from fedgtv.federation import rounds as gtvmin_rounds
from fedgtv.federation.calls import Traffic, call
from fedgtv.federation.fetching import Fetched, fetch
from fedgtv.federation.handles import Models, everyone_gets
from fedgtv.federation.hosting import rehost
from fedgtv.federation.messages import Payload
from fedgtv.federation.node import Turn
from fedgtv.federation.operation import Lookup, Operation
from fedgtv.federation.operations import CandidateLosses, Evaluate, Represent
from fedgtv.federation.replies import Reply
from fedgtv.federation.requests import Assign, AssignLeading, Copy
from fedgtv.federation.resuming import Loop, repeat
from fedgtv.federation.rounds import Solution, Task
from fedgtv.federation.scaling import Restore
from fedgtv.federation.views import View
from fedgtv.graphs.choice import as_representation
from fedgtv.solvers.base import Solver
from fedgtv.solvers.choice import choose_solver
from fedgtv.solvers.weights import checked_client_weights, checked_penalty_weights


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
class Clients(View):
    """The federation as a method sees it. Models stay on the nodes, and the method holds handles to them.

    `run`, `evaluate`, `fetch`, `represent` and `candidate_losses` take one round trip each. `new_models`,
    `copy` and `assign` ride on the next one. Arrays with a row for each client follow ``roster.ids``.

    Attributes
    ----------
    plan : Plan
        The run's checked options; ``plan.options`` has them as they were given.
    schema : Schema
        The task, the number of classes, the shape of a row and the run's seed.
    encoding : Encoding
        How the user's columns and labels became the rows that models see.

    Examples
    --------
    Federated averaging:

    >>> models = clients.new_models()
    >>> for _ in clients.rounds(100, models):
    ...     clients.assign(models, clients.run(LocalTraining(), models)["parameters"])
    """

    # Models.

    def new_models(self) -> Models:
        """A model for each client, all at the initial parameters."""
        return self.shared.handles.new(self.scope, everyone_gets(self.learner.initial(), self.n_clients))

    def copy(self, models: Models) -> Models:
        """New models with the same parameters and personal state."""
        copied = self.shared.handles.new(models.scope, models.assigned)
        copied.changes, copied.owed_bytes = models.changes, models.owed_bytes
        self.federation.tell(lambda node: Copy(models.scope, models.key, copied.key))
        return copied

    def load(self, parameters: Array, personal: Array) -> Models:
        """Models as `fetch_whole` gave them, such as those of a finished run."""
        stored = {"parameters": parameters, "personal": personal, "state": {}}
        dump = {"$models": stored, "scope": vars(self.scope), "assigned": None, "owed_bytes": 0}
        return self.shared.handles.load(self.new_models(), dump)

    def restored(self, models: Models) -> Models:
        """`models`, or if they were trained in a `standardised` view, a copy in the encoded rows' units."""
        if not models.scope.standardised:
            return models
        copied = self.shared.handles.new(replace(models.scope, standardised=False, centred=True))
        copied.changes = 1
        self.federation.tell(lambda node: Restore(models.scope, models.key, copied.key))
        return copied

    def assign(self, models: Models, parameters: ArrayLike, picks: ArrayLike | None = None) -> None:
        """Set the clients' parameters. A client downloads its own when it next takes part.

        Parameters
        ----------
        models : Models
        parameters : array of shape (size,), (clients, size) or (rows, size)
            One vector for all, one for each client, or with `picks` a table.
        picks : array of int, of shape (clients,), optional
            The row of the table that each client gets.
        """
        table, n = np.array(parameters, ndmin=2), self.n_clients
        if picks is None:
            picks = np.arange(n) if len(table) == n else np.zeros(n * (len(table) == 1), np.int8)
        given, size = Lookup(table, np.array(picks)), self.learner.size
        if table.shape[1:] != (size,) or given.picks.shape != (n,):
            raise InputError(f"assign takes {size:,} parameters for all or for each of {n:,} clients")
        members = self.federation.members
        self.federation.tell(lambda node: Assign(self.scope, models.key, **vars(given.of(members[node]))))
        models.note_change(self.scope, given)
        models.owed_bytes, self.shared.latest = self.learner.initial().nbytes, models

    def assign_leading(self, models: Models, parameters: Array) -> None:
        """Give every client these as its first parameters, such as a network's body. It keeps the rest."""
        given = np.array(parameters)
        if given.ndim != 1 or len(given) > self.learner.size:
            raise InputError(f"assign_leading takes one vector of at most {self.learner.size:,} parameters")
        self.federation.tell(lambda node: AssignLeading(self.scope, models.key, given))
        models.note_change(self.scope)
        models.owed_bytes, self.shared.latest = given.nbytes, models

    def fetch(self, models: Models) -> Array:
        """The parameters, of shape (clients, size). A lost client has the initial ones."""
        return models.assigned.picked if models.assigned else self.fetch_whole(models, False).parameters

    def fetch_whole(
        self, models: Models, personal: bool = True, measuring: Sequence[Operation] = ()
    ) -> Fetched:
        """The parameters and, with `personal`, all else that the clients' predictions need.

        The operations in `measuring` share the round trip, so that `measure` then needs none for them.
        """
        view = self.like(models)
        with self.shared.early.riding(self.federation, measuring, view.scope, models, self.scored):
            fetched = fetch(self.federation, view.learner, models, personal)
        self.history.record(fetched.parameters.nbytes)
        return fetched

    # Rounds.

    def rounds(
        self,
        limit: int,
        models: Models | None = None,
        state: dict[str, Any] | None = None,
        *,
        everyone: bool = False,
    ) -> Generator[int, None, None]:
        """Count a method's rounds from 1. Participation, curves, callbacks and checkpoints happen here.

        Inside the loop, `run` reaches only the clients that take part in the round, and a round in which
        none does is skipped. Outside any loop it waits for every client.

        Parameters
        ----------
        limit : int
            The most rounds. A callback or the tuner may end the loop earlier.
        models : Models, optional
            What the curve scores after a round; by default the models last run on or assigned to.
        state : dict, optional
            All else that the loop carries from round to round: numbers, arrays and handles. With it, even an
            empty one, an interrupted run resumes in mid-loop. Without it, the loop starts again.
        everyone : bool, default=False
            Whether each round waits until every client's message has arrived whole, as exact sums need.
        """
        shared, outer, observer = self.shared, self.shared.turn, self.observer
        if observer:
            observer.begin()
        loop = Loop(
            shared.handles, limit, models, state if self.scope.fold is None and outer is None else None
        )
        try:
            for number in range(loop.resume() + 1, limit + 1):
                if observer and observer.stopped:
                    break
                shared.turn = Turn(number, everyone)
                heard = self._attendance(shared.turn)[0]
                if everyone or heard.all() or self.counts[heard].any():
                    yield number
                else:
                    self.history.record(0)
                shared.turn = outer
                if self._ends_after(number, models or shared.latest):
                    break
                loop.save_if_due(number)
        finally:
            shared.turn = outer

    def run(self, operation: Operation, models: Models | None = None, *, among: Array | None = None) -> Reply:
        """One round trip: run `operation` on the nodes, and combine their replies.

        Parameters
        ----------
        operation : Operation
        models : Models, optional
            What it works on; by default initial models that are then dropped.
        among : array of bool, of shape (clients,), optional
            The clients to ask, of those that take part. If that leaves none, the reply is empty.

        Returns
        -------
        Reply
            A dict of the combined arrays. Its attribute `heard` marks the clients that took part.
        """
        turn, own = self.shared.turn, models or self.new_models()
        heard, sending = (mask if among is None else mask & among for mask in self._attendance(turn))
        own.note_change(self.scope)
        reply, traffic = call(self.federation, operation, self.scope, own.key, heard, turn)
        owed, own.owed_bytes = np.sum(own.owed_bytes * sending), own.owed_bytes * ~sending
        self._record(traffic, int(owed), sending, turn)
        self.shared.latest = models or self.shared.latest
        return reply

    def solve(
        self,
        models: Models,
        graph: sparse.csr_array,
        alpha: float,
        *,
        penalty_weights: Array | None = None,
        client_weights: Array | None = None,
        tol: float | None = None,
        max_rounds: int | None = None,
        final: bool = False,
    ) -> Solution:
        """Take `models` to the GTVMin solution on `graph`, with the run's penalty and solver.

        Parameters
        ----------
        models : Models
            The start, which becomes the solution.
        graph : sparse matrix of shape (clients, clients)
            Symmetric, with positive weights and an empty diagonal.
        alpha : float
        penalty_weights : array of shape (size,) or (size, size), optional
            M in the penalty, positive definite. By default those given to the run, or ones.
        client_weights : array of shape (clients,), optional
            A factor on each client's loss. By default those given to the run, or ones.
        tol : float, optional
            By default the run's.
        max_rounds : int, optional
            By default the solver's.
        final : bool, default=False
            Whether this is the run's last solve, which a resumed run may take further.
        """
        coupling = sparse.csr_array(graph * alpha if alpha else graph.shape)
        solver, limit = self._solver_and_limit(bool(coupling.nnz), max_rounds, final)
        penalty_weights, client_weights = self.weights(penalty_weights, client_weights)
        if self.observer:
            self.observer.begin()
        task = Task(
            solver,
            coupling,
            self.scope,
            models,
            self.learner,
            self.plan.options.tol if tol is None else tol,
            limit,
            final,
            edge_bytes=self._edge_bytes,
            after_round=lambda: self._ends_after(None, models),
            fetch=lambda: self.fetch(models),
            penalty=self.plan.penalty,
            penalty_weights=penalty_weights,
            client_weights=client_weights,
            all_honest=bool(self.scored.all()),
        )
        models.owed_bytes, self.shared.latest = 0, models
        return gtvmin_rounds.solve(self.federation, task)

    def weights(self, penalty_weights: Any = None, client_weights: Any = None) -> tuple[Any, Any]:
        """The checked weights that `solve` would use, each None where it is all ones."""
        options = self.plan.options
        if penalty_weights is None and not is_word(options.penalty_weights, "auto"):
            penalty_weights = options.penalty_weights
        if client_weights is None and not is_word(options.client_weights, "auto"):
            client_weights = options.client_weights
        return (
            checked_penalty_weights(penalty_weights, self.learner),
            checked_client_weights(client_weights, self.roster.ids),
        )

    def place_for(self, graph: sparse.csr_array | None) -> None:
        """Move clients between nodes, where a simulation allows it, so that few edges of `graph` cross."""
        rehost(self.shared.handles, graph, self.encoding, self.schema)

    @property
    def solver(self) -> Solver:
        """What `solve` uses. Raises `InputError` if the run's solver does not suit the model."""
        return choose_solver(self.plan.solver, self.learner, self.plan.penalty)

    # Measurements.

    def measure(self, operation: Operation, models: Models, *, counted: bool = True) -> Reply:
        """Run an operation that scores `models` and leaves them alone. No simulated condition delays it."""
        federation, scope = self.federation, self.like(models).scope
        early = self.shared.early.take(federation, operation, scope, models)
        reply, traffic = early or call(federation, operation, scope, models.key, self.scored, None)
        if counted:
            self.history.record(traffic.other_bytes * self.n_clients)
        return reply

    def evaluate(self, models: Models, rows: str) -> Scores:
        """Score each client's model on its "train", "validation" or "test" rows."""
        if rows not in ("train", "test", *["validation"] * (self.scope.fold is not None)):
            raise InputError(f'rows must be "train", "test" or, without a fold, "validation"; not {rows!r}')
        return Scores(**self.measure(Evaluate(rows), models))

    def represent(self, settings: Payload | None = None) -> Array:
        """A vector for each client: the run's representation, or the built-in one that `settings` names."""
        chosen = (
            self.plan.representation_for(self.schema) if settings is None else as_representation(settings)
        )
        rule = self.plan.rule if self.plan.rule.uses_rows else None
        view = replace(self, scope=replace(self.scope, standardised=False, centred=True))
        view = view.standardised() if is_unit_free(rule, chosen) else view
        return chosen.points(view.run(Represent(settings))["vectors"], self.schema)

    def candidate_losses(self, table: Array, picks: Array, models: Models | None = None) -> Array:
        """(clients, c): client i's loss under each of ``table[picks[i]]``."""
        return self.run(CandidateLosses(Lookup(table, picks)), models)["losses"]

    # Keeping work.

    def checkpointed(self, name: str, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """The dict that `compute` gives, from a checkpoint if an earlier attempt at the run got this far.

        It may hold numbers, texts, arrays and handles, and must hold every handle that `compute` changes.
        """
        return self.repeat(name, {}, lambda _: {**compute(), "done": True})

    def repeat(
        self, name: str, state: dict[str, Any], advance: Callable[[dict[str, Any]], dict[str, Any]]
    ) -> dict[str, Any]:
        """Apply `advance` to `state` until that has a true "done", with checkpoints on the way."""
        return repeat(self.shared.handles, name, state, advance)

    def once(self, name: str, compute: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        """Like `checkpointed`, for work that all of a method's trials on the same rows share.

        `name` must tell apart whatever the work depends on. Copy a handle in the result before changing it.
        """
        key, view = f"{self.scope.fold} {name}", replace(self, stop_after=None)
        if key not in self.shared.memo:
            tuning = self.scope.fold is not None  # the tuner's own checkpoints hold the memo
            self.shared.memo[key] = (
                compute(view) if tuning else self.checkpointed("once", lambda: compute(view))
            )
        return self.shared.memo[key]

    # Simulated conditions and privacy override what follows.

    def objection(self, method: Any) -> str | None:
        """Why `method` cannot run here, as the end of a sentence."""
        return None

    def guarantee(self) -> dict[str, Any] | None:
        """The run's privacy guarantee, if it has one."""
        return None

    def _attendance(self, turn: Turn | None) -> tuple[Array, Array]:
        """Masks of the clients that are heard, and of those that send, whether or not it arrives."""
        everyone = np.ones(self.n_clients, bool)
        return everyone, everyone

    def _record(self, traffic: Traffic, owed: int, sending: Array, turn: Turn | None) -> None:
        each = traffic.other_bytes + sum(length * size for length, size in traffic.vectors)
        self.history.record(owed + each * int(sending.sum()))

    def _solver_and_limit(self, has_edges: bool, max_rounds: int | None, final: bool) -> tuple[Solver, int]:
        solver = choose_solver(self.plan.solver, self.learner, self.plan.penalty)
        return solver, max_rounds or solver.default_rounds

    def _edge_bytes(self, coupling: sparse.csr_array, number: int, began: int) -> int:
        return int(coupling.nnz * self.learner.initial().nbytes)

    def _ends_after(self, number: int | None, models: Models | None) -> bool:
        """`number` is None in a solve, which the tuner does not cut short."""
        if models is None:
            return False
        if self.observer and self.observed:
            self.observer.after_round(models)
        if self.observer and self.observer.stopped:
            return True
        return bool(number and self.stop_after and self.stop_after(number, models))
