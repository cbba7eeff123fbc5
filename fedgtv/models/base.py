"""What a model is to the rest of the package.

A `Model` is what the user chooses. Sized for the data it becomes a `Learner`, and given the rows of a node's
clients that becomes `Losses`, on which solvers work. W is (clients, size): one coupled vector a client.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from fedgtv.arrays import Array
from fedgtv.data.encoding import Encoding
from fedgtv.data.rows import Rows
from fedgtv.data.scaling import Scaling
from fedgtv.errors import InputError


@dataclass(frozen=True)
class Schema:
    """What every party knows about the encoded data. It has moments only if the model asks for them."""

    task: str
    n_classes: int
    feature_shape: tuple[int, ...]
    seed: int
    feature_mean: list[float] | None = None
    feature_covariance: list[list[float]] | None = None
    sparse: bool = False
    """Whether the encoded features are a sparse matrix."""
    scaling: dict[str, Any] | None = None
    """For the built-in linear models, the stored `Scaling` of the encoded rows."""

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Schema":
        return cls(**{**stored, "feature_shape": tuple(stored["feature_shape"])})


@dataclass(frozen=True)
class Shard:
    """A node's clients: their rows, each loss's factor, their positions in the federation and their ids."""

    rows: Rows
    weights: Array
    positions: Array
    ids: Sequence[Any]

    def where(self, keep: Array) -> "Shard":
        return replace(self, rows=self.rows.where(keep))


@dataclass(frozen=True)
class Curvature:
    """The clients' Hessians H_i, shifted by s_i I.

    `solve` applies an approximate inverse. `multiply` is None where that inverse is exact.
    """

    solve: Callable[[Array], Array]
    multiply: Callable[[Array], Array] | None


class Losses(ABC):
    """The local losses L_i of a shard: weight times mean loss over the rows, and 0 for a client without rows.

    `private` (clients, private size) is each client's uncoupled state, such as a personal head. The node sets
    it before a call and keeps it afterwards; it never goes to a neighbour. Anything else must be a cache.
    """

    offsets: Array | None = None
    """(clients, classes) log class shares, where the learner adds them to the scores."""

    def __init__(self, shard: Shard) -> None:
        self.shard = shard
        self.private: Array = np.empty((shard.rows.n_clients, 0))

    @abstractmethod
    def evaluate(self, W: Array, rows: Rows) -> tuple[Array, Array]:
        """Each client's plain mean loss and mean score (squared error, or accuracy) on rows of its own."""

    @abstractmethod
    def proximal(self, anchor: Array, strength: Array, at: Array, round_number: int) -> Array:
        """One local pass from `at` towards argmin L_i(w) + strength_i / 2 ||w - anchor_i||^2.

        For a convex learner it is the minimiser, or that of an upper bound of L_i touching it at `at`.
        """

    def value(self, W: Array) -> Array:
        return self.shard.weights * self.evaluate(W, self.shard.rows)[0]

    def candidate_losses(self, table: Array, picks: Array) -> Array:
        """(clients, c): each client's plain mean loss on its own rows under the vectors `table[picks[i]]`."""
        return np.column_stack([self.evaluate(table[column], self.shard.rows)[0] for column in picks.T])

    def export(self, W: Array) -> list[bytes] | None:
        """What each client's predictions need besides its vectors, if anything. Never a pickle."""
        return None

    # A learner lists in `offers` which of these it has.

    def gradient(self, W: Array) -> Array:
        raise NotImplementedError

    def smoothness(self) -> Array:
        """(clients,) Lipschitz constants of the gradients."""
        raise NotImplementedError

    def curvature(self, W: Array, shift: Array) -> Curvature:
        raise NotImplementedError

    def pooled_hessians(self, labels: Array, n_labels: int) -> Array:
        """For a quadratic learner: the Hessian of the loss summed over the rows of each label's clients."""
        raise NotImplementedError


class Learner(ABC):
    """A model sized for the data."""

    size: int
    offers: frozenset[str] = frozenset()
    convex = False
    """Whether solvers can reach a minimiser, rather than train for a budget of rounds."""
    quadratic = False
    parametric = True
    """False where the coupled vector holds predictions."""
    has_personal_layers = False
    ridge: float | None = None
    """None where the model has no ridge that `with_ridge` could change."""
    scaling: Scaling | None = None
    """How the rows can be standardised; None where the model cannot train on such rows."""
    row_scaling: Scaling | None = None
    """How the rows that this learner is given have been standardised."""

    def initial(self) -> Array:
        """(size,): where every client starts."""
        return np.zeros(self.size)

    def initial_private(self) -> Array:
        return np.empty(0)

    @cached_property
    def blocks(self) -> dict[str, slice]:
        """Where each layer lies in the coupled vector, in order."""
        return {"all": slice(0, self.size)}

    def for_stored(self, size: int) -> "Learner":
        """The learner that reads the vectors of a stored run, which have `size` entries."""
        return self

    def module(self, w: Array, private: Array, exported: bytes | None) -> Any:
        raise InputError("only a PyTorch model has a module; use predict or parameters")

    def with_ridge(self, ridge: float) -> "Learner":
        raise NotImplementedError

    def with_class_shares(self, pseudo_counts: Sequence[float] | None = None) -> "Learner":
        """The learner with each client's log class shares on its outputs, if it can have them."""
        return self

    @abstractmethod
    def losses(self, shard: Shard) -> Losses: ...

    @abstractmethod
    def outputs(self, w: Array, private: Array, exported: bytes | None, X: Array) -> Array:
        """One client's values (rows,), or its class scores (rows, classes), of which the largest wins."""


class Model(ABC):
    """A kind of local model with its settings."""

    needs_moments = False

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def task(self) -> str | None:
        """ "regression", "classification", or None where the target decides."""
        return None

    def encoded(self, encoding: Encoding) -> "Model":
        """The model with any raw rows that it holds encoded like the training rows."""
        return self

    def with_class_shares(self, pseudo_counts: Sequence[float] | None = None) -> "Model":
        """The model with each client's log class shares on its outputs, if it can have them."""
        return self

    @abstractmethod
    def prepare(self, schema: Schema) -> Learner:
        """Size the model for the data, or raise `InputError` if it does not suit them."""


def row_scores(outputs: Array, y: Array) -> Array:
    """Each row's squared error, or whether its class is right."""
    return (outputs - y) ** 2 if outputs.ndim == 1 else (outputs.argmax(axis=1) == y).astype(float)
