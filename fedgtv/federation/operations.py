"""What a node does outside GTVMin rounds. With `steps`, this is all that leaves a node without privacy."""

import numpy as np

from fedgtv.arrays import Array
from fedgtv.federation.messages import Payload
from fedgtv.federation.node import Node, Scope, operation
from fedgtv.federation.privacy import node as private_operations  # noqa: F401  (importing them registers them)
from fedgtv.federation.roster import Roster
from fedgtv.graphs.choice import as_representation

WORST_LOSS = 1e100  # stands in for a loss that overflowed on somebody else's model


@operation
def describe(node: Node) -> Payload:
    return {
        "index": node.index,
        "movable": node.partition is not None,
        "roster": Roster.of(node.first_data).to_payload(),
        "fingerprint": node.source.fingerprint(),
    }


@operation
def summarise(node: Node) -> Payload:
    return {"summary": node.first_data.summary()}


@operation
def set_up(node: Node, **setup: Payload) -> Payload:
    node.saved = {"setup": setup}
    return {}


@operation
def feature_sums(node: Node) -> Payload:
    X = node.shard.rows.X
    X = X.reshape(len(X), int(np.prod(X.shape[1:]))).astype(float)
    return {"first": X.sum(axis=0), "second": X.T @ X}


@operation
def represent(node: Node, scope: Scope, private: Array, spec: Payload | None) -> Payload:
    representation = node.plan.representation if spec is None else as_representation(spec)
    return {"vectors": representation.compute(node.losses(scope, private), node.learner(scope), node.schema)}


@operation
def evaluate(node: Node, scope: Scope, shared: Array, private: Array, kind: str) -> Payload:
    rows = node.rows(kind, scope)
    loss, score = node.losses(scope, private).evaluate(shared, rows)
    return {"loss": _capped(loss), "score": _capped(score), "counts": rows.counts}


@operation
def local_objective(node: Node, scope: Scope, shared: Array, private: Array) -> Payload:
    return {"value": node.losses(scope, private).value(shared)}


@operation
def steepness(node: Node, scope: Scope) -> Payload:
    """Each client's loss and squared gradient norm at the shared starting point."""
    learner, n = node.learner(scope), node.shard.rows.n_clients
    losses = node.losses(scope, np.tile(learner.initial_private(), (n, 1)))
    W = np.tile(learner.initial(), (n, 1))
    return {"value": losses.value(W), "slope": np.square(losses.gradient(W)).sum(axis=1)}


@operation
def score_candidates(node: Node, scope: Scope, table: Array, picks: Array, private: Array) -> Payload:
    return {"losses": _capped(node.losses(scope, private).candidate_losses(table, picks))}


@operation
def local_pass(
    node: Node,
    scope: Scope,
    shared: Array,
    private: Array,
    anchor: Array,
    strength: Array,
    first: int,
    count: int,
) -> Payload:
    losses = node.losses(scope, private)
    for round_number in range(first, first + count):
        shared = losses.proximal(anchor, strength, shared, round_number)
    return {"shared": node.told(scope, shared, first), "private": losses.private}


@operation
def pooled_sums(
    node: Node, scope: Scope, table: Array, picks: Array, private: Array, hessians: bool
) -> Payload:
    """For each model of the table, its members' losses and derivatives, summed over their rows."""
    losses = node.losses(scope, private)
    W, shard = table[picks], losses.shard
    factors = shard.rows.counts / np.where(shard.weights > 0, shard.weights, 1)
    values, slopes = losses.value(W), losses.gradient(W)
    if (liars := node.liars(scope)) and liars.lying.any():
        # A liar tilts its loss until its lie is the minimiser.
        tilt = liars.lying[:, None] * losses.gradient(
            liars.tell(np.tile(liars.learner.initial(), (len(W), 1)), 0)
        )
        values, slopes = values - np.einsum("ij,ij->i", tilt, W), slopes - tilt
    gradients = np.zeros(table.shape)
    np.add.at(gradients, picks, factors[:, None] * slopes)
    sums = {"values": np.bincount(picks, factors * values, len(table)), "gradients": gradients}
    return sums | {"hessians": losses.pooled_hessians(picks, len(table))} if hessians else sums


@operation
def export(node: Node, scope: Scope, shared: Array, private: Array) -> Payload:
    exported = node.losses(scope, private).export(shared)
    return {"exported": exported and [np.frombuffer(item, np.uint8) for item in exported]}


def _capped(losses: Array) -> Array:
    return np.fmin(losses, WORST_LOSS)
