"""What an operation can send back, and how the nodes' parts of it are put together."""

from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from fedgtv.arrays import Array
from fedgtv.federation.messages import Payload


class Reduction(ABC):
    """One entry of an operation's reply."""

    values: Array

    @abstractmethod
    def part(self, counts: Array) -> Payload:
        """What leaves a node whose clients have `counts` training rows."""


@dataclass(frozen=True)
class Each(Reduction):
    """Every client's own value. The coordinator gets (all clients, ...), with zeros for those not heard.

    Parameters
    ----------
    values : ndarray of shape (clients, ...)
    """

    values: Array

    def part(self, counts: Array) -> Payload:
        return {"kind": "each", "values": self.values}


@dataclass(frozen=True)
class Max(Reduction):
    """The largest of the clients' values, entry by entry.

    Parameters
    ----------
    values : ndarray of shape (clients, ...)
    """

    values: Array

    def part(self, counts: Array) -> Payload:
        return {"kind": "max", "values": self.values.max(axis=0, keepdims=True)}


@dataclass(frozen=True)
class Sum(Reduction):
    """The sum of the clients' values.

    Parameters
    ----------
    values : ndarray of shape (clients, ...)
    groups : ndarray of shape (clients,), optional
        A number below `n_groups` for each client. The coordinator then gets a sum for each group.
    n_groups : int, optional
    """

    values: Array
    groups: Array | None = None
    n_groups: int | None = None

    def part(self, counts: Array) -> Payload:
        return _summed("sum", self.values, np.ones(len(counts)), self.groups, self.n_groups)


@dataclass(frozen=True)
class Mean(Reduction):
    """The weighted mean of the clients' values; NaN where no client of any weight was heard.

    Parameters
    ----------
    values : ndarray of shape (clients, ...)
    weights : ndarray of shape (clients,), optional
        By default, each client's number of training rows.
    groups : ndarray of shape (clients,), optional
        A number below `n_groups` for each client. The coordinator then gets a mean for each group.
    n_groups : int, optional
    """

    values: Array
    weights: Array | None = None
    groups: Array | None = None
    n_groups: int | None = None

    def part(self, counts: Array) -> Payload:
        weights = counts if self.weights is None else self.weights
        return _summed("mean", self.values, weights, self.groups, self.n_groups)


@dataclass(frozen=True)
class Total(Reduction):
    """A sum over the node's clients that the operation has taken itself, as is cheaper for large terms.

    Simulated conditions cannot delay, compress or falsify one client's share of it.

    Parameters
    ----------
    values : ndarray
    groups : ndarray, optional
        The distinct group, below `n_groups`, of each row of `values`.
    n_groups : int, optional
    """

    values: Array
    groups: Array | None = None
    n_groups: int | None = None

    def part(self, counts: Array) -> Payload:
        values = self.values[None] if self.groups is None else self.values
        return {"kind": "sum", "values": values, "groups": self.groups, "n_groups": self.n_groups}


def _summed(kind: str, values: Array, weights: Array, groups: Array | None, n_groups: int | None) -> Payload:
    n, flat = len(values), values.reshape(len(values), -1)
    weights = np.asarray(weights, np.result_type(values, np.float32))
    if groups is None or n == 1:  # a node with one client would spend longer on the grouping than the sum
        sums, totals = (weights @ flat)[None], weights.sum(keepdims=True)
    else:
        groups, places = np.unique(groups, return_inverse=True)
        sums, totals = (
            sparse.csr_array((weights, (places, np.arange(n)))) @ flat,
            np.bincount(places, weights),
        )
    part = {"kind": kind, "values": sums.reshape(len(sums), *values.shape[1:]), "groups": groups}
    return part | {"n_groups": n_groups} | ({"weights": totals} if kind == "mean" else {})


class Reply(dict[str, Array]):
    """An operation's combined results by name. `heard` marks the clients that took part."""

    heard: Array


def form(part: Payload, n_clients: int) -> tuple[object, ...]:
    """What must be the same in every node's part. Raises `ValueError` or the like if it is unsound."""
    kind, values, groups = part["kind"], part["values"], part.get("groups")
    length = n_clients if kind == "each" else 1 if groups is None else len(groups)
    arrays = [values, part["weights"]] if kind == "mean" else [values]
    sound = kind in ("each", "max", "sum", "mean") and all(
        len(array) == length and np.isfinite(array).all() for array in arrays
    )
    if groups is not None:
        sound &= groups.dtype.kind in "iu" and bool(((groups >= 0) & (groups < part["n_groups"])).all())
    if not sound:
        raise ValueError("the part is unsound")
    return kind, values.shape[1:], part.get("n_groups")


def usual_form(forms: list[tuple[object, ...]]) -> tuple[object, ...]:
    return Counter([one for one in forms if not is_blank(one)] or forms).most_common(1)[0][0]


def is_blank(form: tuple[object, ...]) -> bool:
    """A node without rows cannot know how long a user's encoder makes its vectors."""
    return form[:2] == ("each", (0,))


def combined(parts: list[Payload], owners: list[Array], n_clients: int) -> Array:
    """One entry of the reply, from the parts of nodes whose clients have the positions `owners`."""
    kind, first = parts[0]["kind"], parts[0]["values"]
    if kind == "max":
        return np.concatenate([part["values"] for part in parts]).max(axis=0)
    dtype = np.result_type(*(part["values"] for part in parts))
    if kind == "each":
        stacked = np.zeros((n_clients, *first.shape[1:]), dtype)
        for part, positions in zip(parts, owners, strict=True):
            stacked[positions] = part["values"]
        return stacked
    grouped = parts[0]["groups"] is not None
    n_groups = parts[0]["n_groups"] if grouped else 1
    sums, weights = np.zeros((n_groups, *first.shape[1:]), dtype), np.zeros(n_groups, dtype)
    for part in parts:
        rows = part["groups"] if grouped else slice(None)
        sums[rows] += part["values"]
        weights[rows] += part.get("weights", 0)
    if kind == "mean":
        sums = (sums.T / np.where(weights > 0, weights, np.nan)).T
    return sums if grouped else sums[0]
