"""Successive halving of the choices of graph, ridge and alpha: each fold drops those clearly beaten."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fedgtv.arrays import Array
from fedgtv.evaluation.paired import DECISIVE, DOUBTFUL, gain, paired_z_score
from fedgtv.methods.gtvmin.proposals import GRAPHS

NEGLIGIBLE_GAIN = 0.003
FINALISTS = 4  # the field is halved after each fold, down to this many


class Entry(NamedTuple):
    graph: str
    ridge: float | None
    """None leaves the model as it is."""
    alpha: float


@dataclass
class SuccessiveHalving:
    """`losses` holds the remaining entries' validation losses over all folds so far, summed by client."""

    losses: dict[Entry, Array] = field(default_factory=dict)
    rows: int = 0
    places: int = 4 * FINALISTS
    log: list[dict[str, Any]] = field(default_factory=list)

    def add_fold(self, losses: dict[Entry, Array], rows: int, fold: int | None) -> None:
        self.rows += rows
        self.log += [
            {"fold": fold, **entry._asdict(), "loss": float(losses[entry].sum() / rows)}
            for entry in sorted(losses, key=_simplicity, reverse=True)
        ]
        totals = {entry: sums + self.losses.get(entry, 0) for entry, sums in losses.items()}
        kept = sorted(totals, key=lambda entry: totals[entry].sum())[: self.places]
        kept += [leader(totals), min(totals, key=_simplicity)]
        self.losses = {entry: sums for entry, sums in contenders(totals).items() if entry in kept}
        self.places = max(self.places // 2, FINALISTS)

    @property
    def leader(self) -> Entry:
        return leader(self.losses)

    @property
    def settled(self) -> bool:
        return len(self.losses) == 1 or has_clear_clusters(self.losses)


def contenders(losses: dict[Entry, Array]) -> dict[Entry, Array]:
    best = min(losses.values(), key=np.sum)
    return {entry: sums for entry, sums in losses.items() if paired_z_score(best, sums) <= DECISIVE}


def leader(losses: dict[Entry, Array]) -> Entry:
    """The simplest entry that is as good as the best, to within a standard error and a negligible share."""
    best = min(losses.values(), key=np.sum)
    close = [
        e
        for e, sums in losses.items()
        if paired_z_score(best, sums) <= DOUBTFUL and gain(best, sums) <= NEGLIGIBLE_GAIN
    ]
    return min(close, key=_simplicity)


def has_clear_clusters(losses: dict[Entry, Array]) -> bool:
    return leader(losses).graph == "cut" and all(entry.graph != "random" for entry in contenders(losses))


def _simplicity(entry: Entry) -> tuple[float, ...]:
    return entry.ridge or 0, list(GRAPHS).index(entry.graph), -entry.alpha
