"""Keeping clients that may lie out of the learned graph. Nothing here knows who the liars are.

Choosing neighbours by loss keeps honest clients from picking a liar, but not a liar from picking them. So
each client is sent the model that it asks to be joined with, and trains from it. One whose answer lands much
further away than most answers do gets no edges.
"""

import numpy as np
from scipy import sparse

from fedgtv.arrays import Array
from fedgtv.errors import some
from fedgtv.federation.clients import Clients
from fedgtv.federation.handles import Models
from fedgtv.federation.operations import LocalTraining

FAR = 5.0  # times the median distance


def expects_attacks(clients: Clients) -> bool:
    conditions = clients.plan.conditions
    return bool(conditions and conditions.has_liars and clients.plan.learned)


def screened(
    clients: Clients, graph: sparse.csr_array, alpha: float, models: Models, offered: Array
) -> sparse.csr_array:
    """The graph without the edges of clients that stray from `offered`, though pulled as by `alpha` on it."""
    trial = clients.copy(models)
    clients.assign(trial, offered)
    answers = clients.run(LocalTraining(1, 2 * alpha * graph.sum() / clients.n_clients, "each"), trial)[
        "parameters"
    ]
    counts = clients.counts
    # The fewer its rows, the further noise alone carries an honest client.
    rows = np.clip(counts, 1, np.median(counts[counts > 0]))
    distances = np.linalg.norm(answers - offered, axis=1) * np.sqrt(rows)
    return without(graph, distances > FAR * np.median(distances[counts > 0]))


def chosen_means(parameters: Array, chosen: Array) -> Array:
    """The mean of the models that each client chose; -1 is no choice."""
    choosers, places = np.nonzero(chosen >= 0)
    shares = 1 / np.bincount(choosers)[choosers]
    means = sparse.csr_array((shares, (choosers, chosen[choosers, places])), (len(chosen),) * 2) @ parameters
    return means.astype(parameters.dtype)


def without(graph: sparse.csr_array, marked: Array) -> sparse.csr_array:
    others = sparse.diags_array(~marked * 1.0)
    return sparse.csr_array(others @ graph @ others).sorted_indices()


def shut_out(graph: sparse.csr_array) -> Array:
    """Screening leaves a client without edges."""
    return np.diff(graph.indptr) == 0


def verdict(clients: Clients, graph: sparse.csr_array) -> list[str]:
    """For the run's notes."""
    barred = np.flatnonzero(shut_out(graph) & expects_attacks(clients))
    names = some(clients.roster.ids[client] for client in barred)
    return [f"Vetting left client {names} without edges."] if len(barred) else []


def excluded(clients: Clients, graph: sparse.csr_array) -> Array | None:
    """The clients that are shut out of `graph`, and so count for nothing in clustering."""
    return shut_out(graph) if expects_attacks(clients) and graph.nnz else None


def second_chance(clients: Clients, barred: Array, labels: Array, centres: Array, models: Models) -> Array:
    """The labels, with each barred client in the cluster that it asks for. It is screened later."""
    picks = np.tile(np.arange(len(centres)), (len(labels), 1))
    return np.where(barred, clients.candidate_losses(centres, picks, models).argmin(axis=1), labels)
