"""The nodes to cluster, read from an edge list or from a table of features."""

import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.preprocessing import StandardScaler

from fedgtv.data.cells import locate, parse_numbers, to_numbers
from fedgtv.data.ids import check_distinct
from fedgtv.data.io.edges import read_edges
from fedgtv.data.io.files import as_text, find_column, name_key, read_lines
from fedgtv.data.io.headers import UNNAMED
from fedgtv.errors import FedGTVWarning, InputError, some

ID_NAMES = ("node", "node id", "id")


class Nodes(NamedTuple):
    ids: list[Any]
    data: Any  # (n, n) weights, or (n, d) features
    groups: pd.DataFrame | None


def read_graph(edges: Path, node_table: Path | None, node: str | None, group: str | None) -> Nodes:
    """The nodes are the table's, named by its first column unless another is the id column."""
    if node_table is None:
        return Nodes(*read_edges(edges), None)
    table = _read_table(node_table)
    ids, groups = _ids(table, _id_column(table, node) or table.columns[0]), _groups(table, group)
    return Nodes(ids, read_edges(edges, ids).matrix, groups)


def read_points(
    path: Path, node: str | None, group: str | None, features: str | None, standardize: bool
) -> Nodes:
    """Without an id column, the rows are numbered from 1."""
    table = _read_table(path)
    id_column, groups = _id_column(table, node), _groups(table, group)
    ids = _ids(table, id_column) if id_column else list(range(1, len(table) + 1))
    if features is None:
        names = _numeric_columns(table, [id_column, *(() if groups is None else groups)])
    else:
        names = _columns(table, features)
    rows = np.column_stack([to_numbers(table[name]) for name in names])
    for name, missing in zip(names, np.isnan(rows).T, strict=True):
        _refuse(table[name], missing, "a number; fill it in, or leave the column out of the features")
    return Nodes(ids, StandardScaler().fit_transform(rows) if standardize else rows, groups)


def read_pairs(path: Path, ids: list[Any]) -> list[tuple[Any, Any]]:
    pairs = sparse.triu(read_edges(path, ids).matrix)
    return [(ids[i], ids[j]) for i, j in zip(pairs.row, pairs.col, strict=True)]


def _read_table(path: Path) -> pd.DataFrame:
    table = as_text(read_lines(path))  # indexed by line, for messages
    for note in table.attrs["notes"]:
        warnings.warn(note, FedGTVWarning, stacklevel=2)
    if table.empty:
        raise InputError(f"{path} has no rows")
    return table


def _columns(table: pd.DataFrame, names: str) -> list[str]:
    """Names separated by commas, unless the whole text is one column's name."""
    return list(
        dict.fromkeys(find_column(table, n) for n in ([names] if names in table else names.split(",")))
    )


def _id_column(table: pd.DataFrame, node: str | None) -> str | None:
    if node is not None:
        return find_column(table, node)
    return next((name for key in ID_NAMES for name in table if name_key(name) == key), None)


def _ids(table: pd.DataFrame, name: str) -> list[str]:
    _refuse(table[name], (table[name] == "").to_numpy(), "an id")
    return check_distinct(table[name].tolist(), "node").tolist()


def _groups(table: pd.DataFrame, names: str | None) -> pd.DataFrame | None:
    if names is None:
        return None
    groups = table[_columns(table, names)]
    for _, cells in groups.items():
        _refuse(cells, (cells == "").to_numpy(), "a group; give such nodes a group of their own")
    return groups


def _numeric_columns(table: pd.DataFrame, taken: list[str | None]) -> list[str]:
    """Those that hold mostly numbers, so that a stray word in one is refused and not passed over."""
    others = [name for name in table if name not in taken]
    numeric = [
        name
        for name in others
        if not name.startswith(UNNAMED) and np.isnan(parse_numbers(table[name])[0]).mean() <= 0.5
    ]
    if not numeric:
        raise InputError(f"the table has no numeric feature among its columns {some(table)}")
    if skipped := [name for name in others if name not in numeric]:
        warnings.warn(
            f"Left out {some(skipped)}: only named numeric columns count.", FedGTVWarning, stacklevel=2
        )
    return numeric


def _refuse(cells: pd.Series, bad: np.ndarray, needed: str) -> None:
    if bad.any():
        raise InputError(f"{locate(cells, bad)} is missing, but every node needs {needed}")
