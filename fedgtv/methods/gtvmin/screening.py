"""Keeping clients that may lie out of the learned graph. Nothing here knows who the liars are.

Choosing neighbours by loss keeps honest clients from picking a liar, but not a liar from picking them. So
each client is sent the model that it asks to be joined with, and trains from it. One whose answer lands much
further away than most answers do gets no edges.
"""

from dataclasses import replace

import numpy as np
from scipy import sparse

from fedgtv.arrays import Array
from fedgtv.errors import some
from fedgtv.federation.clients import Trainer
from fedgtv.federation.rounds import Models

FAR = 5.0  # times the median distance


def is_wary(trainer: Trainer) -> bool:
    conditions = trainer.plan.conditions
    return bool(conditions and conditions.has_liars and trainer.plan.learned)


def vetted(trainer: Trainer, graph: sparse.csr_array, alpha: float, offered: Models) -> sparse.csr_array:
    """The graph without the edges of clients that stray from `offered`, though pulled as by `alpha` on it."""
    strength = np.full(trainer.n_clients, 2 * alpha * graph.sum() / trainer.n_clients)
    answers = trainer.local_pass(offered, offered.shared, strength, 1)
    counts = trainer.counts
    # The fewer its rows, the further noise alone carries an honest client.
    rows = np.clip(counts, 1, np.median(counts[counts > 0]))
    distances = np.linalg.norm(answers.shared - offered.shared, axis=1) * np.sqrt(rows)
    return without(graph, distances > FAR * np.median(distances[counts > 0]))


def chosen_means(models: Models, chosen: Array) -> Models:
    """The mean of the models that each client chose; -1 is no choice."""
    clients, places = np.nonzero(chosen >= 0)
    shares = 1 / np.bincount(clients)[clients]
    means = sparse.csr_array((shares, (clients, chosen[clients, places])), (len(chosen),) * 2) @ models.shared
    return replace(models, shared=means.astype(models.shared.dtype))


def without(graph: sparse.csr_array, clients: Array) -> sparse.csr_array:
    others = sparse.diags_array(~clients * 1.0)
    return sparse.csr_array(others @ graph @ others).sorted_indices()


def shut_out(graph: sparse.csr_array) -> Array:
    """Vetting leaves a client without edges."""
    return np.diff(graph.indptr) == 0


def verdict(trainer: Trainer, graph: sparse.csr_array) -> list[str]:
    """For the run's notes."""
    barred = np.flatnonzero(shut_out(graph) & is_wary(trainer))
    names = some(trainer.federation.roster.ids[client] for client in barred)
    return [f"Vetting left client {names} without edges."] if len(barred) else []


def set_aside(trainer: Trainer, models: Models, graph: sparse.csr_array) -> tuple[Trainer, Models]:
    """For clustering: clients shut out of `graph` count for nothing.

    They get copies of other clients' vectors, since their own would make clusters of them.
    """
    if not is_wary(trainer) or not graph.nnz:
        return trainer, models
    barred = shut_out(graph)
    sources = np.arange(len(barred))
    sources[barred] = np.resize(sources[~barred], barred.sum())
    return replace(trainer, barred=barred), replace(models, shared=models.shared[sources])


def second_chance(trainer: Trainer, barred: Array, labels: Array, centres: Array, private: Array) -> Array:
    """The labels, with each barred client in the cluster that it asks for. It has still to pass `vetted`."""
    picks = np.tile(np.arange(len(centres)), (len(labels), 1))
    return np.where(barred, trainer.candidate_losses(centres, picks, private).argmin(axis=1), labels)
