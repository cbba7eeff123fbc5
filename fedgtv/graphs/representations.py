"""The vectors that clients release. A client without rows releases zeros."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from fedgtv.arrays import Array
from fedgtv.data.rows import Rows
from fedgtv.errors import InputError
from fedgtv.graphs.base import Representation
from fedgtv.models.base import Learner, Losses, Schema
from fedgtv.support import checks

LENGTH = 256


def sketch(vectors: Any, length: int, seed: int) -> Array:
    """Shorten vectors to `length` by a CountSketch, which keeps squared distances on average.

    Each entry is added, with a random sign, to one of the outputs: one operation an entry.
    """
    size = vectors.shape[1]
    if size <= length:
        return dense(vectors)
    generator = np.random.default_rng([seed, size])
    buckets, signs = generator.permutation(size) % length, generator.choice([-1.0, 1.0], size)
    projection = sparse.csr_array((signs, buckets, np.arange(size + 1)), shape=(size, length))
    if sparse.issparse(vectors):
        return dense(vectors @ projection)
    step = max(1, 2_000_000 // size)  # SciPy copies the dense factor
    return np.vstack([vectors[i : i + step] @ projection for i in range(0, max(len(vectors), 1), step)])


def dense(values: Any) -> Array:
    return values.toarray() if sparse.issparse(values) else values


def flat_features(rows: Rows) -> Any:
    """(rows, features), sparse where the rows are."""
    return rows.flat


def label_columns(y: Array, schema: Schema) -> Array:
    """(rows, 1) values, or (rows, classes) indicators."""
    if schema.task == "regression":
        return y[:, None].astype(float)
    return (y[:, None] == np.arange(schema.n_classes)).astype(float)


@dataclass(frozen=True)
class Gradient(Representation):
    """The gradient of the mean loss at the shared starting point, or the local fit if the model has none."""

    length: int = LENGTH

    def __post_init__(self) -> None:
        checks.whole("length", self.length)

    def compute(self, losses: Losses, learner: Learner, schema: Schema) -> Array:
        if "gradient" not in learner.offers:
            return LocalFit(self.length).compute(losses, learner, schema)
        shard, private = losses.shard, losses.private
        losses.private = private.copy()
        try:
            gradients = losses.gradient(np.tile(learner.initial(), (shard.rows.n_clients, 1)))
        finally:
            losses.private = private
        # A loss's factor says how much a client counts, not what its data look like.
        factors = (shard.rows.counts > 0) / np.where(shard.weights > 0, shard.weights, np.inf)
        return sketch(gradients, self.length, schema.seed) * factors[:, None]


@dataclass(frozen=True)
class LocalFit(Representation):
    """w - w0, after `passes` passes from the start w0 on: mean loss + strength / 2 ||w - w0||^2."""

    length: int = LENGTH
    passes: int = 5
    strength: float = 0.1

    def __post_init__(self) -> None:
        checks.whole("length", self.length)
        checks.whole("passes", self.passes)
        checks.number("strength", self.strength)

    def compute(self, losses: Losses, learner: Learner, schema: Schema) -> Array:
        shard, private = losses.shard, losses.private
        start = np.tile(learner.initial(), (shard.rows.n_clients, 1))
        strength = self.strength * np.where(shard.weights > 0, shard.weights, 1.0)
        W, losses.private = start.copy(), private.copy()
        try:
            for number in range(1 if learner.quadratic else self.passes):
                W = losses.proximal(start, strength, W, number)
        finally:
            losses.private = private
        return sketch(W - start, self.length, schema.seed) * (shard.rows.counts > 0)[:, None]


@dataclass(frozen=True)
class Moments(Representation):
    """The means and standard deviations of features and labels, and cov(x, y) / std(y).

    Classes count as indicator columns. Plain means of products would mostly show a client's class shares.
    """

    length: int = LENGTH

    def __post_init__(self) -> None:
        checks.whole("length", self.length)

    def compute(self, losses: Losses, learner: Learner, schema: Schema) -> Array:
        rows = losses.shard.rows
        X, labels = flat_features(rows), label_columns(rows.y, schema)
        shares = 1 / rows.counts[rows.owner]

        def mean(values: Array, weights: Array = shares) -> Array:
            entries = weights, np.arange(len(weights)), rows.offsets
            return dense(sparse.csr_array(entries, shape=(rows.n_clients, len(weights))) @ values)

        def describe(values: Any) -> tuple[Array, Array, Array]:
            centre = mean(values)
            if sparse.issparse(values):  # centred labels are enough for the covariances
                return centre, np.sqrt((mean(values.astype(float) ** 2) - centre**2).clip(0)), values
            centred = values - centre[rows.owner]
            return centre, np.sqrt(mean(centred**2)), centred

        (x_mean, x_std, X), (y_mean, y_std, labels) = describe(X), describe(labels)
        labels /= np.where(y_std > 0, y_std, 1)[rows.owner]
        parts = [x_mean, x_std, y_mean, y_std, *(mean(X, shares * column) for column in labels.T)]
        return sketch(np.hstack(parts), self.length, schema.seed)


@dataclass(frozen=True)
class Encoder(Representation):
    """The user's own function from one client's training rows (X, y) to a vector of fixed length."""

    function: Callable[[Array, Array], ArrayLike]
    length: int = LENGTH

    def __post_init__(self) -> None:
        checks.whole("length", self.length)

    def compute(self, losses: Losses, learner: Learner, schema: Schema) -> Array:
        shard = losses.shard
        holders = np.flatnonzero(shard.rows.counts).tolist()
        vectors = [self._encode(shard.ids[client], *shard.rows.of(client)) for client in holders]
        size = len(vectors[0]) if vectors else 0
        result = np.zeros((shard.rows.n_clients, size))
        for client, vector in zip(holders, vectors, strict=True):
            if len(vector) != size:
                raise InputError(
                    f"the encoder gave {len(vector)} numbers for client {str(shard.ids[client])!r} "
                    f"and {size} for client {str(shard.ids[holders[0]])!r}"
                )
            result[client] = vector
        return sketch(result, self.length, schema.seed)

    def _encode(self, client: object, X: Array, y: Array) -> Array:
        try:
            vector = np.array(self.function(dense(X).copy(), y.copy()), dtype=float).ravel()
        except Exception as error:
            raise InputError(f"the encoder failed on client {str(client)!r}: {error!r}") from error
        if not vector.size or not np.isfinite(vector).all():
            raise InputError(f"the encoder gave no vector of finite numbers for client {str(client)!r}")
        return vector
