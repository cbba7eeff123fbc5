"""One model for each set of clients, trained on all their rows without moving any."""

from contextlib import closing, suppress

import numpy as np
from scipy import optimize, sparse

from fedgtv.arrays import Array
from fedgtv.federation.clients import Clients
from fedgtv.federation.handles import Models
from fedgtv.federation.operation import PerClient
from fedgtv.federation.operations import LocalTraining, PooledSums
from fedgtv.methods.base import round_budget
from fedgtv.models.least_squares import symmetric_solver

LARGEST_HESSIANS = 30_000_000  # numbers; past this, gradients alone are cheaper
NARROW = 200  # up to this many parameters a Hessian is cheap, however few the rows
HISTORY, HISTORY_NUMBERS = 20, 5_000_000  # the steps that L-BFGS remembers, and their most numbers
MOST_GRADIENT_ROUNDS = 500


def pool(
    clients: Clients,
    models: Models,
    labels: Array,
    start: Array | None = None,
    *,
    tol: float = 1e-6,
    rounds: int | None = None,
) -> Array:
    """Minimise the mean loss over the rows of each label's clients, and give `models` the result.

    `start` and the result have a vector for each label. Quadratic losses take one round trip unless the
    rows are wide or sparse, other convex ones L-BFGS, and the rest federated averaging. `rounds` limits the
    last two.
    """
    learner = clients.learner
    table = np.tile(learner.initial(), (labels.max() + 1, 1)) if start is None else start
    if learner.quadratic and _affords_hessians(clients, len(table)):
        sums = _sums(clients, models, np.zeros(table.shape), labels, hessians=True)
        table = -symmetric_solver(sums["hessians"])(sums["gradients"][..., None])[..., 0]
    elif learner.convex and "gradient" in learner.offers:
        table = _descend(clients, models, table, labels, tol, rounds or MOST_GRADIENT_ROUNDS)
    else:
        clients.assign(models, table, labels)
        state = {"table": table}
        for _ in clients.rounds(rounds or round_budget(clients), models, state):
            state["table"] = average(clients, models, labels, state["table"])
        return state["table"]
    clients.assign(models, table, labels)
    return table


def average(
    clients: Clients, models: Models, labels: Array, table: Array, passes: int = 1, strength: float = 0.0
) -> Array:
    """A round of federated averaging within each label. One that nobody is heard from keeps its model."""
    training = LocalTraining(passes, strength, groups=PerClient(labels), n_groups=len(table))
    means = clients.run(training, models, among=_believed(clients)).get("parameters", table)
    table = np.where(np.isnan(means), table, means)
    clients.assign(models, table, labels)
    return table


def label_means(vectors: Array, labels: Array, counts: Array) -> Array:
    """Means weighted by rows; a label whose clients have no rows weights them equally."""
    weights = np.where(np.bincount(labels, counts)[labels] > 0, counts, 1.0)
    weights /= np.bincount(labels, weights)[labels]
    return sparse.csr_array((weights, (labels, np.arange(len(labels))))) @ vectors


def _affords_hessians(clients: Clients, n_labels: int) -> bool:
    """Whether they are small, or at least no larger than the rows themselves."""
    size, rows = clients.learner.size, 0 if clients.schema.sparse else clients.roster.counts.sum()
    return n_labels * size**2 <= LARGEST_HESSIANS and (size <= NARROW or n_labels * size <= rows)


def _descend(clients: Clients, models: Models, table: Array, labels: Array, tol: float, limit: int) -> Array:
    best = {"value": np.inf, "table": table}

    def objective(flat: Array) -> tuple[float, Array]:
        if next(rounds, None) is None:
            raise _OutOfRounds
        sums = _sums(clients, models, flat.reshape(table.shape), labels, hessians=False)
        if (value := sums["values"].sum()) <= best["value"]:
            best.update(value=value, table=flat.reshape(table.shape).copy())
        return value, sums["gradients"].ravel()

    limits = {"gtol": tol, "ftol": 1e-15, "maxcor": int(np.clip(HISTORY_NUMBERS // table.size, 3, HISTORY))}
    with closing(clients.rounds(limit, models, everyone=True)) as rounds, suppress(_OutOfRounds):
        optimize.minimize(objective, table.ravel(), jac=True, method="L-BFGS-B", options=limits)
    return np.asarray(best["table"])


class _OutOfRounds(Exception):
    pass


def _sums(clients: Clients, models: Models, table: Array, labels: Array, hessians: bool) -> dict[str, Array]:
    """Each label's mean loss over its rows, with derivatives."""
    clients.assign(models, table, labels)
    sums = clients.run(PooledSums(PerClient(labels), len(table), hessians), models, among=_believed(clients))
    rows = np.maximum(np.bincount(labels, clients.counts, len(table)), 1)
    return {name: (total.T / rows).T for name, total in sums.items()}


def _believed(clients: Clients) -> Array | None:
    return None if clients.excluded is None else ~clients.excluded


def without_excluded(clients: Clients, vectors: Array) -> Array:
    """For clustering: excluded clients get copies of others' vectors, since their own would form clusters."""
    if (excluded := clients.excluded) is None:
        return vectors
    sources = np.arange(len(excluded))
    sources[excluded] = np.resize(sources[~excluded], excluded.sum())
    return vectors[sources]
