"""A client that joins after training. The others keep their models, so it solves only for its own."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedgtv.arrays import Array
from fedgtv.config.options import Options, Plan
from fedgtv.data import Rows
from fedgtv.errors import InputError
from fedgtv.evaluation.results import Results
from fedgtv.graphs.domain import Attributes, DomainRule
from fedgtv.graphs.learned import Learned
from fedgtv.models.base import Learner, Losses, Shard
from fedgtv.results.predictions import Predictor
from fedgtv.solvers.penalties import Penalty, Squared

MOST_CANDIDATES = 2000
CONVEX_PASSES, OTHER_PASSES = 2000, 20
SETTLED = 1e-9


@dataclass(frozen=True)
class Newcomer:
    """`neighbours` maps client ids to edge weights. `parameters` is None for a model without any."""

    neighbours: dict[Any, float]
    cluster: int | None
    parameters: Array | None
    _predictor: Predictor = field(repr=False)

    def predict(self, X: Any) -> Array:
        return self._predictor.predict(X)


def join(
    results: Results,
    learner: Learner,
    plan: Plan | None,
    scenario: dict[str, Any],
    X: Any,
    y: Any,
    attributes: Mapping[str, Any] | None,
    client_id: Any,
) -> Newcomer:
    if (X is None) != (y is None) or (X is None and attributes is None):
        raise InputError("a new client needs rows, as both X and y, or attributes")
    plan = plan or _saved_plan(scenario)
    losses = _losses(results, learner, plan, X, y, client_id)
    parameters = results.arrays["parameters"]
    if attributes is None:
        neighbours = _best_fitting(results, losses, (plan.learned or Learned()).degree(len(parameters)))
        weights = np.full(len(neighbours), results.graph.data.mean() if results.graph.nnz else 1.0)
    else:
        rule = plan.rule if isinstance(plan.rule, DomainRule) else Attributes(tuple(attributes))
        neighbours, weights = rule.link_newcomer(results.attributes, attributes)
        if not len(neighbours):
            raise InputError("no client is near enough to these attributes to be a neighbour")
    losses.private = results.arrays["private"][neighbours[:1]].copy()
    w = _solve(learner, losses, plan.penalty, parameters[neighbours], results.summary["alpha"], weights)
    labels, exported = results.columns.get("cluster"), losses.export(w[None])
    return Newcomer(
        {results.ids[client]: float(weight) for client, weight in zip(neighbours, weights, strict=True)},
        None if labels is None else int(np.bincount(labels[neighbours], weights).argmax()),
        w if learner.parametric else None,
        Predictor(learner, results.encoding, w, losses.private[0], exported[0] if exported else None),
    )


def _saved_plan(scenario: dict[str, Any]) -> Plan:
    """The options that matter here, from a run folder, which must not make us import anything."""
    if any(mark in str(scenario["penalty"]).replace("': ", "") for mark in ":<"):
        raise InputError("a client can join a run with a custom penalty only in the process that trained it")
    graph = scenario["graph"]
    start = graph.get("start", graph) if isinstance(graph, dict) else graph
    domain = (start.get("name") if isinstance(start, dict) else start) in ("coordinates", "attributes")
    kept = {"penalty": scenario["penalty"], "weight_by_rows": scenario["weight_by_rows"]}
    return Plan(Options(graph=start if domain else "learned", **kept))


def _losses(results: Results, learner: Learner, plan: Plan, X: Any, y: Any, client_id: Any) -> Losses:
    encoding = results.encoding
    if X is None:
        X, y = np.empty((0, *encoding.feature_shape)), np.empty(0, int if encoding.classes else float)
    else:
        X, y = encoding.features(X), encoding.targets(y)
    if len(X) != len(y):
        raise InputError(f"X has {len(X)} rows, but y has {len(y)}")
    if encoding.classes and (y < 0).any():
        raise InputError(f"row {np.argmax(y < 0)} of y has a label that training never saw")
    weight = len(y) / results.columns["rows"].mean() if plan.options.weight_by_rows else 1.0
    shard = Shard(
        Rows(X, y, np.array([len(y)])), np.array([weight]), np.array([len(results.ids)]), [client_id]
    )
    losses = learner.losses(shard)
    losses.private = results.arrays["private"].mean(axis=0, keepdims=True)
    return losses


def _best_fitting(results: Results, losses: Losses, count: int) -> Array:
    if not len(losses.shard.rows.y):
        raise InputError("X has no rows; give some, or give attributes")
    random = np.random.default_rng(results.schema.seed)
    candidates = random.permutation(len(results.ids))[:MOST_CANDIDATES]
    fits = losses.candidate_losses(results.arrays["parameters"], candidates[None])[0]
    return candidates[np.argsort(fits, kind="stable")[:count]]


def _solve(
    learner: Learner, losses: Losses, penalty: Penalty, others: Array, alpha: float, weights: Array
) -> Array:
    """argmin L(w) + alpha sum_j weights_j phi(w - others_j), by proximal or else primal-dual steps."""
    w = mean = (weights @ others / weights.sum())[None]
    duals, last = np.zeros(others.shape), w
    for number in range(1, 1 + (CONVEX_PASSES if learner.convex else OTHER_PASSES)):
        anchor, strength, before = mean, 2 * alpha * weights.sum(), duals
        if alpha and not isinstance(penalty, Squared):
            duals = penalty.dual_prox(duals + 2 * w - last - others, alpha * weights, 1.0)
            anchor, strength = w - duals.mean(axis=0), len(others)
        w, last = losses.proximal(anchor, np.array([float(strength)]), w, number), w
        if max(np.abs(w - last).max(), np.abs(duals - before).max()) <= SETTLED * np.abs(w).max():
            break
    return w[0]
