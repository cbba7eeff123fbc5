"""All that a node does in a private run. It refuses any other request.

Rows reach a reply only through `release`, which keeps count. The rest is public, or computed from releases.
"""

from dataclasses import dataclass, replace

import numpy as np

from fedgtv.arrays import Array
from fedgtv.config.privacy.budget import Budget
from fedgtv.config.privacy.coverage import uncovered
from fedgtv.data.rows import Rows
from fedgtv.federation import requests, rounds
from fedgtv.federation.messages import Payload
from fedgtv.federation.node import Node, Request
from fedgtv.federation.operation import Apply
from fedgtv.federation.operations import Evaluate, Represent
from fedgtv.federation.privacy.declared import declared_encoding
from fedgtv.federation.privacy.redaction import discreet
from fedgtv.federation.privacy.releases import PerRow, add_noise, clipped_means
from fedgtv.federation.privacy.surrogate import Surrogate
from fedgtv.federation.replies import Each
from fedgtv.federation.roster import Roster
from fedgtv.federation.scope import Scope
from fedgtv.models.base import Learner, Losses

# These touch only models and `Node.losses`, which here is a surrogate without rows.
WITHOUT_ROWS = (
    *(requests.Assign, requests.Copy, requests.Release, requests.Fetch),
    *rounds.SOLVE_REQUESTS,
)


@dataclass(frozen=True)
class Descend(Request, name="descend"):
    """Centre the surrogate on a noisy gradient step from `models`; at last, on the later steps' mean."""

    models: str

    unrepeatable = "privacy forbids drawing its noisy gradient again"

    def perform(self, node: Node) -> Payload:
        assert isinstance(node, PrivateNode)
        privacy, saved, W = node.budget.privacy, node.saved, node.models(self.models, Scope()).parameters

        def per_row(losses: Losses, owners: Array) -> Array:
            return losses.gradient(W[owners])

        gradients = node.release("gradient", node.shard.rows, per_row, privacy.clip, 2 * privacy.clip)
        saved["centres"] = W - privacy.step_size * gradients
        if (later := saved["spent"]["gradient"] - privacy.steps // 2) > 0:
            saved["mean_centres"] = (saved["centres"] + (later - 1) * saved.get("mean_centres", 0)) / later
        if saved["spent"]["gradient"] == privacy.steps:
            saved["centres"] = saved.pop("mean_centres")
        return {}


@dataclass(frozen=True)
class Spent(Request, name="spent"):
    def perform(self, node: Node) -> Payload:
        assert isinstance(node, PrivateNode)
        return {"counts": np.array([node.saved["spent"].get(kind, 0) for kind in node.budget.allowed])}


class PrivateNode(Node):
    """The node's own plan makes it private, whatever the coordinator asks."""

    @property
    def budget(self) -> Budget:
        assert self.plan.budget is not None
        return self.plan.budget

    def perform(self, request: Request) -> Payload:
        match request:
            case requests.Describe():
                return self._describe()
            case requests.Summarise():
                return {"summary": {"rows": 0}, "encoding": self._encoding()}
            case requests.SetUp():
                return self._set_up(request)
            case Apply():
                return self._apply(request)
        if type(request) not in (*WITHOUT_ROWS, Descend, Spent):
            raise uncovered(f"the operation {request.name!r}", "the node refuses it")
        return request.perform(self)

    def learner(self, scope: Scope) -> Learner:
        return Surrogate(self.model_learner, self.budget.privacy.step_size, self.saved.get("centres"))

    def losses(self, scope: Scope) -> Losses:
        def build() -> Losses:
            return self.learner(scope).losses(self._training_shard(Scope()))

        return self.memo("losses", self.saved["spent"].get("gradient"), build)

    def release(self, kind: str, rows: Rows, per_row: PerRow, clip: float, diameter: float) -> Array:
        """Each client's noisy mean of `per_row`. No two clipped vectors are over `diameter` apart."""
        counts, budget = self.saved["spent"], self.budget
        if counts.get(kind, 0) >= budget.allowed[kind]:
            raise uncovered(f"another {kind}", f"the budget allows each client {budget.allowed[kind]}")
        counts[kind] = counts.get(kind, 0) + 1
        with discreet(f"computing a {kind}"):
            means = clipped_means(rows, self.model_learner, self.schema.task != "regression", per_row, clip)
        return add_noise(means, rows.counts, diameter, budget.multipliers[kind])

    def _describe(self) -> Payload:
        """Without a digest of the rows, or the notes on reading them, which count and quote cells."""
        roster = replace(Roster.of(self.first_data), notes=[]).to_payload()
        movable = self.partition is not None
        return {"index": self.index, "movable": movable, "roster": roster, "fingerprint": "private"}

    def _encoding(self) -> Payload:
        model = self.plan.model
        return declared_encoding(
            self.first_data, self.budget.privacy, model.task if model else None
        ).to_dict()

    def _set_up(self, request: requests.SetUp) -> Payload:
        if "setup" in self.saved:
            raise uncovered("setting a node up twice", "start another run")
        replace(request, encoding=self._encoding()).perform(self)
        self.saved["spent"] = {}
        with discreet("encoding its rows"):
            self.rows("test", Scope())
        return {}

    def _apply(self, request: Apply) -> Payload:
        operation = request.operation
        if operation == Represent():
            released = self._represent()
        elif type(operation) is Evaluate:
            released = self._evaluate(self.models(request.models, Scope()).parameters, operation.rows)
        else:
            raise uncovered(f"the operation {type(operation).__name__!r}", "the node refuses it")
        places = slice(None) if request.among is None else request.among
        return {"parts": {name: Each(values[places]).part(np.empty(0)) for name, values in released.items()}}

    def _represent(self) -> dict[str, Array]:
        def per_row(losses: Losses, owners: Array) -> Array:
            return self.plan.representation_for(self.schema).compute(losses, self.model_learner, self.schema)

        clip = self.budget.privacy.clip
        return {"vectors": self.release("representation", self.shard.rows, per_row, clip, 2 * clip)}

    def _evaluate(self, W: Array, kind: str) -> dict[str, Array]:
        """One release gives both: the loss is the clipped squared error, or the share of wrong classes."""

        def per_row(losses: Losses, owners: Array) -> Array:
            return np.maximum(losses.evaluate(W[owners], losses.shard.rows)[1][:, None], 0)

        rows = self.rows("test", Scope()) if kind == "test" else self.shard.rows
        regression = self.schema.task == "regression"
        highest = self.budget.privacy.score_clip if regression else 1.0
        score = self.release("score", rows, per_row, highest, highest)[:, 0]
        return {"loss": score if regression else 1 - score, "score": score, "counts": rows.counts}
