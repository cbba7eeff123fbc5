"""Graphs from what is known about the clients: where they are, and what they are like."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from fedgtv.arrays import Array
from fedgtv.data.cells import to_text
from fedgtv.data.io.files import find_column
from fedgtv.errors import InputError, some, unknown
from fedgtv.graphs.base import Clients, GraphRule
from fedgtv.graphs.spaces import Globe, Space
from fedgtv.graphs.sparsifiers import SPARSIFIERS, Sparsifier
from fedgtv.support import plugins

MOST_INDICATORS = 128  # a column with more categories gets random codes of this length
NEWCOMER = "the new client"
ATTRIBUTE = "client attribute"


@dataclass(frozen=True, kw_only=True)
class DomainRule(GraphRule):
    """Places clients by their attributes. `k`, `radius` and `bandwidth` are the sparsifier's settings.

    The sparsifier defaults to "radius" if a radius is set, to "rbf" if a bandwidth is, and else to "knn".
    """

    sparsifier: str | None = None
    k: int | None = None
    radius: float | None = None
    bandwidth: float | None = None

    uses_rows = False

    def __post_init__(self) -> None:
        self._sparsifier()

    def build(self, clients: Clients) -> sparse.csr_array:
        return self._sparsifier().link(self.space(self._select(clients.attributes), clients.ids))

    def link_newcomer(self, known: pd.DataFrame | None, attributes: Mapping[str, Any]) -> tuple[Array, Array]:
        """The edges that the newcomer would have had as the federation's last client."""
        table = self._select(known)
        if absent := [name for name in table if name not in attributes]:
            raise InputError(f"{NEWCOMER} needs the attributes {some(absent)}")
        row = pd.DataFrame({name: _like(table[name], attributes[name]) for name in table})
        ids = [*range(len(table)), NEWCOMER]
        edges = self._sparsifier().link(self.space(pd.concat([table, row], ignore_index=True), ids))[[-1]]
        return edges.indices, edges.data

    @abstractmethod
    def needs(self) -> Sequence[str] | None:
        """The columns that the rule reads, or None for all."""

    @abstractmethod
    def space(self, table: pd.DataFrame, ids: Sequence[Any]) -> Space:
        """The clients as points. No seed enters, so that a newcomer meets the same space as the run did."""

    def _select(self, attributes: pd.DataFrame | None) -> pd.DataFrame:
        if attributes is None or attributes.columns.empty:
            raise InputError(
                "this graph is built from client attributes; give the data some with `attributes`"
            )
        names = self.needs() or attributes.columns
        return pd.DataFrame({name: attributes[find_column(attributes, name, ATTRIBUTE)] for name in names})

    def _sparsifier(self) -> Sparsifier:
        settings = {"k": self.k, "radius": self.radius, "bandwidth": self.bandwidth}
        settings = {key: value for key, value in settings.items() if value is not None}
        implied = "radius" if "radius" in settings else "rbf" if "bandwidth" in settings else "knn"
        name = implied if self.sparsifier is None else self.sparsifier
        if not isinstance(name, str) or name not in SPARSIFIERS:
            raise unknown("sparsifier", name, SPARSIFIERS)
        return plugins.construct(f"{name} sparsifier", SPARSIFIERS[name], settings)


@dataclass(frozen=True)
class Coordinates(DomainRule):
    """Great-circle distance in kilometres, from two attributes in decimal degrees."""

    latitude: str = "latitude"
    longitude: str = "longitude"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(isinstance(name, str) for name in self.needs()) or self.latitude == self.longitude:
            raise InputError("latitude and longitude must name two different client attributes")

    def needs(self) -> Sequence[str]:
        return self.latitude, self.longitude

    def space(self, table: pd.DataFrame, ids: Sequence[Any]) -> Space:
        north = _radians(table[self.latitude], -90, 90, ids)
        east = _radians(table[self.longitude], -180, 360, ids)
        ring = np.cos(north)
        return Globe(np.column_stack([ring * np.cos(east), ring * np.sin(east), np.sin(north)]), 0)


@dataclass(frozen=True)
class Attributes(DomainRule):
    """Euclidean distance over `columns` (default: all the attributes).

    Numbers and dates count in standard deviations. Text, truth values and the `categorical` columns
    add 1 to the squared distance where they differ.
    """

    columns: Sequence[str] | None = None
    categorical: Sequence[str] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "categorical", _names("categorical", self.categorical))
        if self.columns is not None:
            object.__setattr__(self, "columns", _names("columns", self.columns))
            if not self.columns:
                raise InputError("columns is empty; leave it out to use all the client attributes")

    def needs(self) -> Sequence[str] | None:
        return self.columns

    def space(self, table: pd.DataFrame, ids: Sequence[Any]) -> Space:
        categorical = {find_column(table, name, "categorical column") for name in self.categorical}
        parts = []
        for name, raw in table.items():
            column = raw.infer_objects()
            _refuse(column, column.isna().to_numpy(), "a value", ids)
            is_number = column.dtype.kind in "iufMm" and name not in categorical
            parts.append(_standardised(column, ids) if is_number else _category_points(column))
        return Space(np.hstack(parts), 0)


def _names(setting: str, value: Any) -> tuple[str, ...]:
    if not (isinstance(value, str) or pd.api.types.is_list_like(value, allow_sets=False)):
        raise InputError(f"{setting} must be a list of attribute names, not {value!r}")
    return (value,) if isinstance(value, str) else tuple(value)


def _like(column: pd.Series, value: Any) -> pd.Series:
    """A newcomer's value as the kind of thing that the column holds, lest "3" turn numbers into text."""
    kind, cell = column.infer_objects().dtype.kind, pd.Series([value])
    try:
        return pd.to_numeric(cell) if kind in "iuf" else cell.astype(column.dtype) if kind in "Mm" else cell
    except (TypeError, ValueError):
        expected = "number" if kind in "iuf" else "time"
        raise InputError(f"{NEWCOMER} needs a {expected} for {column.name!r}, not {value!r}") from None


def _refuse(column: pd.Series, bad: Array, expected: str, ids: Sequence[Any]) -> None:
    if bad.any():
        first = int(bad.argmax())
        who = NEWCOMER if ids[first] is NEWCOMER else f"client {str(ids[first])!r}"
        raise InputError(f"{who} needs {expected} for {column.name!r}, not {str(column.iloc[first])!r}")


def _radians(column: pd.Series, low: int, high: int, ids: Sequence[Any]) -> Array:
    degrees = pd.to_numeric(column, errors="coerce").to_numpy(dtype=float, na_value=np.nan)
    _refuse(column, ~((degrees >= low) & (degrees <= high)), f"decimal degrees from {low} to {high}", ids)
    return np.radians(degrees)


def _standardised(column: pd.Series, ids: Sequence[Any]) -> Array:
    values = pd.to_numeric(column).to_numpy(dtype=float)
    _refuse(column, ~np.isfinite(values), "a finite number", ids)
    spread = values.std()
    is_constant = spread <= 1e-12 * np.abs(values).max()
    return ((values - values.mean()) / (np.inf if is_constant else spread))[:, None]


def _category_points(column: pd.Series) -> Array:
    """Points 1 apart for different categories; about 1 apart where there are very many."""
    codes, categories = pd.factorize(to_text(column))
    if len(categories) <= MOST_INDICATORS:
        return np.eye(len(categories))[codes] / math.sqrt(2)
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (len(categories), MOST_INDICATORS))
    return signs[codes] / math.sqrt(2 * MOST_INDICATORS)
