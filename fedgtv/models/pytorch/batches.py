"""Rows as tensors: mini-batches for training, and parts for a pass over all of them."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from fedgtv.arrays import Array, keyed_uniform
from fedgtv.data.lazy import LazyFeatures
from fedgtv.data.rows import Rows
from fedgtv.models.base import Shard
from fedgtv.models.pytorch.layout import Clients
from fedgtv.models.pytorch.network import Network


def take(network: Network, rows: Rows, chosen: Array, draw: tuple[int, ...] = ()) -> list[Tensor]:
    """The features and targets of the `chosen` rows, which may have a leading axis of clients."""
    if isinstance(rows.X, np.ndarray):
        features = network.inputs(
            rows.X.take(chosen, axis=0) if rows.X.flags.c_contiguous else rows.X[chosen]
        )
    else:
        X = rows.X[chosen.ravel()]
        features = network.inputs(X.read(*draw) if isinstance(X, LazyFeatures) else X).unflatten(
            0, chosen.shape
        )
    return [features, network.targets(rows.y[chosen])]


def parts(network: Network, rows: Rows, clients: Clients) -> Iterator[tuple[float, Array]]:
    """The rows of clients of equal size, a few at a time, with each part's share."""
    count = int(np.max(rows.counts[clients]))
    for first in range(0, count, network.most_rows):
        ranks = np.arange(first, min(first + network.most_rows, count))
        yield len(ranks) / count, np.add.outer(rows.offsets[clients], ranks)


class Batches:
    """Each client goes through its rows in an order that depends only on the seed, the client and the round.

    With `steps` it goes round them in full batches. With `epochs` it reshuffles for each, and ends each with
    whatever rows remain, as a `DataLoader` does.
    """

    def __init__(
        self,
        network: Network,
        shard: Shard,
        number: int,
        *,
        steps: int | None = None,
        epochs: int | None = None,
        row_weights: Array | None = None,
    ) -> None:
        self.network, self.shard, self.number, self.row_weights = network, shard, number, row_weights
        settings, counts = network.settings, shard.rows.counts
        self.epochs = None if steps else epochs or settings.local_epochs
        self.sizes = np.minimum(counts, settings.batch_size)
        self.kinds = counts if self.epochs else self.sizes
        """Clients of one kind have batches of the same sizes."""
        self.steps = (
            self.epochs * -(-counts // settings.batch_size)
            if self.epochs
            else np.full(len(counts), steps or settings.steps)
        )

    def of(self, clients: Clients) -> Iterator[list[Tensor]]:
        """The batch of each step, for clients of one kind. It also sets the module's mode for that batch."""
        network = self.network
        for step, chosen in enumerate(self._chosen(np.atleast_1d(clients))):
            chosen = chosen[0] if isinstance(clients, int) else chosen
            network.set_mode(training=True, one_row=chosen.shape[-1] == 1)
            batch = take(network, self.shard.rows, chosen, (network.schema.seed, self.number, step))
            yield batch if self.row_weights is None else [*batch, network.numbers(self.row_weights[chosen])]

    def _chosen(self, clients: Array) -> Iterator[Array]:
        rows, size = self.shard.rows, int(self.sizes[clients[0]])
        starts, counts = rows.offsets[clients, None], rows.counts[clients, None]
        for epoch in range(self.epochs or 0):
            order = starts + self._order(clients, epoch)
            yield from np.split(order, np.arange(size, order.shape[1], size), axis=1)
        if not self.epochs:
            order = starts + self._order(clients, 0)
            ranks = np.arange(self.steps[clients[0]] * size) % counts
            yield from np.take_along_axis(order, ranks, axis=1).reshape(len(clients), -1, size).swapaxes(0, 1)

    def _order(self, clients: Array, epoch: int) -> Array:
        """(clients, most rows): each client's ranks shuffled, and then those that it lacks."""
        counts = self.shard.rows.counts[clients, None]
        ranks = np.arange(counts.max())
        positions = self.shard.positions[clients, None]
        draws = keyed_uniform(
            self.network.schema.seed, "batch", positions, self.number, ranks + epoch * counts
        )
        in_order = (ranks >= counts) | (counts <= self.network.settings.batch_size)
        return np.where(in_order, 1 + ranks, draws).argsort(axis=1)
