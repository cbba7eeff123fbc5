"""One model for each set of clients, trained on all their rows without moving any."""

import numpy as np
from scipy import optimize, sparse

from fedgtv.arrays import Array
from fedgtv.federation.clients import Trainer
from fedgtv.federation.rounds import Models

LARGEST_HESSIANS = 30_000_000  # numbers; past this, gradients alone are cheaper
MOST_GRADIENT_ROUNDS = 500


def pool(
    trainer: Trainer,
    labels: Array,
    start: Models | None = None,
    *,
    tol: float = 1e-6,
    rounds: int | None = None,
) -> tuple[Array, Models]:
    """Minimise the mean loss over the rows of each label's clients.

    Returns a vector a label, (labels.max() + 1, size), and the clients' models. Quadratic losses take one
    round trip, other convex ones L-BFGS, and the rest federated averaging; `rounds` limits the last two.
    """
    learner, start = trainer.learner, start or trainer.initial()
    table = label_means(start.shared, labels, trainer.counts)
    if trainer.plan.privacy:  # the members' mean costs no further privacy
        return table, Models(table[labels], start.private)
    if learner.quadratic and table.size * learner.size <= LARGEST_HESSIANS:
        sums = _sums(trainer, np.zeros(table.shape), labels, start.private, hessians=True)
        table = -(
            np.linalg.pinv(sums["hessians"], rtol=1e-11, hermitian=True) @ sums["gradients"][..., None]
        )[..., 0]
    elif learner.convex and "gradient" in learner.offers:
        table = _descend(trainer, table, labels, start.private, tol, rounds or MOST_GRADIENT_ROUNDS)
    else:
        for round_number in range(1, 1 + (rounds or trainer.solver.default_rounds)):
            start = Models(table[labels], start.private)
            start = trainer.local_pass(start, start.shared, np.zeros(len(labels)), round_number)
            table = label_means(start.shared, labels, trainer.counts)
    return table, Models(table[labels], start.private)


def label_means(vectors: Array, labels: Array, counts: Array) -> Array:
    """Means weighted by rows; a label whose clients have no rows weights them equally."""
    weights = np.where(np.bincount(labels, counts)[labels] > 0, counts, 1.0)
    weights /= np.bincount(labels, weights)[labels]
    return sparse.csr_array((weights, (labels, np.arange(len(labels))))) @ vectors


def _descend(trainer: Trainer, table: Array, labels: Array, private: Array, tol: float, rounds: int) -> Array:
    def objective(flat: Array) -> tuple[float, Array]:
        sums = _sums(trainer, flat.reshape(table.shape), labels, private, hessians=False)
        return sums["values"].sum(), sums["gradients"].ravel()

    limits = {"gtol": tol, "ftol": 1e-15, "maxfun": rounds, "maxcor": 20}
    result = optimize.minimize(objective, table.ravel(), jac=True, method="L-BFGS-B", options=limits)
    return result.x.reshape(table.shape)


def _sums(trainer: Trainer, table: Array, labels: Array, private: Array, hessians: bool) -> dict[str, Array]:
    """Each label's mean loss over its rows, with derivatives."""
    federation, size = trainer.federation, table.shape[1]
    shapes = {"values": (), "gradients": (size,)} | ({"hessians": (size, size)} if hessians else {})
    if trainer.barred is not None:  # their sums go to a spare row
        picks = np.where(trainer.barred, len(table), labels)
        requests = trainer.table_requests(np.vstack([table, table[:1]]), picks, private)
    else:
        requests = trainer.table_requests(table, labels, private)
    replies = federation.ask(
        "pooled_sums",
        lambda node: {**requests[node][1], "hessians": hessians},
        lambda node: {name: (len(requests[node][0]), *shape) for name, shape in shapes.items()},
    )
    sums = {name: np.zeros((len(table) + 1, *shape)) for name, shape in shapes.items()}
    for node, reply in replies.items():
        for name, total in sums.items():
            total[requests[node][0]] += reply[name]
    per_client = table[0].nbytes + sum(total[0].nbytes for total in sums.values())
    trainer.ledger.record(len(labels) * per_client, federation.wire_bytes)
    rows = np.maximum(np.bincount(labels, trainer.counts), 1)
    return {name: (total[:-1].T / rows).T for name, total in sums.items()}
