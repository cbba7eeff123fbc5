"""Read an undirected graph from a list of its edges."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from fedgtv.arrays import Array
from fedgtv.data.cells import locate, parse_numbers, to_numbers
from fedgtv.data.ids import check_distinct, look_alikes
from fedgtv.data.io.delimited import SAMPLE_LINES
from fedgtv.data.io.files import DELIMITERS, File, as_text, is_parquet, name_key, read_cells
from fedgtv.data.io.headers import UNNAMED, below_header, find_header, table_rows
from fedgtv.errors import FedGTVWarning, InputError, some, unknown

END_NAMES = (("source", "target"), ("from", "to"), ("src", "dst"), ("node1", "node2"), ("node 1", "node 2"))
WEIGHT_NAMES = ("weight", "weights", "w", "similarity", "strength")
SUGGESTED_FROM = 10_000  # looking for a close id among more would be slow


class EdgeList(NamedTuple):
    node_ids: list[Any]
    matrix: sparse.csr_array  # symmetric, in the order of node_ids


def read_edges(path: File, node_ids: Sequence[Any] | None = None) -> EdgeList:
    """Read lines of source, target and optionally weight, with or without a header.

    Ids match `node_ids` by their text; without `node_ids`, they come in order of first appearance.
    An edge listed twice with one weight counts once, a self-loop is dropped, and weight 0 is no edge.
    """
    known = None if node_ids is None else check_distinct(node_ids, "node")
    edges, notes = _read_rows(path, known)
    ends = [edges["source"], edges["target"]]
    for end in ends:
        if (blank := (end == "").to_numpy()).any():
            raise InputError(f"{locate(end, blank)} is empty, but an edge needs two nodes")
    alternating = pd.concat(ends).iloc[np.arange(2 * len(edges)).reshape(2, -1).T.ravel()]
    codes, texts = pd.factorize(alternating)
    if known is not None:
        positions = known.get_indexer(texts)
        if (positions < 0).any():
            first = np.argmax(positions[codes] < 0)
            error = unknown("node", alternating.iloc[first], known[:SUGGESTED_FROM])
            raise InputError(f"line {alternating.index[first]} of {path} has the {error}")
        codes = positions[codes]
    else:
        notes += look_alikes(texts, "nodes")
        odd = texts[~texts.str.fullmatch("-?[0-9]+")]
        if 0 < 4 * len(odd) <= len(texts):
            notes.append(f"Kept {some(odd)} as nodes, although the other ids are whole numbers.")
    ids = texts.tolist() if node_ids is None else list(node_ids)
    matrix = _symmetric(edges, np.sort(codes.reshape(-1, 2), axis=1), len(ids), notes)
    for note in notes:
        warnings.warn(note, FedGTVWarning, stacklevel=2)
    return EdgeList(ids, matrix)


def _read_rows(path: File, known: pd.Index | None) -> tuple[pd.DataFrame, list[str]]:
    """The columns source, target and, if there is one, weight."""
    name = Path(path).name
    rows = read_cells(path, delimiters=DELIMITERS + " ", comments=True)
    notes = rows.attrs["notes"]
    if is_parquet(path):
        rows = as_text(rows)
    else:
        line = find_header(rows)
        body = rows.loc[line:]
        body = body.loc[:, (body != "").any()]
        if body.shape[1] < 2:
            raise InputError(f"{name} needs two columns, the source and the target of each edge")
        _refuse_other_formats(body, name)
        if _starts_with_header(body, known, name):
            rows = below_header(rows, line, name)
            notes = rows.attrs["notes"]
        else:
            rows = _without_header(rows, body, name, notes)
    if rows.empty:
        raise InputError(f"{name} lists no edge")
    chosen = _choose_columns(rows, name)
    return rows[chosen].set_axis(["source", "target", "weight"][: len(chosen)], axis=1), notes


def _refuse_other_formats(body: pd.DataFrame, name: str) -> None:
    head = body.iloc[:SAMPLE_LINES]
    if head.shape[1] > 2 and head.iloc[:, 2].str.startswith("{").all():
        raise InputError(f"{name} holds networkx's edge attributes; write it with write_weighted_edgelist")
    if head.iloc[:, 0].str.fullmatch(r"\S+ +\S+ +\d+").all() and head.iloc[:, 1].str.isdigit().all():
        raise InputError(f"{name} has spaces between its cells and decimal commas; use tabs or points")


def _is_number(cells: pd.Series) -> Array:
    return ~parse_numbers(cells, ".")[1]


def _named_ends(names: Sequence[str]) -> list[str] | None:
    spelling = {name_key(name): name for name in names}
    return next(([spelling[a], spelling[b]] for a, b in END_NAMES if a in spelling and b in spelling), None)


def _starts_with_header(body: pd.DataFrame, known: pd.Index | None, name: str) -> bool:
    first, rest = body.iloc[0], body.iloc[1:, :2]
    if _named_ends(first.tolist()) or any(name_key(cell) in WEIGHT_NAMES for cell in first.iloc[2:]):
        return True
    ends = first.iloc[:2]
    if known is not None and ends.isin(known).any():
        return False
    if rest.isin(ends.tolist()).any(axis=None) or _is_number(first).any() or rest.empty:
        return False
    if known is not None or len(first) > 2 or _is_number(rest.iloc[:1000, 0]).all():
        return True
    raise InputError(
        f"line {first.name} of {name}, {some(first)}, could be a header or an edge; "
        "make the first line source,target"
    )


def _without_header(rows: pd.DataFrame, body: pd.DataFrame, name: str, notes: list[str]) -> pd.DataFrame:
    above = rows.loc[: body.index[0] - 1]
    if (wide := (above != "").sum(axis=1) > 1).any():
        raise InputError(
            f"line {wide.idxmax()} of {name} has fewer cells than the lines below; is a weight missing?"
        )
    if (above != "").any(axis=None):
        notes.append(f"Skipped the lines of {name} above line {body.index[0]}.")
    if body.shape[1] > 3:
        raise InputError(
            f"{name} has {body.shape[1]} columns; add a header that names source, target and weight"
        )
    named = body.set_axis(["source", "target", "weight"][: body.shape[1]], axis=1)
    return table_rows(named, [], name, notes)


def _choose_columns(rows: pd.DataFrame, name: str) -> list[str]:
    weights = [column for column in rows if name_key(column) in WEIGHT_NAMES]
    others = [column for column in rows if column not in weights and not column.startswith(UNNAMED)]
    ends = _named_ends(others) or others[:2]
    if len(ends) < 2 or len(weights) > 1 or (len(others) > 2 and not _named_ends(others)):
        raise InputError(
            f"{name} has the columns {some(rows)}; call them source, target and optionally weight"
        )
    for column in others:
        if not weights and column not in ends and name_key(column) != "id" and _is_number(rows[column]).all():
            raise InputError(
                f"column {column!r} of {name} may or may not be a weight; call it weight, or remove it"
            )
    return ends + weights


def _symmetric(edges: pd.DataFrame, pairs: Array, n_nodes: int, notes: list[str]) -> sparse.csr_array:
    def describe(row: Any) -> str:
        source, target = edges.iloc[row, :2]
        return f"the edge {source!r} - {target!r} on line {edges.index[row]}"

    weights = to_numbers(edges["weight"]) if "weight" in edges else np.ones(len(edges))
    if (bad := ~(weights >= 0)).any():
        row = np.argmax(bad)
        raise InputError(
            f"{describe(row)} has the weight {edges['weight'].iloc[row]!r}; it must be 0 or more"
        )
    loops = pairs[:, 0] == pairs[:, 1]
    if loops.any():
        notes.append(f"Dropped {loops.sum():,} self-loops, such as {describe(np.argmax(loops))}.")
    _, firsts, inverse = np.unique(
        pairs[:, 0] * n_nodes + pairs[:, 1], return_index=True, return_inverse=True
    )
    earlier = firsts[inverse]
    if (clash := (weights != weights[earlier]) & ~loops).any():
        row = np.argmax(clash)
        raise InputError(
            f"{describe(row)} has the weight {weights[row]:g}, but {weights[earlier[row]]:g} on line "
            f"{edges.index[earlier[row]]}; edges are undirected, so give each pair one weight"
        )
    repeats = (earlier != np.arange(len(edges))) & ~loops
    if repeats.any():
        notes.append(
            f"Counted {repeats.sum():,} repeated edges once, such as {describe(np.argmax(repeats))}."
        )
    keep = ~loops & ~repeats & (weights > 0)
    upper = sparse.coo_array((weights[keep], tuple(pairs[keep].T)), shape=(n_nodes, n_nodes))
    return sparse.csr_array(upper + upper.T)
