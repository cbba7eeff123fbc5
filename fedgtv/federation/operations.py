"""The operations that come with fedgtv."""

from dataclasses import dataclass

import numpy as np

from fedgtv.arrays import Array
from fedgtv.federation.local import LocalClients, LocalModels
from fedgtv.federation.messages import Payload
from fedgtv.federation.operation import Lookup, Operation
from fedgtv.federation.replies import Each, Mean, Reduction, Sum, Total
from fedgtv.graphs.choice import as_representation

WORST_LOSS = 1e100  # stands in for a loss that overflowed on somebody else's model
LARGEST_SCORE = 1e250  # above any squared error that the limit on values allows


@dataclass(frozen=True)
class LocalTraining(Operation):
    """Each client trains on its mean loss + ``strength / 2 * ||w - anchor||^2``.

    A pass is a network's `local_steps` of its optimiser. For a convex model it is the minimiser, or a step
    towards it that needs no step size.

    Parameters
    ----------
    passes : int, default=1
    strength : float, default=0
    send : {"mean", "each", None}, default="mean"
        What the reply holds as "parameters": their mean, weighted by rows, every client's, or nothing.
    keep_anchor : bool, default=False
        The anchor is where the client starts. With this it stays where the first such operation started.
    first_pass : int, optional
        The number of the first pass, which sets mini-batches and the learning rate's decay. By default it
        follows from the round.
    groups : PerClient, optional
        A number below `n_groups` for each client, to get a mean for each group.
    n_groups : int, optional

    Examples
    --------
    >>> average = clients.run(LocalTraining(passes=2), models)["parameters"]
    """

    passes: int = 1
    strength: float = 0.0
    send: str | None = "mean"
    keep_anchor: bool = False
    first_pass: int | None = None
    groups: Array | None = None
    n_groups: int | None = None

    def run(self, node: LocalClients, models: LocalModels) -> dict[str, Reduction]:
        W = anchor = models.parameters
        if self.keep_anchor:
            anchored = models.state.get("anchored", np.zeros(len(W), bool))
            anchor = np.where(anchored[:, None], models.state.get("anchor", W), W)
            models.state |= {"anchor": anchor, "anchored": np.ones(len(W), bool)}
        strength = self.strength * np.where(node.counts > 0, node.losses.shard.weights, 1.0)
        first = self.first_pass or max(node.round - 1, 0) * self.passes + 1
        for number in range(first, first + self.passes):
            W = node.losses.proximal(anchor, strength, W, number)
        models.parameters = W
        sent = {"mean": Mean(W, None, self.groups, self.n_groups), "each": Each(W)}
        return {"parameters": sent[self.send]} if self.send else {}


@dataclass(frozen=True)
class Evaluate(Operation):
    """Each client's mean loss and mean score on its "train", "validation" or "test" rows."""

    rows: str

    measures = True

    def run(self, node: LocalClients, models: LocalModels) -> dict[str, Reduction]:
        rows = node.rows(self.rows)
        loss, score = node.losses.evaluate(models.parameters, rows)
        if self.rows == "validation":
            loss, score = _capped(loss), _capped(score)
        loss, score = np.fmin([loss, score], LARGEST_SCORE)
        return {"loss": Each(loss), "score": Each(score), "counts": Each(rows.counts)}


@dataclass(frozen=True)
class LocalObjective(Operation):
    """L_i, as it stands in the GTVMin objective."""

    measures = True

    def run(self, node: LocalClients, models: LocalModels) -> dict[str, Reduction]:
        return {"value": Each(node.losses.value(models.parameters))}


@dataclass(frozen=True)
class Steepness(Operation):
    """The size of the clients' losses and of their squared gradients, as means over the clients."""

    measures = True

    def run(self, node: LocalClients, models: LocalModels) -> dict[str, Reduction]:
        W, ones = models.parameters, np.ones(len(node.counts))
        slopes = np.square(node.losses.gradient(W), dtype=float).sum(axis=1)
        return {"value": Mean(np.abs(node.losses.value(W)), ones), "slope": Mean(slopes, ones)}


@dataclass(frozen=True)
class Represent(Operation):
    """Each client's representation: the run's, or a built-in one that the table `settings` names."""

    settings: Payload | None = None

    measures = True

    def run(self, node: LocalClients, models: LocalModels) -> dict[str, Reduction]:
        chosen = (
            node.plan.representation_for(node.schema)
            if self.settings is None
            else as_representation(self.settings)
        )
        return {"vectors": Each(chosen.compute(node.losses, node.learner, node.schema))}


@dataclass(frozen=True)
class CandidateLosses(Operation):
    """Each client's mean loss on its own rows under each of the models that it is sent."""

    candidates: Lookup

    measures = True

    def run(self, node: LocalClients, models: LocalModels) -> dict[str, Reduction]:
        losses = node.losses.candidate_losses(self.candidates.table, self.candidates.picks)
        return {"losses": Each(_capped(losses))}


@dataclass(frozen=True)
class PooledSums(Operation):
    """For each group, its clients' losses and derivatives, summed over their rows."""

    groups: Array
    n_groups: int
    hessians: bool

    measures = True

    def run(self, node: LocalClients, models: LocalModels) -> dict[str, Reduction]:
        weights = node.losses.shard.weights
        factors = node.counts / np.where(weights > 0, weights, 1)
        values, gradients = node.reported_losses(models.parameters)
        sums: dict[str, Reduction] = {
            "values": Sum(factors * values, self.groups, self.n_groups),
            "gradients": Sum(factors[:, None] * gradients, self.groups, self.n_groups),
        }
        if self.hessians:
            present, places = np.unique(self.groups, return_inverse=True)
            sums["hessians"] = Total(
                node.losses.pooled_hessians(places, len(present)), present, self.n_groups
            )
        return sums


def _capped(losses: Array) -> Array:
    return np.fmin(losses, WORST_LOSS)
