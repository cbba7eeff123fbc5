"""The coordinator's side of a private run: noisy proximal gradient descent on the GTVMin objective."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from fedgtv.arrays import Array
from fedgtv.config.privacy import Privacy
from fedgtv.config.privacy.budget import Budget
from fedgtv.config.privacy.coverage import uncovered
from fedgtv.config.privacy.settings import UNIT
from fedgtv.data import Encoding
from fedgtv.errors import InputError
from fedgtv.federation.clients import Clients
from fedgtv.federation.coordinator import Federation
from fedgtv.federation.handles import Models
from fedgtv.federation.messages import Payload
from fedgtv.federation.privacy.node import Descend, Spent
from fedgtv.federation.privacy.surrogate import Surrogate
from fedgtv.federation.requests import Summarise
from fedgtv.federation.rounds import Solution
from fedgtv.models.base import Learner

STEP_TOL, STEP_ROUNDS = 1e-3, 30  # of the solve after each gradient but the last


def private_encoding(federation: Federation) -> Encoding:
    """The encoding that the user declared, which every node must agree on."""
    federation.roster = replace(federation.roster, notes=[])
    federation.history.checkpoints.folder = None  # a private run cannot be resumed
    replies = federation.ask(lambda node: Summarise(), sound=lambda node, reply: "encoding" in reply)
    first, *others = (reply["encoding"] for reply in replies.values())
    if any(other != first for other in others):
        raise InputError("the nodes' columns differ; under privacy all need the same names and kinds")
    if not federation.roster.counts.any():
        raise InputError("no client has a training row")
    return Encoding.from_dict(first)


def private_learner(learner: Learner, privacy: Privacy) -> Learner:
    if "gradient" not in learner.offers:
        raise uncovered("a model that is coupled through predictions", "use one with a gradient")
    return Surrogate(learner, privacy.step_size)


@dataclass(frozen=True)
class PrivateClients(Clients):
    @property
    def budget(self) -> Budget:
        assert self.plan.budget is not None
        return self.plan.budget

    def objection(self, method: Any) -> str | None:
        if not getattr(method, "supports_privacy", False):
            return "cannot run under privacy, which covers only methods that train by one `solve`"
        if any(getattr(method, name, None) is not None for name in ("graph", "alpha")):
            return "cannot have a graph or alpha of its own under privacy; give them to the run"
        self.plan.check_coupling_is_public()
        return super().objection(method)

    def with_class_shares(self, pseudo_counts: Any = None) -> "PrivateClients":
        """A client's class shares are a function of its rows that no release covers."""
        return self

    def place_for(self, graph: sparse.csr_array | None) -> None:
        """Clients stay with the node that counts their releases."""

    def represent(self, settings: Payload | None = None) -> Array:
        if settings is not None:
            raise uncovered("a graph rule's own representation", "use the run's")
        return self.once("representation", lambda _: {"vectors": super(PrivateClients, self).represent()})[
            "vectors"
        ]

    def solve(self, models: Models, graph: sparse.csr_array, alpha: float, **limits: Any) -> Solution:
        """Only the gradients cost privacy. The rounds between them spread what has been released."""
        rounds = 0
        for steps_left in reversed(range(self.budget.privacy.steps)):
            self.federation.tell(lambda node: Descend(models.key))
            own: Any = limits | (
                {"tol": STEP_TOL, "max_rounds": STEP_ROUNDS, "final": False} if steps_left else {}
            )
            solution = super().solve(models, graph, alpha, **own)
            rounds += solution.rounds
        return replace(solution, rounds=rounds)

    def guarantee(self) -> dict[str, Any]:
        """The guarantee for the releases that the nodes have counted."""
        budget = self.budget
        replies = self.federation.ask(lambda node: Spent(), lambda node: {"counts": (len(budget.allowed),)})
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
