"""How many rows of each class a client gets. `stock` is the number of rows that each class has."""

import numpy as np

from fedgtv.arrays import Array
from fedgtv.datasets.population import apportion, largest_remainders
from fedgtv.errors import InputError


def by_dirichlet(rng: np.random.Generator, stock: Array, alpha: float, sizes: Array) -> Array:
    """Each class is split over the clients in Dirichlet(alpha) proportions, tilted by `sizes`."""
    quotas = largest_remainders(sizes.sum(), stock)
    weights = rng.dirichlet(np.full(len(sizes), alpha), len(stock)) * sizes
    counts = np.column_stack([largest_remainders(*pair) for pair in zip(quotas, weights, strict=True)])
    # Drawing again until nobody is empty need not end, so an empty client takes a row of its likeliest class.
    totals = counts.sum(axis=1)
    for client in np.flatnonzero(totals == 0):
        spare = counts * (totals > 1)[:, None]
        label = np.where(spare.any(axis=0), weights[:, client], -1).argmax()
        for who, change in ((spare[:, label].argmax(), -1), (client, 1)):
            counts[who, label] += change
            totals[who] += change
    return counts


def by_few_classes(rng: np.random.Generator, stock: Array, per_client: int, sizes: Array) -> Array:
    """Each client holds `per_client` classes, and the numbers of the classes' holders differ by at most 1."""
    holds, holders = np.zeros((len(sizes), len(stock)), bool), np.zeros(len(stock), np.int64)
    for client in rng.permutation(len(sizes)):
        holds[client, np.argsort(holders + rng.random(len(stock)))[:per_client]] = True
        holders += holds[client]
    quotas = largest_remainders(sizes.sum(), stock)
    if (quotas < holders).any():
        label = int((holders - quotas).argmax())
        raise InputError(
            f"a class with {quotas[label]:,} training rows cannot go to {holders[label]:,} clients; "
            "lower classes_per_client or n_clients, or raise n_rows"
        )
    counts = np.zeros(holds.shape, np.int64)
    for label, members in enumerate(holds.T):
        counts[members, label] = apportion(quotas[label], sizes[members])
    return counts


def in_own_shares(train_counts: Array, stock: Array, size: int) -> Array:
    """`size` rows for each client, in the class shares of its training rows."""
    wanted = train_counts * (stock > 0)
    return np.array([largest_remainders(size, row) if row.any() else row for row in wanted])


def deal(rng: np.random.Generator, pool: Array, labels: Array, counts: Array) -> Array:
    """Rows of `pool`, client after client, in the numbers of the (clients, classes) table `counts`."""
    stock = _Stock(pool, labels, counts.shape[1])
    return np.concatenate([rng.permutation(stock.take(taken)) for taken in counts])


def deal_by_shares(
    rng: np.random.Generator, pool: Array, labels: Array, shares: Array, sizes: Array
) -> tuple[Array, Array]:
    """Each client draws `sizes` rows from its own class `shares`, while the classes last.

    Returns the rows, client after client, and their numbers by client and class.
    """
    stock, counts, dealt = _Stock(pool, labels, shares.shape[1]), np.zeros(shares.shape, np.int64), {}
    for client in rng.permutation(len(sizes)):  # the last clients get what is left, so nobody is always last
        taken, left = counts[client], stock.sizes - stock.used
        while (short := sizes[client] - taken.sum()) > 0:
            weights = (shares[client] + 1e-12) * (taken < left)
            taken[:] = np.minimum(taken + rng.multinomial(short, weights / weights.sum()), left)
        dealt[client] = rng.permutation(stock.take(taken))
    return np.concatenate([dealt[client] for client in range(len(sizes))]), counts


class _Stock:
    """The rows of `pool` by class. A class that runs out starts again from its first row."""

    def __init__(self, pool: Array, labels: Array, n_classes: int) -> None:
        self.rows = pool[np.argsort(labels[pool], kind="stable")]
        self.sizes = np.bincount(labels[pool], minlength=n_classes)
        self.starts, self.used = np.cumsum(self.sizes) - self.sizes, np.zeros_like(self.sizes)

    def take(self, counts: Array) -> Array:
        classes = np.repeat(np.arange(len(counts)), counts)
        ranks = self.used[classes] + np.arange(len(classes)) - (np.cumsum(counts) - counts)[classes]
        self.used += counts
        return self.rows[self.starts[classes] + ranks % self.sizes[classes]]
