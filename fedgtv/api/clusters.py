"""The run's clusters: fair beside plain ones, each with a model trained through the federation."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from fedgtv.arrays import Array
from fedgtv.clustering import metrics
from fedgtv.clustering.clients import cluster_clients
from fedgtv.evaluation.limits import effort_of
from fedgtv.evaluation.scoring import client_scores, judged_rows, recovery
from fedgtv.federation.clients import Trainer
from fedgtv.federation.history import Tree
from fedgtv.federation.pooling import pool
from fedgtv.federation.rounds import Models


@dataclass(frozen=True)
class Clusters:
    """What clustering adds to each part of the results."""

    record: dict[str, Any] | None = None
    columns: dict[str, Array] = field(default_factory=dict)
    arrays: dict[str, Array] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def find_clusters(trainer: Trainer, models: Models, validated_count: int | None) -> Clusters:
    plan, groups = trainer.plan, trainer.federation.roster.groups
    count = plan.n_clusters
    if count is None:
        return Clusters()
    trainer.ledger.phase = "clustering"
    notes = []
    if count == "auto":
        # Groups can split a cluster into several plain ones, which validation counts apart.
        count = validated_count if validated_count and (validated_count == 1 or groups is None) else "auto"
    embedding = models.shared if plan.options.embedding == "parameters" else trainer.represent()
    found = cluster_clients(embedding, groups, count, estimator=plan.clustering, seed=trainer.schema.seed)
    if plan.n_clusters == "auto":
        reason = "from the eigengap" if count == "auto" else "as many as validation tells apart"
        notes.append(f"Chose {found.n_clusters} cluster{'s' * (found.n_clusters > 1)}, {reason}.")
    centres, fair = _with_models(trainer, models, found.labels)
    record: dict[str, Any] = {
        "count": found.n_clusters,
        "fair": fair if groups is not None else None,
        "plain": fair,
    }
    if groups is not None:
        record["population_balance"] = metrics.population_balance(groups)
        if recovery(found.plain_labels, found.labels)["ari"] < 1:
            record["plain"] = _with_models(trainer, models, found.plain_labels)[1]
    return Clusters(
        record,
        {"cluster": found.labels, "plain_cluster": found.plain_labels},
        {"cluster_parameters": centres, "coordinates": found.coordinates},
        notes + [f"{note[0].upper()}{note[1:].removesuffix('.')}." for note in found.notes],
    )


def _with_models(trainer: Trainer, models: Models, labels: Array) -> tuple[Array, dict[str, Any]]:
    """A model for each cluster, and the figures of the clustering when every client uses its cluster's."""

    def train() -> Tree:
        effort = effort_of(trainer)
        rounds = None if trainer.learner.convex else effort.rounds
        centres, pooled = pool(
            trainer, labels, models, tol=max(trainer.plan.options.tol, 1e-4), rounds=rounds
        )
        return {"centres": centres, "private": pooled.private}

    roster, trained = trainer.federation.roster, trainer.ledger.stage("cluster models", train)
    scores = trainer.evaluate(Models(trained["centres"][labels], trained["private"]), judged_rows(trainer))
    per_client = np.nan_to_num(client_scores(trainer, scores))
    record = {
        "sizes": np.bincount(labels).tolist(),
        "score": scores.mean(per_client),
        "loss": scores.mean(scores.loss),
        **recovery(labels, roster.true_clusters, trainer.honest),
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
