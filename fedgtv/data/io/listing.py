"""A graph as a file lists it, whatever the format, and its matrix."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from fedgtv.arrays import Array
from fedgtv.errors import InputError

SAME_WEIGHT = 1e-5  # relative: the two halves of a matrix may have been rounded differently


@dataclass(frozen=True)
class Listing:
    nodes: pd.Index  # ids as text
    pairs: Array  # (edges, 2), positions in `nodes`
    weights: Array
    form: str  # what was read, in words
    notes: list[str]
    lines: pd.Index | None = None  # where a text file has each edge
    written_weights: pd.Series | None = None  # as in the file, for messages
    is_matrix: bool = False  # which is expected to hold each edge twice
    numbered: bool = False  # the file has no ids, so `nodes` only counts its rows
    attributes: pd.DataFrame = field(default_factory=pd.DataFrame)  # a row a node

    def describe(self, row: Any) -> str:
        source, target = self.nodes[self.pairs[row]]
        return f"the edge {source!r} - {target!r}{self._place(row)}"

    def _place(self, row: Any) -> str:
        return "" if self.lines is None else f" on line {self.lines[row]}"

    def matrix(self, positions: Array, n_nodes: int) -> sparse.csr_array:
        """The symmetric weights, with each node at its position. Adds to `notes`."""
        weights, pairs = self.weights, np.sort(positions[self.pairs], axis=1).astype(np.int64)
        if (bad := ~(np.isfinite(weights) & (weights >= 0))).any():
            row = np.argmax(bad)
            written = f"{weights[row]:g}" if self.written_weights is None else self.written_weights.iloc[row]
            raise InputError(f"{self.describe(row)} has the weight {written!r}; it must be 0 or more")
        loops = pairs[:, 0] == pairs[:, 1]
        if loops.any():
            self.notes.append(
                f"Dropped {loops.sum():,} self-loops, such as {self.describe(np.argmax(loops))}."
            )
        _, firsts, inverse = np.unique(
            pairs[:, 0] * n_nodes + pairs[:, 1], return_index=True, return_inverse=True
        )
        earlier = firsts[inverse]
        if (clash := (np.abs(weights - weights[earlier]) > SAME_WEIGHT * weights) & ~loops).any():
            row = np.argmax(clash)
            raise InputError(
                f"{self.describe(row)} has the weight {weights[row]:g}, but {weights[earlier[row]]:g}"
                f"{self._place(earlier[row]) or ' elsewhere'}; "
                "edges are undirected, so give each pair one weight"
            )
        repeats = (earlier != np.arange(len(pairs))) & ~loops
        keep = ~loops & ~repeats & (weights > 0)
        if self.is_matrix and 0 < repeats.sum() < keep.sum():
            self.notes.append(
                f"The matrix is not symmetric: took {keep.sum() - repeats.sum():,} one-way entries for edges."
            )
        elif repeats.any() and not self.is_matrix:
            first = self.describe(np.argmax(repeats))
            self.notes.append(f"Counted {repeats.sum():,} repeated edges once, such as {first}.")
        upper = sparse.coo_array((weights[keep], tuple(pairs[keep].T)), shape=(n_nodes, n_nodes))
        return sparse.csr_array(upper + upper.T)


def numbers_from(first: int, count: int) -> pd.Index:
    return pd.RangeIndex(first, first + count).astype("str")


def matrix_listing(matrix: Any, nodes: pd.Index, form: str, notes: list[str], **more: Any) -> Listing:
    entries = sparse.coo_array(matrix, dtype=float)
    entries.sum_duplicates()
    entries.eliminate_zeros()
    return Listing(nodes, np.column_stack(entries.coords), entries.data, form, notes, is_matrix=True, **more)
