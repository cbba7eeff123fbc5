"""Choosing the graph and alpha by federated validation, on rows that did not shape the graph."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from fedgtv.arrays import Array
from fedgtv.federation.effort import validation_folds
from fedgtv.federation.rounds import Models
from fedgtv.federation.trainer import Trainer
from fedgtv.graphs.matrices import quality
from fedgtv.pipeline.alphas import AlphaScale, Path
from fedgtv.pipeline.evidence import DECISIVE, DOUBTFUL, lead
from fedgtv.pipeline.proposals import Proposals, first_graph

# Simplest first: a later graph must be better beyond doubt.
GRAPHS = {
    "random": "a random graph, which draws every client towards the federation's mean",
    "cut": "the rewired graph, cut between the clusters",
    "first": "the starting graph",
    "rewired": "the rewired graph",
}
CUT_LEVEL = 4  # clients in one cluster probably share a model, so that path begins at a large alpha
Entry = tuple[str, float]
"""A graph's name and an alpha."""


@dataclass(frozen=True)
class Selection:
    """`n_clusters` is the number of plain clusters where validation settled it; `record` goes to the summary."""

    graph: sparse.csr_array
    alpha: float
    start: Models | None = None
    n_clusters: int | None = None
    record: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


@dataclass
class Race:
    """The validation losses, over all folds so far, of the entries that are not yet clearly beaten."""

    losses: dict[Entry, Array] = field(default_factory=dict)
    rows: int = 0
    log: list[dict[str, Any]] = field(default_factory=list)

    def add_fold(self, losses: dict[Entry, Array], rows: int, fold: int | None) -> None:
        self.rows += rows
        self.log += [
            {"fold": fold, "graph": name, "alpha": alpha, "loss": float(sums.sum() / rows)}
            for (name, alpha), sums in sorted(losses.items())
        ]
        totals = {entry: sums + self.losses.get(entry, 0) for entry, sums in losses.items()}
        best = min(totals.values(), key=np.sum)
        self.losses = {entry: sums for entry, sums in totals.items() if lead(best, sums) <= DECISIVE}

    def alphas(self, graph: str) -> list[float]:
        return sorted(alpha for name, alpha in self.losses if name == graph)

    @property
    def leader(self) -> Entry:
        """Of the entries within a standard error of the best, the simplest graph with its largest alpha."""
        best = min(self.losses.values(), key=np.sum)
        close = [entry for entry, sums in self.losses.items() if lead(best, sums) <= DOUBTFUL]
        return min(close, key=lambda entry: (list(GRAPHS).index(entry[0]), -entry[1]))

    @property
    def settled(self) -> bool:
        return len(self.losses) == 1 or (self.leader[0] == "cut" and not self.alphas("random"))


def select(trainer: Trainer) -> Selection:
    plan = trainer.plan
    if plan.alphas and len(plan.alphas) == 1 and not plan.learned:
        return Selection(first_graph(trainer), plan.alphas[0])
    scale, folds = AlphaScale.measure(trainer), validation_folds(trainer)
    if not folds:
        graph = first_graph(trainer)
        alpha = plan.alphas[-1] if plan.alphas else scale.alpha(graph, 0)
        return Selection(graph, alpha, notes=["There are too few rows for validation, so nothing was tuned."])
    race, counts_tried = Race(), {}
    for inner in folds:
        proposals = Proposals(inner, scale)
        losses = _validate(proposals, race)
        race.add_fold(losses, int(trainer.counts.sum() - inner.counts.sum()), inner.scope.fold)
        counts_tried = counts_tried or proposals.counts_tried
        if race.settled:
            break
    name, alpha = race.leader
    final = Proposals(trainer, scale, proposals)
    chosen = getattr(final, name)
    truth = trainer.federation.roster.true_clusters
    built = {phase: vars(proposals).get(phase) for phase in ("first", "rewired", "cut") if plan.learned}
    record = {
        "graph": name if plan.learned else None,
        "validation_rows": race.rows,
        "path": race.log,
        "clusters_tried": [{"clusters": count, "loss": loss} for count, loss in counts_tried.items()],
        "phases": {phase: quality(proposal.graph, truth) for phase, proposal in built.items() if proposal},
    }
    count = final.partition.count if name == "cut" else 1 if name == "random" else None
    return Selection(chosen.graph, alpha, chosen.start, count, record, _reasons(trainer, race))


def _validate(proposals: Proposals, race: Race) -> dict[Entry, Array]:
    """The first fold explores every graph's path; later ones repeat only the entries that are still in the race."""
    trainer, plan = proposals.trainer, proposals.trainer.plan
    losses = {}
    for name in GRAPHS if plan.learned else ["first"]:
        alphas = race.alphas(name) if race.losses else plan.alphas
        if alphas == [] or (name == "cut" and not (plan.learned and plan.learned.cut)):
            continue
        if name == "cut" and not race.losses and proposals.partition.count == 1:
            continue
        proposal = getattr(proposals, name)
        trainer.ledger.phase = "tuning"
        path = Path(trainer, proposal.graph, proposal.start)
        if alphas is None:
            path.explore(partial(proposals.scale.alpha, proposal.graph), CUT_LEVEL if name == "cut" else 0)
        for alpha in alphas or ():
            path.visit(alpha)
        losses |= {(name, alpha): sums for alpha, sums in path.losses.items()}
    return losses


def _reasons(trainer: Trainer, race: Race) -> list[str]:
    name, alpha = race.leader
    loss = race.losses[name, alpha].sum() / race.rows
    reasons = []
    if trainer.plan.learned:
        first_fold = [line for line in race.log if line["fold"] == race.log[0]["fold"]]
        lowest = {line["graph"]: line["loss"] for line in sorted(first_fold, key=lambda line: -line["loss"])}
        figures = ", ".join(f"{graph} {loss:.3g}" for graph, loss in reversed(lowest.items()))
        reasons.append(
            f"Chose {GRAPHS[name]}: the simplest graph within a standard error of the best "
            f"(validation losses on the first fold: {figures})."
        )
    if trainer.plan.alphas != [alpha]:
        reasons.append(
            f"Chose alpha = {alpha:g}: the largest within a standard error of the best "
            f"(loss {loss:.3g} on {race.rows:,} validation rows)."
        )
    return reasons
