"""The data of a federation."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from fedgtv.arrays import Array, keyed_uniform
from fedgtv.data.columns import Layout, Notation
from fedgtv.data.datasets import read_rows, sources_of, stated_task
from fedgtv.data.encoding import Encoding
from fedgtv.data.ids import id_hashes
from fedgtv.data.lazy import LazyFeatures
from fedgtv.data.limits import DENSE_CELLS
from fedgtv.data.rows import Rows
from fedgtv.data.stacking import (
    column_names,
    ids_of,
    in_client_order,
    matching_test,
    per_client,
    stack,
    stack_test,
)
from fedgtv.data.summaries import summarise
from fedgtv.data.tables import Attributes, Names, Table, as_list
from fedgtv.data.targets import check_task
from fedgtv.errors import InputError, unknown
from fedgtv.support import checks

DIGESTED_CELLS = 10**8


@dataclass(frozen=True, eq=False, repr=False)
class FederatedData:
    """Every client's rows, and what is known about the clients. Made by a `from_` method or `read_table`.

    groups, true_clusters: (n_clients,). true_parameters: (n_clients, d). attributes: a row per client.
    `train` and `test` hold raw values; `encode` gives what a model trains on.
    """

    client_ids: list[Any]
    train: Rows
    test: Rows | None = None
    groups: Array | None = None
    true_clusters: Array | None = None
    true_parameters: Array | None = None
    attributes: pd.DataFrame | None = None
    task: str | None = None
    layout: Layout | None = None
    notes: list[str] = field(default_factory=list)
    array_columns: list[str] | None = None
    """The names that arrays had as DataFrames."""

    @classmethod
    def from_arrays(
        cls,
        Xs: Any,
        ys: Any,
        groups: Any = None,
        test: Any = None,
        true_clusters: Any = None,
        true_parameters: Any = None,
        attributes: Any = None,
        *,
        task: str | None = None,
    ) -> "FederatedData":
        """Use arrays as given: lists, dicts keyed by client id, or one (clients, rows, ...) array each.

        `test` is `(Xs, ys)` in the same form, or a dict from client id to `(X, y)`.
        """
        check_task(task)
        ids = ids_of(Xs)
        train, names = stack(Xs, ys, ids), column_names(Xs)
        if attributes is not None:
            attributes = pd.DataFrame(attributes)
            positions = pd.Series(range(len(attributes)), attributes.index)
            attributes = attributes.iloc[list(in_client_order(positions, ids, "attributes"))].reset_index(
                drop=True
            )
        return cls(
            ids,
            train,
            stack_test(test, ids, train, names),
            per_client(groups, ids, "groups"),
            per_client(true_clusters, ids, "true_clusters"),
            per_client(true_parameters, ids, "true_parameters", ndim=2),
            attributes,
            task,
            array_columns=names,
        )

    @classmethod
    def from_frame(
        cls,
        df: pd.DataFrame,
        client: str,
        target: str,
        features: Names | None = None,
        group: str | None = None,
        *,
        task: str | None = None,
        categorical: Names | None = None,
        attributes: Attributes | None = None,
        test_share: float = 0.0,
        time: str | None = None,
        seed: int = 0,
        missing: Sequence[str | float] = (),
        decimal: str | None = None,
        day_first: bool | None = None,
    ) -> "FederatedData":
        """Split a table by its `client` column. docs/data.md gives the rule for each kind of column.

        features: by default, every column without another role that is not a date, an id or free text.
        categorical: features whose numbers are codes. attributes: client columns, or a table of clients.
        test_share: the share of each client's rows to hold out: the latest by `time`, or else at random.
        missing: further markers of a missing cell. decimal, day_first: how to read 1,234 and 01/02/2024.
        """
        check_task(task)
        _check_share(test_share)
        if decimal not in (None, ".", ","):
            raise unknown("decimal mark", decimal, ".,")
        day_first = None if day_first is None else checks.flag("day_first", day_first)
        table = Table(df, client, Notation(decimal, day_first, tuple(map(str, as_list(missing)))))
        data = cls(task=task, **table.split(target, features, group, task, categorical, attributes, time))
        return data.hold_out(test_share, seed) if test_share else data

    @classmethod
    def from_datasets(
        cls,
        datasets: Any,
        *,
        features: Names | None = None,
        target: str | None = None,
        test: Any = None,
        lazy: bool | None = None,
        **known: Any,
    ) -> "FederatedData":
        """Use PyTorch datasets or Flower Datasets partitions.

        Parameters
        ----------
        datasets, test : list or dict
            A dataset for each client. Items are ``(x, y)`` pairs or dicts.
        features, target : str, optional
            For dicts, the keys of the features (all others) and of the label ("label").
        lazy : bool, optional
            Whether features stay in the datasets and are read batch by batch, which redraws any augmentation.
            By default they do if they are random or larger than 1 GiB.
        **known
            Keywords of `from_arrays`, such as `groups`.

        Returns
        -------
        FederatedData
        """
        ids = ids_of(datasets)
        lazy = None if lazy is None else checks.flag("lazy", lazy)
        described = cls.from_arrays(*[{name: [] for name in ids}] * 2, **known)
        sources = sources_of(datasets, ids, features, target, "datasets")
        train = read_rows(sources, ids, lazy)
        if test is not None:
            test = read_rows(sources_of(test, ids, features, target, "test"), ids, lazy, test=True)
            test = matching_test(test, train)
        return replace(described, train=train, test=test, task=described.task or stated_task(sources, train))

    @property
    def n_clients(self) -> int:
        return len(self.client_ids)

    @property
    def counts(self) -> Array:
        """(n_clients,) training rows."""
        return self.train.counts

    @property
    def has_test(self) -> bool:
        return self.test is not None

    def __repr__(self) -> str:
        train, test = len(self.train.y), 0 if self.test is None else len(self.test.y)
        return f"FederatedData({self.n_clients:,} clients, {train:,} training rows, {test:,} test rows)"

    def take(self, positions: ArrayLike) -> "FederatedData":
        """The clients at these positions, in this order."""
        chosen = np.asarray(positions, dtype=np.int64)
        if np.array_equal(chosen, np.arange(self.n_clients)):
            return self

        def pick(values: Array | None) -> Array | None:
            return None if values is None else values[chosen]

        return replace(
            self,
            client_ids=[self.client_ids[position] for position in chosen.tolist()],
            train=self.train.take(chosen),
            test=None if self.test is None else self.test.take(chosen),
            groups=pick(self.groups),
            true_clusters=pick(self.true_clusters),
            true_parameters=pick(self.true_parameters),
            attributes=None
            if self.attributes is None
            else self.attributes.iloc[chosen].reset_index(drop=True),
        )

    def hold_out(self, share: float, seed: int = 0) -> "FederatedData":
        """Make `share` of each client's training rows the test rows, in place of any earlier ones.

        A client keeps at least one row. It gives up its latest rows if the table has a `time`, and else
        random ones that depend only on the seed and its id.
        """
        _check_share(share)
        checks.whole("seed", seed, 0)
        rows = self.train
        kept = np.maximum(rows.counts - np.floor(share * rows.counts + 0.5), 1)
        keep = rows.rank < kept[rows.owner]
        if keep.all():
            return replace(self, test=None)
        by_time = self.layout is not None and self.layout.by_time
        if not by_time:
            draws = keyed_uniform(seed, "hold out", id_hashes(self.client_ids)[rows.owner], rows.rank)
            keep[np.lexsort((draws, rows.owner))] = keep.copy()
        which = "each client's latest" if by_time else "at random within each client"
        note = f"Held out {np.count_nonzero(~keep):,} of {len(keep):,} rows, {which}."
        return replace(self, train=rows.where(keep), test=rows.where(~keep), notes=[*self.notes, note])

    def fingerprint(self) -> str:
        """A digest that changes when any of the data does."""
        digest = hashlib.sha256(repr((self.client_ids, self.task, self.layout)).encode())
        arrays = [self.groups, self.true_clusters, self.true_parameters]
        for rows in (self.train, self.test):
            arrays += [None] if rows is None else [rows.X, rows.y, rows.counts]
        if self.attributes is not None:
            arrays += [
                self.attributes.columns.to_numpy(),
                *(cells.to_numpy() for _, cells in self.attributes.items()),
            ]
        for array in arrays:
            digest.update(repr(None if array is None else (array.shape, array.dtype.str)).encode())
            for part in () if array is None else _digested(array):
                digest.update(np.ascontiguousarray(part).data)
        return digest.hexdigest()

    def summary(self) -> dict[str, Any]:
        """What a node releases for `Encoding.from_summaries`: counts, moments, categories and labels."""
        return summarise(self.train, self.layout, self.task) | {"array_columns": self.array_columns}

    def encode(self, encoding: Encoding) -> tuple[Rows, Rows | None]:
        """(training rows, test rows) in the model's units. A label unseen in training has index -1."""
        test = None if self.test is None else encoding.rows(self.test, self.layout)
        return encoding.rows(self.train, self.layout), test


def _digested(array: Any) -> Iterator[Array]:
    """Sparse rows count like their dense form, unless that is too large to go through."""
    if isinstance(array, LazyFeatures):
        yield from array.chunks()
    elif not sparse.issparse(array):
        yield pd.util.hash_array(array.ravel().astype(object)) if array.dtype.kind in "OMm" else array
    elif array.shape[0] * array.shape[1] > DIGESTED_CELLS:
        yield from (array.indptr.astype(np.int64), array.indices.astype(np.int64), array.data)
    else:
        step = max(1, DENSE_CELLS // max(array.shape[1], 1))
        yield from (array[first : first + step].toarray() for first in range(0, array.shape[0], step))


def _check_share(share: float) -> None:
    if not isinstance(share, Real) or not 0 <= share < 1:
        raise InputError(f"the share of rows to hold out must be at least 0 and below 1, not {share!r}")
