"""Check the arrays that a user gives, and stack them client after client."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from fedgtv.arrays import Array
from fedgtv.data.ids import check_distinct
from fedgtv.data.limits import check_cells
from fedgtv.data.rows import Rows
from fedgtv.errors import InputError, some, unknown


def as_array(values: Any, what: str) -> Array:
    """A NumPy array from a list, tensor, frame or sparse matrix."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
    if sparse.issparse(values):
        check_cells(values.shape[0], math.prod(values.shape[1:]), f"made dense, {what}")
        values = values.toarray()
    if np.ma.is_masked(values):
        raise InputError(f"{what} has masked values")
    try:
        return np.asarray(values)
    except ValueError:
        raise InputError(f"{what} has rows of different shapes; pad them to one shape") from None


def as_features(values: Any, what: str, *, keep_sparse: bool = False) -> Any:
    """Numbers, in an array or a `csr_array`. Integers stay integers, since they may be tokens."""
    if keep_sparse and sparse.issparse(values) and values.ndim == 2:
        X = sparse.csr_array(values, copy=True)
        X.sum_duplicates()
        X.eliminate_zeros()
    else:
        X = as_array(values, what)
    if X.dtype.kind in "iu" or X.dtype in (np.float32, np.float64):
        return X
    try:
        if X.dtype.kind in "bfO":
            return X.astype(np.float64)
    except (TypeError, ValueError):
        pass
    raise InputError(f"{what} must hold real numbers; from_frame encodes text, dates and missing cells")


def as_targets(values: Any, what: str, ndim: int = 1) -> Array:
    """One number, boolean or text per row."""
    y = as_array(values, what)
    if y.ndim == ndim + 1 and y.shape[-1] == 1:
        y = y[..., 0]
    if y.ndim != ndim:
        raise InputError(f"{what} has shape {y.shape}; give one value or class label per row")
    if y.dtype.kind == "O":
        if pd.isna(y).any():
            raise InputError(f"{what} has a missing value")
        if pd.api.types.infer_dtype(y) != "string":
            y = pd.Series(y.ravel()).infer_objects().to_numpy().reshape(y.shape)
            if y.size and y.dtype.kind == "O":
                raise InputError(f"{what} must hold only numbers or only text")
    if y.dtype.kind not in "biufUO":
        raise InputError(f"{what} must hold numbers or text, not {y.dtype}")
    return y.astype(
        {"b": bool, "i": np.int64, "u": np.int64, "f": np.float64}.get(y.dtype.kind, object), copy=False
    )


def ids_of(Xs: Any) -> list[Any]:
    if isinstance(Xs, Mapping):
        ids = [name.item() if isinstance(name, np.generic) else name for name in Xs]
        check_distinct(ids, "client")
    elif isinstance(Xs, pd.DataFrame | str) or sparse.issparse(Xs) or not hasattr(Xs, "__len__"):
        raise InputError("Xs must be a list or dict with an array per client; from_frame splits one table")
    else:
        ids = list(range(len(Xs)))
    if not ids:
        raise InputError("there are no clients")
    return ids


def in_client_order(values: Any, ids: list[Any], what: str, *, partial: bool = False) -> Any:
    """One entry per client, from a dict by id or a sequence. With `partial`, absent clients get []."""
    if isinstance(values, pd.Series):
        unlabelled = list(range(len(ids))) in (ids, values.index.tolist())
        values = values.tolist() if unlabelled and set(values.index) != set(ids) else values.to_dict()
    if isinstance(values, Mapping):
        known = set(ids)
        for name in values:
            if name not in known:
                raise unknown(f"client in {what}:", name, ids)
        if not partial and len(values) < len(ids):
            raise InputError(f"{what} lacks the clients {some(name for name in ids if name not in values)}")
        return [values.get(name, []) for name in ids]
    if isinstance(values, str) or not hasattr(values, "__len__"):
        raise InputError(f"{what} must be a list or dict with an entry per client")
    if len(values) != len(ids):
        raise InputError(f"{what} has {len(values):,} entries for {len(ids):,} clients")
    return values


def per_client(values: Any, ids: list[Any], what: str, ndim: int = 1) -> Array | None:
    if values is None:
        return None
    array = as_array(in_client_order(values, ids, what), what)
    if array.ndim != ndim:
        raise InputError(
            f"{what} has shape {array.shape}; give one {'vector' if ndim > 1 else 'label'} per client"
        )
    if (absent := pd.isna(array).reshape(len(ids), -1).any(axis=1)).any():
        raise InputError(f"{what} has a missing value for client {ids[np.argmax(absent)]!r}")
    return array


def stack(Xs: Any, ys: Any, ids: list[Any], *, test: bool = False) -> Rows:
    prefix = "test " if test else ""
    Xs = in_client_order(Xs, ids, f"{prefix}Xs", partial=test)
    ys = in_client_order(ys, ids, f"{prefix}ys", partial=test)
    if getattr(Xs, "ndim", 0) >= 2:
        X, y = as_features(Xs, f"{prefix}Xs"), as_array(ys, f"{prefix}ys")
        if y.shape[:2] != X.shape[:2]:
            raise InputError(
                f"{prefix}Xs has shape {X.shape} and ys {y.shape}; "
                "stacked arrays are (clients, rows, features) and (clients, rows)"
            )
        y = as_targets(y, f"{prefix}ys", ndim=2).ravel()
        rows = Rows(X.reshape(len(y), *(X.shape[2:] or (1,))), y, np.full(len(ids), X.shape[1]))
    else:
        rows = _concatenate(Xs, ys, ids, prefix)
    for name, values in (("X", rows.X), ("y", rows.y)):
        if (row := first_not_finite(values)) is not None:
            owner = ids[rows.owner[row]]
            raise InputError(
                f"{prefix}{name} of client {owner!r} has a NaN or infinite value in row {rows.rank[row]}"
            )
    return rows


def column_names(Xs: Any) -> list[str] | None:
    """The columns of the first client that has its rows in a DataFrame with named columns."""
    given = Xs.values() if isinstance(Xs, Mapping) else Xs if isinstance(Xs, list | tuple) else ()
    frame = next((X for X in given if isinstance(X, pd.DataFrame) and len(X)), None)
    named = frame is not None and frame.columns.is_unique and all(isinstance(name, str) for name in frame)
    return list(frame) if frame is not None and named else None


def first_not_finite(values: Any) -> int | None:
    """The first row with a NaN or an infinite value."""
    if sparse.issparse(values):
        cell = first_not_finite(values.data)
        return None if cell is None else int(np.searchsorted(values.indptr, cell, side="right") - 1)
    if values.dtype.kind != "f" or values.size == 0 or np.isfinite([values.min(), values.max()]).all():
        return None
    return int(np.argmin(np.isfinite(values).reshape(len(values), -1).all(axis=1)))


def _concatenate(Xs: Iterable[Any], ys: Iterable[Any], ids: list[Any], prefix: str) -> Rows:
    features: list[Array] = []
    targets: list[Array] = []
    counts = []
    columns: list[Any] = []
    for name, given, y in zip(ids, Xs, ys, strict=True):
        what = f"{prefix}X of client {name!r}"
        X = as_features(given, what, keep_sparse=True)
        y = as_targets(y, f"{prefix}y of client {name!r}")
        if X.ndim == 0 or X.shape[0] != len(y):
            raise InputError(f"{what} has shape {X.shape}, but its y has {len(y):,} rows")
        counts.append(len(y))
        if len(y) == 0:
            continue
        if isinstance(given, pd.DataFrame):
            columns = columns or list(given)
            if list(given) != columns:
                raise InputError(f"{what} has the columns {some(given)}, but earlier clients {some(columns)}")
        features.append(X[:, None] if X.ndim == 1 else X)
        targets.append(y)
        if features[-1].shape[1:] != features[0].shape[1:]:
            raise InputError(
                f"{what} has rows of shape {X.shape[1:]}, but earlier clients {features[0].shape[1:]}"
            )
        if (y.dtype == object) != (targets[0].dtype == object):
            raise InputError(f"{prefix}ys mixes text and numbers, first at client {name!r}")
    if not features:
        return Rows(np.empty((0, 0)), np.empty(0), np.array(counts))
    if any(map(sparse.issparse, features)):
        X = sparse.vstack(list(map(sparse.csr_array, features)), "csr")
    else:
        X = np.concatenate(features)
    return Rows(X, np.concatenate(targets), np.array(counts))


def stack_test(test: Any, ids: list[Any], train: Rows, names: list[str] | None) -> Rows | None:
    """Test rows from `(Xs, ys)`, or from a dict of `(X, y)` by client id."""
    if test is None:
        return None
    pairs = test.values() if isinstance(test, Mapping) else [test]
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise InputError("test must be (Xs, ys), or a dict from client id to (X, y)")
    if isinstance(test, Mapping):
        test = [{name: pair[side] for name, pair in test.items()} for side in (0, 1)]
    if names and (theirs := column_names(test[0])) and theirs != names:
        raise InputError(f"test rows have the columns {some(theirs)}, but training rows {some(names)}")
    return matching_test(stack(test[0], test[1], ids, test=True), train)


def matching_test(rows: Rows, train: Rows) -> Rows | None:
    if len(rows.y) == 0:
        return None
    if len(train.y) and rows.X.shape[1:] != train.X.shape[1:]:
        raise InputError(f"test rows have shape {rows.X.shape[1:]}, but training rows {train.X.shape[1:]}")
    if len(train.y) and (rows.y.dtype == object) != (train.y.dtype == object):
        raise InputError("test ys and ys must both be text or both be numbers")
    return rows
