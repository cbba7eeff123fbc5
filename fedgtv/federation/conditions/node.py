"""A node's side of simulated conditions: what becomes of the vectors that its clients send."""

from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import numpy as np

from fedgtv.arrays import Array
from fedgtv.config.conditions import Conditions
from fedgtv.federation.conditions.attacks import Attackers
from fedgtv.federation.conditions.compression import compress
from fedgtv.federation.conditions.faulty_round import faulty_round
from fedgtv.federation.local import LocalClients, LocalModels
from fedgtv.federation.node import Node, Turn
from fedgtv.federation.scope import Scope
from fedgtv.models.base import Learner, Shard
from fedgtv.solvers.base import Scalars, Solver, State
from fedgtv.solvers.problem import Problem


class FaultyNode(Node):
    @property
    def conditions(self) -> Conditions:
        assert self.plan.conditions is not None
        return self.plan.conditions

    def local_clients(self, scope: Scope, among: Array | None, turn: Turn | None) -> LocalClients:
        clients = super().local_clients(scope, among, turn)
        if not self.conditions.has_liars:
            return clients
        build = partial(self._attackers, clients.learner, clients.losses.shard)
        attackers = self.memo("attackers", (scope, None if among is None else among.tobytes()), build)
        known: dict[str, Any] = {field.name: getattr(clients, field.name) for field in fields(clients)}
        return _SomeHostile(**known, attackers=attackers)

    def given_out(self, vectors: Array, clients: LocalClients, time: int) -> Array:
        return clients.attackers.sent(vectors, time) if isinstance(clients, _SomeHostile) else vectors

    def delivered(self, vectors: Array, name: str, clients: LocalClients, models: LocalModels) -> Array:
        """The copies that this takes are kept with the models, so that checkpoints hold them."""
        conditions, state = self.conditions, models.state
        if not (conditions.staleness or conditions.compresses):
            return vectors
        earlier = state.get(f"$sends {name}", np.zeros(len(vectors), int))
        state[f"$sends {name}"] = earlier + 1
        if conditions.staleness:
            shape, each = (len(vectors), conditions.staleness + 1, vectors.shape[1]), np.arange(len(vectors))
            recent = state.setdefault(f"$recent {name}", np.zeros(shape, vectors.dtype))
            recent[each, earlier % shape[1]] = vectors
            delays = conditions.delays(self.schema.seed, clients.positions, clients.round)
            vectors = recent[each, np.maximum(earlier - delays, 0) % shape[1]]
        if conditions.compresses:  # what travels is the difference from the coordinator's copy
            held = state.setdefault(f"$held {name}", np.zeros_like(vectors))
            held += compress(vectors - held, conditions.kept(held.shape[1]), conditions.bits)
            vectors = held.copy()
        return vectors

    def solver_round(
        self, solver: Solver, problem: Problem, state: State, outsiders: Array, order: Scalars
    ) -> dict[str, float]:
        if not (saved := self.saved["problem"])["has_edges"]:
            return super().solver_round(solver, problem, state, outsiders, order)
        attackers = problem.memo(
            "attackers", None, lambda: self._attackers(problem.learner, problem.losses.shard)
        )
        return faulty_round(solver, problem, state, outsiders, order, attackers, saved["began"])

    def _attackers(self, learner: Learner, shard: Shard) -> Attackers:
        return Attackers(self.conditions, self.schema.seed, self.saved["setup"]["n_clients"], learner, shard)


@dataclass
class _SomeHostile(LocalClients):
    attackers: Attackers

    def reported_losses(self, W: Array) -> tuple[Array, Array]:
        """An attacker tilts its loss until the vector that it would send is the minimiser."""
        values, gradients = super().reported_losses(W)
        claimed = self.attackers.sent(np.tile(self.learner.initial(), (len(W), 1)), 0)
        tilt = self.attackers.lying[:, None] * self.losses.gradient(claimed)
        return values - np.einsum("ij,ij->i", tilt, W), gradients - tilt
