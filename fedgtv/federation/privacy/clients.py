"""The coordinator's side of a private run: noisy proximal gradient descent on the GTVMin objective."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from fedgtv.arrays import Array
from fedgtv.config.options import Plan
from fedgtv.config.privacy.budget import Budget
from fedgtv.config.privacy.coverage import uncovered
from fedgtv.config.privacy.settings import UNIT
from fedgtv.data import Encoding
from fedgtv.errors import InputError
from fedgtv.federation.clients import Trainer, brief_nodes, solver_for
from fedgtv.federation.coordinator import Federation
from fedgtv.federation.messages import Payload
from fedgtv.federation.privacy.surrogate import Surrogate
from fedgtv.federation.rounds import Models, Solution
from fedgtv.models.base import Schema
from fedgtv.models.choice import model_for

STEP_TOL, STEP_ROUNDS = 1e-3, 30  # of the solve after each gradient but the last


@dataclass(frozen=True, kw_only=True)
class PrivateTrainer(Trainer):
    budget: Budget

    @classmethod
    def set_up(cls, federation: Federation, plan: Plan) -> "PrivateTrainer":
        assert plan.budget is not None
        federation.roster = replace(federation.roster, notes=[])
        federation.ledger.checkpoints.folder = None  # a private run cannot be resumed
        replies = federation.ask("summarise", lambda node: {}, sound=lambda node, reply: "encoding" in reply)
        first, *others = (reply["encoding"] for reply in replies.values())
        if any(other != first for other in others):
            raise InputError("the nodes' columns differ; under privacy all need the same names and kinds")
        if not federation.roster.counts.any():
            raise InputError("no client has a training row")
        encoding = Encoding.from_dict(first)
        schema = Schema(encoding.task, encoding.n_classes, encoding.feature_shape, plan.options.seed)
        model = plan.model or model_for(schema)
        learner = model.prepare(schema)
        if "gradient" not in learner.offers:
            raise uncovered("a model that is coupled through predictions", "use one with a gradient")
        surrogate = Surrogate(learner, plan.budget.privacy.step_size)
        solver = solver_for(plan, surrogate)
        brief_nodes(federation, encoding, schema)
        return cls(federation, plan, encoding, schema, model, surrogate, solver, budget=plan.budget)

    def rehost(self, graph: sparse.csr_array) -> None:
        """Clients stay with the node that counts their releases."""

    def represent(self, spec: Payload | None = None) -> Array:
        if spec is not None:
            raise uncovered("a graph rule's own representation", "use the run's")
        return self._representations

    @cached_property
    def _representations(self) -> Array:
        return self.federation.gather("represent", {}, {"vectors": (-1,)})["vectors"]

    def solve(
        self, graph: sparse.csr_array, alpha: float, start: Models | None = None, **limits: Any
    ) -> Solution:
        """Only the gradients cost privacy. The rounds between them spread what has been released."""
        models, rounds = start or self.initial(), 0
        for steps_left in reversed(range(self.budget.privacy.steps)):
            self._descend(models.shared)
            own = {"tol": STEP_TOL, "max_rounds": STEP_ROUNDS} if steps_left else limits
            solution = super().solve(graph, alpha, models, **own)
            models, rounds = solution.models, rounds + solution.rounds
        return replace(solution, rounds=rounds)

    def _descend(self, shared: Array) -> None:
        self.federation.tell("descend", lambda node: self.federation.rows_for(node, {"shared": shared}))

    def account(self) -> dict[str, Any]:
        """The guarantee for the releases that the nodes have counted."""
        budget = self.budget
        replies = self.federation.ask(
            "spent", lambda node: {}, lambda node: {"counts": (len(budget.allowed),)}
        )
        counts = np.max([reply["counts"] for reply in replies.values()], axis=0).tolist()
        spent = {kind: count for kind, count in zip(budget.allowed, counts, strict=True) if count}
        return {
            "epsilon": budget.epsilon(spent),
            "delta": budget.privacy.delta,
            "unit": UNIT,
            "releases": [
                {"kind": kind, "count": count, "noise_multiplier": budget.multipliers[kind]}
                for kind, count in spent.items()
            ],
        }
