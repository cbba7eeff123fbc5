"""IFCA (Ghosh et al. 2020): clients join the model that fits their rows best, and train it together."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fedgtv.arrays import Array
from fedgtv.evaluation.tuning import Candidates
from fedgtv.federation.clients import Clients
from fedgtv.federation.handles import Models
from fedgtv.federation.local import LocalClients, LocalModels
from fedgtv.federation.operation import Operation, PerClient
from fedgtv.federation.operations import LocalTraining
from fedgtv.federation.replies import Each, Mean, Reduction
from fedgtv.methods.base import Fit, round_budget
from fedgtv.methods.local_steps import pass_numbers, random_starts, step_candidates, step_objection, train
from fedgtv.methods.pooling import pool
from fedgtv.methods.training import Pooling, cluster_counts, local_fits, together, typical_curvature

RESTARTS, NETWORK_RESTARTS = 10, 5
MOST_ITERATIONS = 30
NETWORK_ITERATIONS = 8  # clients can stand still at first, while the networks tell them too little
SETTLED = 0.002  # the share of clients that may still move
PASSES = 5  # in each round, for losses that cannot be pooled in one
SEED_STRENGTH = 0.1  # in typical curvatures; it keeps a first model from following its client's noise
Attempt = dict[str, Any]
"""The "labels", the "table" of cluster models, the clients' "models", and the "loss" on the training rows."""


@dataclass(frozen=True, kw_only=True)
class IFCA(Pooling):
    """Clients join the best of k models, and train it together.

    Parameters
    ----------
    clusters : int, optional
        The paper's k. By default the run's `n_clusters` if that is a number, and tuned otherwise.
    rounds : int, optional
        Rounds of the clusters' final models.
    paper : bool, default=False
        The paper's form: one random start, and in each round a choice, local steps and averaging. With
        ``passes=1`` that is its gradient averaging.
    passes, learning_rate : optional
        The local steps of the paper's form.
    ridge : float, optional
    """

    clusters: int | None = None
    paper: bool = False
    passes: int | None = None
    learning_rate: float | None = None

    def objection(self, clients: Clients) -> str | None:
        if (self.clusters or 1) > clients.n_clients:
            return f"cannot form {self.clusters} clusters of {clients.n_clients} clients"
        if not self.paper and (self.passes or self.learning_rate):
            return "takes passes and learning_rate only with paper=True"
        return super().objection(clients) or (
            step_objection(clients, self.learning_rate) if self.paper else None
        )

    def candidates(self, clients: Clients) -> dict[str, Candidates]:
        told = clients.plan.n_clusters
        counts = Candidates([told], told) if isinstance(told, int) else cluster_counts(clients)
        steps = step_candidates(clients, self.learning_rate) if self.paper else {}
        return {"clusters": counts} | steps | super().candidates(clients)

    def fit(self, clients: Clients) -> Fit:
        if self.paper:
            return self._fit_as_in_paper(clients)
        count = self.clusters or 1  # another ridge keeps the clusters
        found = clients.unobserved().once(f"{count} clusters", lambda view: _best_attempt(view, count))
        models = clients.copy(found["models"])
        self.pool(clients, models, found["labels"], found["table"])
        return Fit(models, found["labels"])

    def _fit_as_in_paper(self, clients: Clients) -> Fit:
        models = clients.new_models()
        state = {"table": random_starts(clients, self.clusters or 1), "labels": together(clients)}
        for _ in clients.rounds(self.rounds or round_budget(clients), models, state):
            reply = clients.run(ChooseAndTrain(state["table"], self.passes or 1, self.learning_rate), models)
            state["table"] = np.where(np.isnan(reply["table"]), state["table"], reply["table"])
            state["labels"] = np.where(reply.heard, reply["labels"], state["labels"])
            clients.assign(models, state["table"], state["labels"])
        return Fit(models, np.unique(state["labels"], return_inverse=True)[1])


@dataclass(frozen=True)
class ChooseAndTrain(Operation):
    table: Array
    passes: int
    learning_rate: float | None

    def run(self, node: LocalClients, models: LocalModels) -> dict[str, Reduction]:
        count = len(self.table)
        losses = node.losses.candidate_losses(self.table, np.tile(np.arange(count), (len(node.counts), 1)))
        labels = losses.argmin(axis=1)
        W = self.table[labels]
        W = train(node.losses, W, pass_numbers(node, self.passes), self.learning_rate, W, 0)
        return {"table": Mean(W, node.counts > 0, labels, count), "labels": Each(labels)}


def _best_attempt(clients: Clients, count: int) -> Attempt:
    """Restart from the local models of random clients, until the best clusters so far come up again."""
    models, holders = clients.new_models(), np.flatnonzero(clients.counts)
    if count == 1 and clients.learner.convex:  # a network must get as much training as with more clusters
        return {"labels": together(clients), "table": None, "models": models}
    own = local_fits(clients, models, SEED_STRENGTH * typical_curvature(clients))
    rng, best = np.random.default_rng([clients.schema.seed, count]), None
    for _ in range(RESTARTS if clients.learner.convex else NETWORK_RESTARTS):
        attempt = _alternate(clients, clients.copy(models), own[rng.permutation(holders)[:count]])
        if best and _same_clusters(attempt["labels"], best["labels"]):
            break
        best = attempt if best is None or attempt["loss"] < best["loss"] else best
    assert best is not None
    return best


def _alternate(clients: Clients, models: Models, table: Array) -> Attempt:
    """Every client must choose before the clusters can be compared, so each step waits for all."""
    labels = np.full(clients.n_clients, -1)
    for number in range(2, 2 + MOST_ITERATIONS):
        before, (labels, loss) = labels, _join(clients, table, models)
        if np.mean(labels != before) <= SETTLED and (clients.learner.convex or number > NETWORK_ITERATIONS):
            break
        if clients.learner.quadratic:
            table = pool(clients, models, labels, table)
            continue
        clients.assign(models, table, labels)
        first = (number - 1) * PASSES + 1
        training = LocalTraining(PASSES, first_pass=first, groups=PerClient(labels), n_groups=len(table))
        means = clients.run(training, models)["parameters"]
        table = np.where(np.isnan(means), table, means)
    return {"labels": labels, "table": table, "models": models, "loss": loss}


def _join(clients: Clients, table: Array, models: Models) -> tuple[Array, float]:
    """Each client's cluster, and the total loss. No cluster is left empty: it takes a badly fitted client."""
    counts, clusters = clients.counts, np.arange(len(table))
    losses = clients.candidate_losses(table, np.tile(clusters, (len(counts), 1)), models)
    labels, lowest = losses.argmin(axis=1), losses.min(axis=1)
    labels[counts == 0] = np.bincount(labels, counts).argmax()
    for empty in np.setdiff1d(clusters, labels):
        spare = (np.bincount(labels, counts > 0)[labels] > 1) & (counts > 0)
        labels[np.where(spare, lowest, -np.inf).argmax()] = empty
    return labels, float(lowest @ counts)


def _same_clusters(ours: Array, theirs: Array) -> bool:
    return np.unique([ours, theirs], axis=1).shape[1] == ours.max() + 1
