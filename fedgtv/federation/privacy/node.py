"""All that a node does in a private run. It refuses any other operation.

Rows reach a reply only through `_release`, which keeps count. The rest is public, or computed from releases.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from fedgtv.arrays import Array
from fedgtv.config.privacy.budget import Budget
from fedgtv.config.privacy.coverage import uncovered
from fedgtv.data.rows import Rows
from fedgtv.federation import steps
from fedgtv.federation.messages import Payload
from fedgtv.federation.node import Node, Scope, private_operation
from fedgtv.federation.privacy.declared import declared_encoding
from fedgtv.federation.privacy.redaction import discreet
from fedgtv.federation.privacy.releases import PerRow, add_noise, clipped_means
from fedgtv.federation.roster import Roster
from fedgtv.models.base import Losses


@private_operation
def describe(node: Node, budget: Budget) -> Payload:
    """Without a digest of the rows, or the notes on reading them, which count and quote cells."""
    roster = replace(Roster.of(node.first_data), notes=[]).to_payload()
    return {
        "index": node.index,
        "movable": node.partition is not None,
        "roster": roster,
        "fingerprint": "private",
    }


@private_operation
def summarise(node: Node, budget: Budget) -> Payload:
    return {"summary": {"rows": 0}, "encoding": _encoding(node, budget)}


@private_operation
def set_up(node: Node, budget: Budget, **setup: Payload) -> Payload:
    if "setup" in node.saved:
        raise uncovered("setting a node up twice", "start another run")
    node.saved = {"setup": {**setup, "encoding": _encoding(node, budget)}, "spent": {}}
    with discreet("encoding its rows"):
        node.rows("test", Scope())
    return {}


@private_operation
def represent(node: Node, budget: Budget) -> Payload:
    def per_row(losses: Losses, owners: Array) -> Array:
        return node.plan.representation.compute(losses, node.row_learner, node.schema)

    clip = budget.privacy.clip
    return {"vectors": _release(node, budget, "representation", node.shard.rows, per_row, clip, 2 * clip)}


@private_operation
def descend(node: Node, budget: Budget, shared: Array) -> Payload:
    """Centre the surrogate on a noisy gradient step from `shared`; at last, on the later steps' mean."""
    privacy, saved = budget.privacy, node.saved

    def per_row(losses: Losses, owners: Array) -> Array:
        return losses.gradient(shared[owners])

    gradients = _release(node, budget, "gradient", node.shard.rows, per_row, privacy.clip, 2 * privacy.clip)
    saved["centres"] = shared - privacy.step_size * gradients
    if (later := saved["spent"]["gradient"] - privacy.steps // 2) > 0:
        saved["mean_centres"] = (saved["centres"] + (later - 1) * saved.get("mean_centres", 0)) / later
    if saved["spent"]["gradient"] == privacy.steps:
        saved["centres"] = saved.pop("mean_centres")
    return {}


# The next three work on `node.losses`, which in a private run is a surrogate without rows.


@private_operation
def begin(node: Node, budget: Budget, **request: Any) -> Payload:
    return steps.begin(node, **request)


@private_operation
def step(node: Node, budget: Budget, **request: Any) -> Payload:
    return steps.step(node, **request)


@private_operation
def collect(node: Node, budget: Budget) -> Payload:
    return steps.collect(node)


@private_operation
def evaluate(node: Node, budget: Budget, scope: Scope, shared: Array, private: Array, kind: str) -> Payload:
    """One release gives both: the loss is the clipped squared error, or the share of wrong classes."""

    def per_row(losses: Losses, owners: Array) -> Array:
        return np.maximum(losses.evaluate(shared[owners], losses.shard.rows)[1][:, None], 0)

    rows = node.rows("test", Scope()) if kind == "test" else node.shard.rows
    regression = node.schema.task == "regression"
    highest = budget.privacy.score_clip if regression else 1.0
    score = _release(node, budget, "score", rows, per_row, highest, highest)[:, 0]
    return {"loss": score if regression else 1 - score, "score": score, "counts": rows.counts}


@private_operation
def spent(node: Node, budget: Budget) -> Payload:
    return {"counts": np.array([node.saved["spent"].get(kind, 0) for kind in budget.allowed])}


def _encoding(node: Node, budget: Budget) -> Payload:
    model = node.plan.model
    return declared_encoding(node.first_data, budget.privacy, model.task if model else None).to_dict()


def _release(
    node: Node, budget: Budget, kind: str, rows: Rows, per_row: PerRow, clip: float, diameter: float
) -> Array:
    """Each client's noisy mean of `per_row`. No two clipped vectors are over `diameter` apart."""
    counts = node.saved["spent"]
    if counts.get(kind, 0) >= budget.allowed[kind]:
        raise uncovered(f"another {kind}", f"the budget allows each client {budget.allowed[kind]}")
    counts[kind] = counts.get(kind, 0) + 1
    with discreet(f"computing a {kind}"):
        means = clipped_means(rows, node.row_learner, node.schema.task != "regression", per_row, clip)
    return add_noise(means, rows.counts, diameter, budget.multipliers[kind])
