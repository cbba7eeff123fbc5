"""Choosing the graph and alpha by federated validation, on rows that did not shape the graph."""

from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
from scipy import sparse

from fedgtv.arrays import Array
from fedgtv.evaluation.limits import validation_folds
from fedgtv.federation.clients import Clients
from fedgtv.federation.handles import Models
from fedgtv.graphs.matrices import quality
from fedgtv.methods.gtvmin.alphas import Path, Scale
from fedgtv.methods.gtvmin.graph_learner import learn_graph
from fedgtv.methods.gtvmin.proposals import CUT_LEVEL, GRAPHS, Proposals, first_graph
from fedgtv.methods.gtvmin.successive_halving import Entry, SuccessiveHalving, contenders, has_clear_clusters

RIDGES = (0.01, 0.1, 1.0, 10.0)  # times the loss's curvature


@dataclass(frozen=True)
class Selection:
    """`n_clusters` counts the plain clusters, if validation settled that. `record` is for the summary."""

    graph: sparse.csr_array
    alpha: float
    ridge: float | None = None
    start: Models | None = None
    n_clusters: int | None = None
    record: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def select(clients: Clients) -> Selection:
    plan = clients.plan
    if plan.alphas and len(plan.alphas) == 1 and not plan.learned:
        if plan.graph_learner:
            graph, start = learn_graph(clients, first_graph(clients), plan.alphas[0])
            return Selection(graph, plan.alphas[0], start=start)
        return Selection(first_graph(clients), plan.alphas[0])
    clients = clients.unobserved()
    scale, folds = Scale.measure(clients), validation_folds(clients)
    if not folds:
        graph = first_graph(clients)
        alpha = plan.alphas[-1] if plan.alphas else scale.alpha(graph, 0)
        return Selection(graph, alpha, notes=["There are too few rows for validation, so nothing was tuned."])
    halving, counts_tried = SuccessiveHalving(), dict[int, float]()
    for inner in folds:
        proposals = Proposals(inner, scale)
        losses = _repeat(proposals, list(halving.losses)) if halving.losses else _explore(proposals)
        halving.add_fold(losses, int(clients.counts.sum() - inner.counts.sum()), inner.scope.fold)
        counts_tried = counts_tried or proposals.counts_tried
        if halving.settled:
            break
    name, ridge, alpha = halving.leader
    final = Proposals(clients, scale, proposals)
    chosen = getattr(final, name)
    truth = clients.roster.true_clusters
    record = {
        "graph": name if plan.learned else None,
        "validation_rows": halving.rows,
        "path": halving.log,
        "clusters_tried": [{"clusters": count, "loss": loss} for count, loss in counts_tried.items()],
        "phases": {name: quality(graph, truth) for name, graph in proposals.phases.items() if plan.learned},
    }
    count = final.partition.count if name == "cut" else 1 if name == "random" else None
    return Selection(chosen.graph, alpha, ridge, chosen.start, count, record, _reasons(clients, halving))


def _explore(proposals: Proposals) -> dict[Entry, Array]:
    """The first fold walks along each graph's path of alphas, and then tries ridges on the default model."""
    plan = proposals.clients.plan
    losses: dict[Entry, Array] = {}

    def walk(name: str, ridge: float | None) -> None:
        path = _path(proposals, name, ridge)
        if plan.alphas is None:
            rival = min(losses.values(), key=np.sum, default=None)
            path.explore(partial(proposals.scale.alpha, path.graph), CUT_LEVEL if name == "cut" else 0, rival)
        for alpha in plan.alphas or ():
            path.visit(alpha)
        losses.update({Entry(name, ridge, alpha): sums for alpha, sums in path.losses.items()})

    for name in proposals.available():
        walk(name, None)
    if plan.model is None and plan.alphas is None and plan.learned and not has_clear_clusters(losses):
        for share in RIDGES:
            walk("random", ridge := float(f"{share * proposals.scale.curvature:.1g}"))
            if all(entry.ridge != ridge for entry in contenders(losses)) and not _improving(losses, ridge):
                break
    return losses


def _improving(losses: dict[Entry, Array], ridge: float) -> bool:
    """Whether this ridge is the best so far on the random graph."""
    return (
        min((e for e in losses if e.graph == "random"), key=lambda entry: losses[entry].sum()).ridge == ridge
    )


def _repeat(proposals: Proposals, entries: list[Entry]) -> dict[Entry, Array]:
    losses: dict[Entry, Array] = {}
    for (name, ridge), group in groupby(entries, key=lambda entry: entry[:2]):
        path = _path(proposals, name, ridge)
        losses |= {entry: path.visit(entry.alpha) for entry in sorted(group)}
    return losses


def _path(proposals: Proposals, name: str, ridge: float | None) -> Path:
    clients, proposal = proposals.clients, getattr(proposals, name)
    clients.history.phase = "tuning"
    return Path(clients if ridge is None else clients.with_ridge(ridge), proposal.graph, proposal.start)


def _reasons(clients: Clients, halving: SuccessiveHalving) -> list[str]:
    name, ridge, alpha = halving.leader
    reasons = []
    if clients.plan.learned:
        lowest: dict[str, float] = {}
        for line in sorted(halving.log, key=lambda line: line["loss"]):
            if line["fold"] == halving.log[0]["fold"]:
                lowest.setdefault(line["graph"], line["loss"])
        figures = ", ".join(f"{graph} {loss:.3g}" for graph, loss in lowest.items())
        reasons.append(f"Validation chose {GRAPHS[name]} (losses on its first fold: {figures}).")
    if clients.plan.alphas != [alpha]:
        loss = halving.losses[halving.leader].sum() / halving.rows
        reasons.append(
            f"Validation chose alpha = {alpha:g}{f' and ridge = {ridge:g}' if ridge else ''} "
            f"(loss {loss:.3g} on {halving.rows:,} rows that did not shape the graph)."
        )
    return reasons
