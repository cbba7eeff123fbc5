"""A client that joins after training. The others keep their models, so it solves only for its own."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fedgtv.arrays import Array
from fedgtv.config.options import Options, Plan
from fedgtv.data import Rows
from fedgtv.errors import InputError
from fedgtv.evaluation.norms import PenaltyNorm
from fedgtv.evaluation.results import Results
from fedgtv.graphs.domain import Attributes, DomainRule
from fedgtv.graphs.learned import Learned
from fedgtv.methods.gtvmin.evidence.stored import StoredMixture
from fedgtv.methods.gtvmin.membership_graph import PLAUSIBLE
from fedgtv.models.base import Learner, Losses, Shard
from fedgtv.models.linear_losses import LinearLearner
from fedgtv.results.inference import memberships
from fedgtv.results.predictions import Predictor
from fedgtv.solvers.penalties import Penalty, Squared
from fedgtv.solvers.weighted import weighted
from fedgtv.solvers.weights import Metric

MOST_CANDIDATES = 2000
CONVEX_PASSES, OTHER_PASSES = 2000, 20
SETTLED = 1e-9


@dataclass(frozen=True)
class Newcomer:
    """A client that joined after training.

    Attributes
    ----------
    neighbours : dict
        The weight of its edge to each neighbour, by client id.
    cluster : int or None
    parameters : ndarray of shape (size,) or None
        None for a model that is coupled through its predictions.
    memberships : ndarray of shape (clusters,) or None
        Its probability of each column of `Run.memberships`.
    """

    neighbours: dict[Any, float]
    cluster: int | None
    parameters: Array | None
    _predictor: Predictor = field(repr=False)
    memberships: Array | None = None

    def predict(self, X: Any) -> Array:
        """Its predictions for the rows `X`, as labels or in the target's units."""
        return self._predictor.predict(X)

    def predict_proba(self, X: Any) -> Array:
        """(rows, classes): a classifier's probabilities for the rows `X`."""
        return self._predictor.probabilities(X)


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
    shard, stored = _shard(results, plan, X, y, client_id), StoredMixture.of(results)
    if attributes is None and not len(shard.rows.y):
        raise InputError("X has no rows; give some, or give attributes")
    chosen = results.summary.get("selection", {}).get("graph", "evidence")
    losses, parameters = learner.losses(shard), results.arrays["parameters"]
    losses.private = results.arrays["private"].mean(axis=0, keepdims=True)
    degree, shares = (plan.learned or Learned()).degree(len(parameters)), memberships(results)
    if stored and attributes is None and chosen != "rewired":
        w, components = stored.newcomer(learner, shard)
        neighbours, weights = _members(results, stored, components, degree)
        own = components if shares is stored.components else weights @ shares[neighbours] / weights.sum()
    else:
        neighbours, weights = _neighbours(results, plan, losses, attributes, degree)
        if stored and chosen == "evidence":  # there a client's edges weigh 1 in all
            weights = weights / weights.sum()
        losses.private = results.arrays["private"][neighbours[:1]].copy()
        w = _solve_weighted(results, learner, losses, plan.penalty, parameters[neighbours], weights)
        own = weights @ shares[neighbours] / weights.sum()
    labels, exported = results.columns.get("cluster"), losses.export(w[None])
    return Newcomer(
        {results.ids[client]: float(weight) for client, weight in zip(neighbours, weights, strict=True)},
        None if labels is None else int(np.bincount(labels[neighbours], weights).argmax()),
        w if learner.parametric else None,
        Predictor(learner, results.encoding, w, losses.private[0], exported[0] if exported else None),
        own,
    )


def _neighbours(
    results: Results, plan: Plan, losses: Losses, attributes: Mapping[str, Any] | None, degree: int
) -> tuple[Array, Array]:
    if attributes is None:
        candidates = np.random.default_rng(results.schema.seed).permutation(len(results.ids))[
            :MOST_CANDIDATES
        ]
        fits = losses.candidate_losses(results.arrays["parameters"], candidates[None])[0]
        neighbours = candidates[np.argsort(fits, kind="stable")[:degree]]
        return neighbours, np.full(len(neighbours), results.graph.data.mean() if results.graph.nnz else 1.0)
    rule = plan.rule if isinstance(plan.rule, DomainRule) else Attributes(tuple(attributes))
    neighbours, weights = rule.link_newcomer(results.attributes, attributes)
    if not len(neighbours):
        raise InputError("no client is near enough to these attributes to be a neighbour")
    return neighbours, weights


def _members(results: Results, stored: StoredMixture, components: Array, degree: int) -> tuple[Array, Array]:
    """The surest members of each plausible component, weighted by its probability."""
    known = stored.components * (~results.arrays["unlike"] & (results.columns["rows"] > 0))[:, None]
    weights, labels = np.zeros(len(known)), known.argmax(axis=1)
    for component in np.flatnonzero(components >= PLAUSIBLE * components.max()):
        count = min(degree, max(int((labels == component).sum()), 1))
        weights[np.argsort(-known[:, component], kind="stable")[:count]] += components[component] / count
    return np.flatnonzero(weights), weights[weights > 0]


def _saved_plan(scenario: dict[str, Any]) -> Plan:
    """The options that matter here, from a run folder, which must not make us import anything."""
    if any(mark in str(scenario["penalty"]).replace("': ", "") for mark in ":<"):
        raise InputError("a client can join a run with a custom penalty only in the process that trained it")
    graph = scenario["graph"]
    start = graph.get("start", graph) if isinstance(graph, dict) else graph
    domain = (start.get("name") if isinstance(start, dict) else start) in ("coordinates", "attributes")
    kept = {"penalty": scenario["penalty"], "weight_by_rows": scenario["weight_by_rows"]}
    learned = isinstance(graph, dict) and graph.get("name") == "learned"
    neighbours = graph.get("neighbours") if learned else None
    if learned or not domain:
        start = Learned(start=start if domain else None, neighbours=neighbours)
    return Plan(Options(graph=start, **kept))


def _shard(results: Results, plan: Plan, X: Any, y: Any, client_id: Any) -> Shard:
    encoding = results.encoding
    if X is None:
        X, y = np.empty((0, *encoding.feature_shape)), np.empty(0, int if encoding.classes else float)
    else:
        X, y = encoding.features(X), encoding.targets(y)
    if X.shape[0] != len(y):
        raise InputError(f"X has {X.shape[0]} rows, but y has {len(y)}")
    if encoding.classes and (y < 0).any():
        raise InputError(f"row {np.argmax(y < 0)} of y has a label that training never saw")
    weight = len(y) / results.columns["rows"].mean() if plan.options.weight_by_rows else 1.0
    if (others := results.arrays.get("client_weights")) is not None:
        # Learned weights follow the rows. Weighting the average leaves out clients that only listen.
        learned = results.summary.get("selection", {}).get("weights_follow_rows")
        weight *= len(y) * others @ others / (others @ results.columns["rows"]) if learned else others.mean()
    rows = Rows(X, y, np.array([len(y)]))
    return Shard(rows, np.array([weight]), np.array([len(results.ids)]), [client_id])


def _solve_weighted(
    results: Results, learner: Learner, losses: Losses, penalty: Penalty, others: Array, weights: Array
) -> Array:
    """In the coordinates in which the run's penalty has no weights."""
    alpha, norm = results.summary["alpha"], PenaltyNorm.of(results.arrays, results.schema)
    if norm.weights is None:
        return _solve(learner, losses, penalty, others, alpha, weights)
    if (scaling := norm.scaling) and isinstance(learner, LinearLearner):
        shard = replace(losses.shard, rows=scaling.rows(losses.shard.rows))
        losses, others = (
            learner.standardised(centred=bool(scaling.centres.any())).losses(shard),
            scaling.standardise(others),
        )
    metric = Metric(norm.weights)
    v = _solve(learner, weighted(losses, metric), penalty, metric.forward(others), alpha, weights)
    W = metric.backward(v[None])
    return (scaling.restore(W) if scaling else W)[0].astype(others.dtype)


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
