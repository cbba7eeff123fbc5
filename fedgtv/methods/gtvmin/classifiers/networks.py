"""The coupling of a network: which clients share it, and which of its layers they share."""

import numpy as np

from fedgtv.arrays import Array
from fedgtv.errors import some
from fedgtv.federation.clients import Clients
from fedgtv.methods.gtvmin.classifiers import findings
from fedgtv.methods.gtvmin.classifiers.comparison import (
    Candidate,
    Outcome,
    compare,
    losses_by_cluster,
    train_winner,
)
from fedgtv.methods.gtvmin.classifiers.network_operations import blocks_of
from fedgtv.methods.gtvmin.classifiers.partitions import Partitions
from fedgtv.methods.gtvmin.coupling import Coupling

# Pulls in units of one local pass: a block forgets its client's own steps after about 1 / pull rounds.
TIGHT, LOOSE, FREE = 60.0, 0.1, 0.001


def learn_network(clients: Clients, partitions: Partitions) -> Coupling:
    clients.history.phase = "tuning"
    inner, blocks = clients.folds(1)[0], blocks_of(clients.learner)
    held_out, patterns = clients.counts - inner.counts, layer_patterns(len(blocks))
    labels, counts, notes = _clusters(inner, held_out, partitions, np.full(len(blocks), TIGHT))
    outcome = compare(inner, held_out, [Candidate(name, labels, pulls) for name, pulls in patterns.items()])
    clients.history.phase = "averaging"
    start = clients.checkpointed(
        f"averaging-{clients.plan.options.max_rounds}", lambda: {"models": train_winner(clients, outcome)}
    )["models"]
    winner = outcome.winner
    penalty_weights = np.ones(clients.learner.size)
    for block, pull in zip(blocks.values(), winner.pulls, strict=True):
        penalty_weights[block] = pull / winner.pulls.max()
    # The mean of two trained networks is no good network, so every client joins just one cluster.
    memberships = np.eye(labels.max() + 1)[labels]
    graph, client_weights = findings.graph_and_weights(clients, memberships)
    return Coupling(
        graph,
        float(f"{winner.pulls.max() / (2 * outcome.reach):.2g}"),
        penalty_weights=penalty_weights,
        client_weights=client_weights,
        start=start,
        memberships=memberships,
        structure=findings.structure(labels, winner.pulls.min() < TIGHT),
        counts=counts or [{"clusters": 1, "loss": outcome.losses[winner.name][1]}],
        record={
            "learner": "class means",
            "validation_rows": int(held_out.sum()),
            "layer_weights": dict(zip(blocks, (winner.pulls / winner.pulls.max()).tolist(), strict=True)),
            "couplings": [
                {"coupling": name, "rounds": r, "loss": loss} for name, (r, loss) in outcome.losses.items()
            ],
        },
        notes=[
            *notes,
            _verdict(outcome),
            *_personal_layers(list(blocks), winner.pulls),
            *findings.notes_on_loners(clients, labels),
        ],
    )


def _clusters(
    inner: Clients, held_out: Array, partitions: Partitions, tight: Array
) -> tuple[Array, list[dict[str, float]], list[str]]:
    """The clusters that validation confirms, the loss of each count tried, and a note."""
    candidates: dict[str, Candidate] = {}
    for place in dict.fromkeys((0, partitions.likeliest, partitions.second)):
        name = findings.clusters_in_words(partitions.count(place))
        name = f"another {name}" if name in candidates else name
        candidates[name] = Candidate(name, partitions.cuts[place], tight)
    if len(candidates) == 1:
        return partitions.cuts[0], [], ["The class means show no clusters."]
    outcome = compare(inner, held_out, list(candidates.values()))
    labels = outcome.winner.labels
    if labels.any():
        labels = findings.posterior(losses_by_cluster(inner, outcome), labels).argmax(axis=1)
    lines = {
        int(one.labels.max()) + 1: outcome.losses[one.name][1]
        for one in [*candidates.values(), outcome.winner]
    }
    return labels, [{"clusters": count, "loss": lines[count]} for count in sorted(lines)], [_verdict(outcome)]


def layer_patterns(n_blocks: int) -> dict[str, Array]:
    """The pulls on a network's blocks that are worth trying, from the most shared to the least."""
    depth = np.arange(n_blocks)
    personal = {
        "every layer shared": depth < 0,
        "a personal last layer": depth == n_blocks - 1,
        "a personal first layer": depth == 0,
        "a personal later half": depth >= n_blocks // 2,
    }
    distinct = list(personal)[: 1 if n_blocks == 1 else 3 if n_blocks < 4 else 4]
    patterns = {name: np.where(personal[name], FREE, TIGHT) for name in distinct}
    return patterns | {
        "every layer loosely coupled": np.full(n_blocks, LOOSE),
        "every layer personal": np.full(n_blocks, FREE),
    }


def _personal_layers(names: list[str], pulls: Array) -> list[str]:
    """The last coupled layer need not be the module's last, so a note says which were meant."""
    personal = [name for name, pull in zip(names, pulls, strict=True) if pull == FREE]
    return (
        [f"Of the coupled layers, it left {some(personal)} personal."]
        if 0 < len(personal) < len(names)
        else []
    )


def _verdict(outcome: Outcome) -> str:
    figures = "; ".join(f"{name} {loss:.3g} in round {end}" for name, (end, loss) in outcome.losses.items())
    reason = "as each other choice fell behind"
    if len(outcome.left) > 1:
        reason = "the simplest choice that was within a standard error of the best or was catching up"
    return f"Validation chose {outcome.winner.name}, {reason} (losses: {figures})."
