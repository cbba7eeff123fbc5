"""All that a run produces, as plain data."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd
from scipy import sparse

from fedgtv.arrays import Array
from fedgtv.data import Encoding
from fedgtv.models.base import Schema


@dataclass(frozen=True)
class Trained:
    """One baseline's models: "parameters", "private" and, if it finds any, "clusters"."""

    arrays: dict[str, Array]
    exported: list[bytes] | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Results:
    """Whatever has a row per client follows the order of `ids`. docs/run-folder.md describes each part."""

    summary: dict[str, Any]
    ids: list[Any]
    columns: dict[str, Array]
    """A value per client: its rows, group, clusters, losses and scores."""
    arrays: dict[str, Array]
    """ "parameters" and "private"; with clusters, also "cluster_parameters" and "coordinates"."""
    graph: sparse.csr_array
    history: pd.DataFrame
    encoding: Encoding
    schema: Schema
    attributes: pd.DataFrame | None = None
    exported: list[bytes] | None = field(default=None, repr=False)
    """What each client's predictions need besides its vectors: a fitted estimator, or its class shares."""
    baselines: dict[str, Trained] = field(default_factory=dict, repr=False)
    curves: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=["method", "round", "bytes"]))

    def client_table(self) -> pd.DataFrame:
        return pd.DataFrame({"client": pd.Series(self.ids), **self.columns})
