"""What the nodes do while several couplings of a network are trained side by side."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

import numpy as np

from fedgtv.arrays import Array
from fedgtv.federation.local import LocalClients, LocalModels
from fedgtv.federation.operation import Lookup, Operation
from fedgtv.federation.replies import Each, Mean, Reduction
from fedgtv.models.base import Learner
from fedgtv.models.user_code import SteppedLosses


@dataclass(frozen=True)
class _OnCandidates(Operation):
    """`centres` holds a client's centre in each of the candidates `names`; `pulls` is (candidates, blocks).

    A pull p leaves a client the share 1 / (1 + p / size) of a block's distance from its centre in each round,
    where size is its rows over `mean_rows`. That is GTVMin's pull, times the reach of a local pass.
    """

    names: list[str]
    centres: Lookup
    pulls: Array
    mean_rows: float

    def _pulled(self, node: LocalClients, models: LocalModels) -> Iterator[tuple[str, Array]]:
        """Each candidate's parameters after the pull. The losses get its personal state meanwhile."""
        sizes = node.counts[:, None] / self.mean_rows
        started = models.state.get("started", np.zeros(len(sizes), bool))[:, None]
        for name, picks, pulls in zip(self.names, self.centres.picks.T, self.pulls, strict=True):
            W = self.centres.table[picks]
            own = models.state.get(f"parameters {name}", W)
            for block, pull in zip(blocks_of(node.learner).values(), pulls, strict=True):
                W[:, block] += (started * sizes / (sizes + pull)).astype(W.dtype) * (
                    own[:, block] - W[:, block]
                )
            node.losses.private = np.where(started, models.state.get(f"personal {name}", 0), models.personal)
            yield name, W
        node.losses.private = models.personal.copy()


@dataclass(frozen=True)
class TrainCandidates(_OnCandidates):
    """A pull and a local pass for each candidate. The reply has its clusters' new centres under its name."""

    labels: Array
    counts: list[int]
    number: int

    def run(self, node: LocalClients, models: LocalModels) -> dict[str, Reduction]:
        reply: dict[str, Reduction] = {}
        state = {"started": np.ones(len(node.counts), bool)}
        for (name, W), labels, count in zip(
            self._pulled(node, models), self.labels.T, self.counts, strict=True
        ):
            W = state[f"parameters {name}"] = node.losses.proximal(W, np.zeros(len(W)), W, self.number)
            state[f"personal {name}"], reply[name] = node.losses.private, Mean(W, None, labels, count)
            reach = cast(SteppedLosses, node.losses).reach() * node.losses.shard.weights
        models.state = state
        return reply | {"reach": Mean(np.where(np.isfinite(reach), reach, 0))}


@dataclass(frozen=True)
class JudgeCandidates(_OnCandidates):
    """Each client's loss under each candidate, summed over its rows of the `kinds`."""

    kinds: list[str]

    measures = True

    def run(self, node: LocalClients, models: LocalModels) -> dict[str, Reduction]:
        parts = [node.rows(kind) for kind in self.kinds]
        losses = [
            sum(node.losses.evaluate(W, rows)[0] * rows.counts for rows in parts)
            for _, W in self._pulled(node, models)
        ]
        return {"losses": Each(np.fmin(np.column_stack(losses), np.finfo(np.float32).max))}


@dataclass(frozen=True)
class AdoptCandidate(_OnCandidates):
    """Make the only candidate the clients' own models."""

    def run(self, node: LocalClients, models: LocalModels) -> None:
        ((W, personal),) = [(W, node.losses.private) for _, W in self._pulled(node, models)]
        models.parameters, models.personal, models.state = W, personal, {}


def blocks_of(learner: Learner) -> dict[str, slice]:
    """The layers of the coupled vector, in order. A model that names none is one block."""
    return getattr(learner, "blocks", None) or {"all": slice(None)}
