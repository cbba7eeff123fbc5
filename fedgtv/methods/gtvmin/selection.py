"""Choosing the graph and alpha by federated validation, on rows that did not shape the graph."""

import copy
from dataclasses import replace
from functools import partial
from itertools import groupby

import numpy as np

from fedgtv.arrays import Array
from fedgtv.evaluation.limits import validation_folds
from fedgtv.evaluation.paired import DECISIVE, paired_z_score
from fedgtv.federation.clients import Clients
from fedgtv.graphs.matrices import quality
from fedgtv.methods.gtvmin.alphas import Path, Scale
from fedgtv.methods.gtvmin.coupling import Coupling
from fedgtv.methods.gtvmin.graph_learner import learn_graph
from fedgtv.methods.gtvmin.proposals import CUT_LEVEL, GRAPHS, Proposals, first_graph
from fedgtv.methods.gtvmin.successive_halving import Entry, SuccessiveHalving, contenders, has_clear_clusters

FUSED_LEVEL = 1  # from this alpha on, a random graph leaves the clients about one model
RIDGES = (0.01, 0.1, 1.0, 10.0)  # times the loss's curvature


def select(clients: Clients, from_evidence: Coupling | None = None) -> Coupling:
    """A coupling `from_evidence` is one of the candidates, and lends its weights to the others."""
    plan = clients.plan
    if plan.alphas and len(plan.alphas) == 1 and not plan.learned:
        if plan.graph_learner:
            graph, start = learn_graph(clients, first_graph(clients), plan.alphas[0])
            return Coupling(graph, plan.alphas[0], start=start)
        return Coupling(first_graph(clients), plan.alphas[0])
    clients = clients.unobserved()
    weights: tuple[Array | None, Array | None] = None, None
    scale, folds = Scale.measure(clients), validation_folds(clients)
    if not folds:
        graph = first_graph(clients)
        alpha = plan.alphas[-1] if plan.alphas else scale.alpha(graph, 0)
        return Coupling(graph, alpha, notes=["There are too few rows for validation, so nothing was tuned."])
    if from_evidence and from_evidence.arrays["spread"].any() and not from_evidence.record["shaped"]:
        weights = from_evidence.penalty_weights, from_evidence.arrays["row_weights"]
        clients, scale = _weighted(clients, *weights), replace(scale, pull=from_evidence.alpha)
        folds = validation_folds(clients)
    halving, counts_tried = SuccessiveHalving(), dict[int, float]()
    for inner in folds:
        proposals = Proposals(inner, scale, from_evidence)
        losses = _repeat(proposals, list(halving.losses)) if halving.losses else _explore(proposals)
        halving.add_fold(losses, int(clients.counts.sum() - inner.counts.sum()), inner.scope.fold)
        counts_tried = counts_tried or proposals.counts_tried
        if halving.settled:
            break
    name, ridge, alpha = halving.leader
    final = Proposals(clients, scale, from_evidence, proposals)
    chosen, truth = getattr(final, name), clients.roster.true_clusters
    record = {
        "graph": name if plan.learned else None,
        "validation_rows": halving.rows,
        "path": halving.log,
        "phases": {name: quality(graph, truth) for name, graph in proposals.phases.items() if plan.learned},
    }
    memberships = None
    if name in ("cut", "random"):
        labels = final.partition.labels if name == "cut" else np.zeros(clients.n_clients, int)
        memberships = np.eye(labels.max() + 1)[labels]
    return Coupling(
        chosen.graph,
        alpha,
        *weights,
        ridge=ridge,
        start=chosen.start,
        memberships=memberships,
        structure=_structure(halving, scale.alpha(chosen.graph, FUSED_LEVEL))
        if plan.learned
        else "undecided",
        counts=[{"clusters": count, "loss": loss} for count, loss in counts_tried.items()],
        record=record,
        notes=_reasons(clients, halving),
    )


def _weighted(clients: Clients, penalty_weights: Array | None, client_weights: Array | None) -> Clients:
    """A view whose solves have these weights."""
    plan = copy.copy(clients.plan)
    plan.options = replace(plan.options, penalty_weights=penalty_weights, client_weights=client_weights)
    return replace(clients, plan=plan)


def _structure(halving: SuccessiveHalving, fusing_alpha: float) -> str:
    """Clients differ if one model for all is clearly beaten, or has been dropped on the way."""
    leader, losses = halving.leader, halving.losses
    one_model = [entry for entry in losses if entry.graph in ("random", "evidence")]
    if leader.graph == "random":
        one_model = [entry for entry in one_model if entry.alpha >= fusing_alpha]
    if leader in one_model:
        return "shared"
    if any(paired_z_score(losses[leader], losses[entry]) <= DECISIVE - 1 for entry in one_model):
        return "undecided"
    return "clusters" if leader.graph == "cut" else "continuum"


def _explore(proposals: Proposals) -> dict[Entry, Array]:
    """The first fold walks along each graph's path of alphas, and then tries ridges on the default model."""
    plan = proposals.clients.plan
    losses: dict[Entry, Array] = {}

    def walk(name: str, ridge: float | None) -> None:
        path = _path(proposals, name, ridge)
        if name == "evidence" and proposals.from_evidence:
            path.visit(proposals.from_evidence.alpha)
        elif plan.alphas is None:
            rival = min(losses.values(), key=np.sum, default=None)
            path.explore(partial(proposals.scale.alpha, path.graph), CUT_LEVEL if name == "cut" else 0, rival)
        for alpha in plan.alphas or ():
            path.visit(alpha)
        losses.update({Entry(name, ridge, alpha): sums for alpha, sums in path.losses.items()})

    for name in proposals.available():
        walk(name, None)
    open_ridge = plan.model is None and plan.alphas is None and not proposals.from_evidence
    if open_ridge and plan.learned and not has_clear_clusters(losses):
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
    if name == "evidence" and (own := proposals.from_evidence):
        clients = _weighted(clients, own.penalty_weights, own.client_weights)
    return Path(clients.with_ridge(ridge), proposal.graph, proposals.start(name))


def _reasons(clients: Clients, halving: SuccessiveHalving) -> list[str]:
    """The losses are those of all folds that were used, which is what decided."""
    if not clients.plan.learned and len(clients.plan.alphas or ()) == 1:
        return []

    def described(entry: Entry) -> str:
        graph = f"{GRAPHS[entry.graph]}, with " if clients.plan.learned else ""
        ridge = f" and ridge = {entry.ridge:g}" if entry.ridge else ""
        return (
            f"{graph}alpha = {entry.alpha:g}{ridge} (loss {halving.losses[entry].sum() / halving.rows:.4g})"
        )

    lowest = min(halving.losses, key=lambda entry: halving.losses[entry].sum())
    chose = f"Validation on {halving.rows:,} held-out rows chose {described(halving.leader)}"
    if lowest == halving.leader:
        return [f"{chose}. No other choice had a lower loss."]
    return [
        f"{chose}. It is the simplest choice within a standard error of the lowest loss: {described(lowest)}."
    ]
