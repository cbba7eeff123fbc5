"""Sensitive attributes as one group code per node."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd

from fedgtv.errors import InputError, some


@dataclass(frozen=True)
class Groups:
    codes: np.ndarray  # (n,), from 0 to h - 1
    names: list[str]  # (h,)

    @property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.codes)

    def table(self, labels: np.ndarray, k: int) -> np.ndarray:
        """The (k, h) counts of each group in each cluster."""
        h = len(self.names)
        return np.bincount(labels * h + self.codes, minlength=k * h).reshape(k, h)


def in_node_order(attributes: Any, graph: Any) -> Any:
    """For a networkx graph, line up groups that are keyed by node: a dict, or a pandas object's index."""
    if not isinstance(graph, nx.Graph):
        return attributes
    if isinstance(attributes, Mapping) and any(node in attributes for node in graph):
        attributes = pd.Series(attributes)
    if not isinstance(attributes, pd.Series | pd.DataFrame):
        return attributes
    positions = {node: position for position, node in enumerate(attributes.index)}
    absent = [node for node in graph if node not in positions]
    if absent and not attributes.index.equals(pd.RangeIndex(len(graph))):
        raise InputError(f"groups are matched to a graph's nodes by their index, which lacks {some(absent)}")
    return attributes if absent else attributes.iloc[[positions[node] for node in graph]]


def encode_groups(attributes: Any, n: int) -> Groups:
    """Code (n,) values, or the intersections of the columns of an (n, a) table. None is one group."""
    if attributes is None:
        return Groups(np.zeros(n, dtype=np.intp), ["all"])
    if not pd.api.types.is_list_like(attributes, allow_sets=False):
        raise InputError(f"groups must hold one value or one row for each node, not {attributes!r}")
    try:
        frame = pd.DataFrame(attributes)
    except ValueError as error:
        raise InputError(f"groups must hold one value or one row for each node: {error}") from error
    if len(frame) != n or frame.shape[1] == 0:
        raise InputError(f"groups has shape {frame.shape}, but needs one row for each of the {n} nodes")
    missing = np.flatnonzero(frame.isna().any(axis=1))
    if len(missing):
        raise InputError(f"the group of node {missing[0]} is missing; give such nodes a group of their own")
    codes = np.zeros(n, dtype=np.intp)
    for _, column in frame.items():
        column_codes, values = pd.factorize(column, sort=True)
        _, first, codes = np.unique(
            codes * len(values) + column_codes, return_index=True, return_inverse=True
        )
    return Groups(codes, [" & ".join(map(str, row)) for row in frame.iloc[first].itertuples(index=False)])
