"""The run's clusters: fair beside plain ones, each with a model trained through the federation."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from fedgtv.arrays import Array
from fedgtv.clustering import metrics
from fedgtv.clustering.clients import cluster_clients
from fedgtv.evaluation.limits import limits_of
from fedgtv.evaluation.scoring import client_scores, judged_rows, recovery
from fedgtv.federation.clients import Clients, Scores
from fedgtv.federation.handles import Models
from fedgtv.methods.base import Fit
from fedgtv.methods.pooling import label_means, pool, without_excluded


@dataclass(frozen=True)
class Clusters:
    """What clustering adds to each part of the results."""

    record: dict[str, Any] | None = None
    columns: dict[str, Array] = field(default_factory=dict)
    arrays: dict[str, Array] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def find_clusters(clients: Clients, fit: Fit, parameters: Array) -> Clusters:
    """A method's own clusters are the plain ones, unless the options ask for a clustering of another kind."""
    plan, groups, options = clients.plan, clients.roster.groups, clients.plan.options
    if (count := plan.n_clusters) is None:
        return Clusters()
    clients.history.phase = "clustering"
    clients = clients.standardised(keep_ridge=True)
    scaling = clients.learner.row_scaling
    parameters = scaling.standardise(parameters) if scaling else parameters
    parameters, notes = without_excluded(clients, parameters), []
    own = None if fit.clusters is None else np.unique(fit.clusters, return_inverse=True)[1]
    own_count = fit.n_clusters if own is None else int(own.max()) + 1
    if count == "auto" and own_count and (own_count == 1 or groups is None):
        count = own_count  # groups can split a cluster into several plain ones, which a method counts apart
        if plan.clustering and plan.clustering.min_size:
            count = max(1, min(own_count, len(parameters) // plan.clustering.min_size))
    embedding = parameters if options.embedding == "parameters" else clients.represent()
    as_asked = own is not None and not plan.clustering and embedding is parameters
    settled = as_asked and count == own_count and groups is None  # then only the coordinates are needed
    found = cluster_clients(
        embedding, groups, 1 if settled else count, estimator=plan.clustering, seed=clients.schema.seed
    )
    if own is not None and own_count and (settled or (as_asked and own_count == found.n_clusters)):
        labels = own if groups is None else found.labels
        found = replace(found, plain_labels=own, labels=labels, n_clusters=own_count)
    if plan.n_clusters == "auto":
        reason = "from the eigengap" if count == "auto" else "as many as the method told apart"
        if found.n_clusters == 1 and fit.summary.get("structure") == "continuum":
            reason = "since the clients differ by degrees; give n_clusters to divide them all the same"
        notes.append(f"Chose {found.n_clusters} cluster{'s' * (found.n_clusters > 1)}, {reason}.")
    centres, fair = _with_models(clients, fit.models, parameters, found.labels)
    record: dict[str, Any] = {
        "count": found.n_clusters,
        "fair": fair if groups is not None else None,
        "plain": fair,
    }
    if groups is not None:
        record["population_balance"] = metrics.population_balance(groups)
        if recovery(found.plain_labels, found.labels)["ari"] < 1:
            record["plain"] = _with_models(clients, fit.models, parameters, found.plain_labels)[1]
    return Clusters(
        record,
        {"cluster": found.labels, "plain_cluster": found.plain_labels},
        {
            "cluster_parameters": scaling.restore(centres) if scaling else centres,
            "coordinates": found.coordinates,
        },
        notes + [f"{note[0].upper()}{note[1:].removesuffix('.')}." for note in found.notes],
    )


def _with_models(
    clients: Clients, models: Models, parameters: Array, labels: Array
) -> tuple[Array, dict[str, Any]]:
    """A model for each cluster, and the figures of the clustering when every client uses its cluster's."""

    def train() -> dict[str, Any]:
        pooled, centres = clients.copy(models), label_means(parameters, labels, clients.counts)
        if clients.plan.privacy:  # the members' mean costs no further privacy
            clients.assign(pooled, centres, labels)
        else:
            rounds = None if clients.learner.convex else limits_of(clients).rounds
            centres = pool(
                clients, pooled, labels, centres, tol=max(clients.plan.options.tol, 1e-4), rounds=rounds
            )
        return {
            "centres": centres,
            "scores": vars(clients.evaluate(clients.restored(pooled), judged_rows(clients))),
        }

    roster, trained = clients.roster, clients.checkpointed("cluster models", train)
    scores = Scores(**trained["scores"])
    per_client = np.nan_to_num(client_scores(clients, scores))
    record = {
        "sizes": np.bincount(labels).tolist(),
        "score": scores.mean(per_client),
        "loss": scores.mean(scores.loss),
        **recovery(labels, roster.true_clusters, clients.scored),
    }
    if roster.groups is not None:
        codes, names = pd.factorize(roster.groups, sort=True)
        rows = np.bincount(codes, scores.counts)
        means = [
            np.bincount(codes, v * scores.counts) / np.where(rows, rows, np.nan)
            for v in (scores.loss, per_client)
        ]
        record["balances"] = metrics.balances(labels, codes).tolist()
        record["mean_balance"], record["min_balance"] = np.mean(record["balances"]), min(record["balances"])
        record["groups"] = [
            {"group": str(name), "loss": loss, "score": score}
            for name, loss, score in zip(names, *means, strict=True)
        ]
    return trained["centres"], record
