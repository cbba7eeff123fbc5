"""Training several couplings of a network side by side, and dropping those that validation rules out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedgtv.arrays import Array
from fedgtv.evaluation.paired import DOUBTFUL, paired_z_score
from fedgtv.federation.clients import Clients
from fedgtv.federation.handles import Models
from fedgtv.federation.history import Tree
from fedgtv.federation.operation import Lookup, PerClient
from fedgtv.methods.gtvmin.classifiers.findings import CLEAR, capped
from fedgtv.methods.gtvmin.classifiers.network_operations import (
    AdoptCandidate,
    JudgeCandidates,
    TrainCandidates,
)

ROUNDS_BETWEEN_CHECKS, MOST_ROUNDS = 10, 80
HORIZON = 200  # rounds that the winner trains in all; what matters is which candidate is ahead by then


@dataclass(frozen=True)
class Candidate:
    """A partition of the clients, and a pull towards the cluster's mean for each block of the network."""

    name: str
    labels: Array
    pulls: Array


@dataclass(frozen=True)
class Outcome:
    """What a comparison left.

    left: the unbeaten candidates, simplest first. losses: by name, the last round in which a candidate was
    validated and its mean loss then. reach: how far a unit gradient moves the parameters in one local pass.
    """

    left: list[Candidate]
    losses: dict[str, tuple[int, float]]
    reach: float
    centres: dict[str, Array]
    models: Models

    @property
    def winner(self) -> Candidate:
        return self.left[0]


def compare(inner: Clients, held_out: Array, candidates: Sequence[Candidate]) -> Outcome:
    """Train the candidates, which come simplest first, until one is left or the rounds run out.

    `inner` leaves out the fold whose rows `held_out` counts.
    """
    limit = inner.plan.options.max_rounds or MOST_ROUNDS
    most = min(max(limit, 2 * ROUNDS_BETWEEN_CHECKS), MOST_ROUNDS)  # a trend takes two checks

    def train_and_check(state: Tree) -> Tree:
        left = [one for one in candidates if one.name in state["sums"]]
        centres, models, reach = dict(state["centres"]), state["models"], state["reach"]
        rounds = state["rounds"] + ROUNDS_BETWEEN_CHECKS
        for number in inner.rounds(ROUNDS_BETWEEN_CHECKS, models):
            reach = _train(inner, left, centres, models, state["rounds"] + number) or reach
        judged = inner.run(JudgeCandidates(**_fields(inner, left, centres), kinds=["validation"]), models)
        columns = capped(judged["losses"], held_out, inner.schema.n_classes).T
        sums = {one.name: column for one, column in zip(left, columns, strict=True)}
        losses = {name: [rounds, float(column.sum() / held_out.sum())] for name, column in sums.items()}
        if state["rounds"]:
            sums = {
                name: sums[name] for name in sums if not is_beaten(name, sums, state["sums"], rounds, most)
            }
        changes = {"centres": centres, "reach": reach, "rounds": rounds, "losses": state["losses"] | losses}
        return state | changes | {"sums": sums, "done": len(sums) == 1 or rounds >= most}

    initial = inner.learner.initial()
    start = {
        "models": inner.new_models(),
        "centres": {one.name: np.tile(initial, (one.labels.max() + 1, 1)) for one in candidates},
        "sums": {one.name: np.zeros(len(held_out)) for one in candidates},
    }
    end = inner.repeat(
        f"couplings-{most}", start | {"rounds": 0, "reach": 1.0, "losses": {}}, train_and_check
    )
    left = [one for one in candidates if one.name in end["sums"]]
    losses = {one.name: tuple(end["losses"][one.name]) for one in candidates}
    return Outcome(left, losses, end["reach"], end["centres"], end["models"])


def is_beaten(
    name: str, now: dict[str, Array], before: dict[str, Array], rounds: int, most: int = MOST_ROUNDS
) -> bool:
    """Whether a rival is ahead and would stay so, extrapolating their gap in the log of the rounds.

    Personal layers learn sooner than shared ones, so an early lead alone says little. A simpler rival need
    only be ahead. Any other must be so by two standard errors, or by one at the last check.
    """
    onwards = np.log(HORIZON / rounds) / np.log(rounds / (rounds - ROUNDS_BETWEEN_CHECKS))
    order, bar = list(now), CLEAR if rounds < most else DOUBTFUL
    for rival in order:
        gap, earlier = (now[name] - now[rival]).sum(), (before[name] - before[rival]).sum()
        ahead = (
            gap >= 0
            if order.index(rival) < order.index(name)
            else paired_z_score(now[rival], now[name]) > bar
        )
        if ahead and gap + onwards * (gap - earlier) >= 0:
            return True
    return False


def losses_by_cluster(inner: Clients, outcome: Outcome) -> Array:
    """(clients, clusters): each client's summed loss on all its rows, under each of the winner's centres."""
    winner = outcome.winner
    moved = [
        replace(winner, labels=np.full(inner.n_clients, cluster), pulls=np.full(len(winner.pulls), 1e30))
        for cluster in range(len(outcome.centres[winner.name]))
    ]
    operation = JudgeCandidates(**_fields(inner, moved, outcome.centres), kinds=["train", "validation"])
    return inner.run(operation, outcome.models)["losses"]


def train_winner(clients: Clients, outcome: Outcome) -> Models:
    """The winner's models, trained on all rows until they have had the rounds of a solve.

    A round of averaging carries a third of what a round between neighbours does, and gets further.
    """
    winner, models, done = outcome.winner, outcome.models, outcome.losses[outcome.winner.name][0]
    centres = {winner.name: outcome.centres[winner.name]}
    rounds = min(HORIZON, clients.plan.options.max_rounds or HORIZON)
    for number in clients.rounds(rounds - done, models, centres):
        _train(clients, [winner], centres, models, done + number)
    clients.run(AdoptCandidate(**_fields(clients, [winner], centres)), models)
    return models


def _train(
    clients: Clients, candidates: list[Candidate], centres: dict[str, Array], models: Models, number: int
) -> float:
    """One round, which updates `centres`. Returns the reach of a local pass, or 0 if it is unknown."""
    labels = PerClient(np.column_stack([one.labels for one in candidates]))
    counts = [len(centres[one.name]) for one in candidates]
    operation = TrainCandidates(
        **_fields(clients, candidates, centres), labels=labels, counts=counts, number=number
    )
    reply = clients.run(operation, models)
    for one in candidates:  # a cluster of which nobody took part keeps its centre
        centres[one.name] = np.where(np.isnan(reply[one.name]), centres[one.name], reply[one.name])
    return float(np.nan_to_num(reply["reach"]))


def _fields(inner: Clients, candidates: Sequence[Candidate], centres: dict[str, Array]) -> dict[str, Any]:
    tables = {one.name: centres[one.name] for one in candidates}
    firsts = dict(zip(tables, np.cumsum([0, *map(len, tables.values())]), strict=False))
    picks = np.column_stack([one.labels + firsts[one.name] for one in candidates])
    return {
        "names": [one.name for one in candidates],
        "centres": Lookup(np.vstack(list(tables.values())), picks),
        "pulls": np.array([one.pulls for one in candidates]),
        "mean_rows": float(inner.counts.mean()),
    }
