"""From clusters and a pull towards them to a GTVMin problem, and what a run reports about them."""

import numpy as np
from scipy import sparse
from scipy.special import softmax

from fedgtv.arrays import Array
from fedgtv.federation.clients import Clients
from fedgtv.methods.gtvmin.membership_graph import membership_graph, sure_clients

CLEAR = 2.0  # standard errors
DEGREE = 6
LISTENING = 1e-3
WORST_LOSS = 5  # times that of guessing


def capped(loss_sums: Array, rows: Array, n_classes: int) -> Array:
    """(clients, candidates) validation losses in which no client with wild features outweighs all others."""
    return np.fmin(loss_sums, WORST_LOSS * np.log(max(n_classes, 2)) * rows[:, None])


def posterior(loss_sums: Array, labels: Array) -> Array:
    """Memberships, from each client's summed loss under each cluster's model and the clusters' sizes.

    A cluster that is nobody's likeliest is left out.
    """
    scores = np.log(np.bincount(labels)) - loss_sums
    return softmax(scores[:, np.unique(scores.argmax(axis=1))], axis=1)


def graph_and_weights(
    clients: Clients, memberships: Array, degree: int = DEGREE
) -> tuple[sparse.csr_array, Array]:
    """A graph in which a client's edges weigh about 1 in all, and weights that count every row alike."""
    counts = clients.counts
    keys = np.random.default_rng(clients.schema.seed).integers(2**63, size=len(counts)).astype(np.uint64)
    sure = sure_clients(memberships, counts > 0)
    weights = np.maximum(counts, 1) / counts.mean() * np.where(sure, 1, LISTENING)
    return membership_graph(memberships, sure, keys, degree, LISTENING), weights


def structure(labels: Array, differ_inside: bool) -> str:
    """A few clients that stand alone are outliers. A few pairs among them may be chance."""
    sizes = np.bincount(labels)
    if (sizes > 2).sum() > 1 or ((sizes > 1).sum() > 1 and not differ_inside and sizes.min() > 1):
        return "clusters"
    return "continuum" if differ_inside or sizes.max() <= len(labels) / 2 else "shared"


def notes_on_loners(clients: Clients, labels: Array) -> list[str]:
    alone = np.flatnonzero(np.bincount(labels)[labels] == 1)
    if not 0 < len(alone) < len(labels) / 2:
        return []
    names = ", ".join(repr(str(clients.roster.ids[client])) for client in alone[:5])
    more = f" and {len(alone) - 5} more" if len(alone) > 5 else ""
    return [f"These clients' rows are unlike all others', so each trains alone: {names}{more}."]


def clusters_in_words(count: int) -> str:
    return "one shared model" if count == 1 else f"{count} clusters"
