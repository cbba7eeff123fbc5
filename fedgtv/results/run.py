"""A finished run, as users hold it."""

import math
from collections.abc import Mapping
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd

from fedgtv.arrays import Array
from fedgtv.config.options import Plan
from fedgtv.data import Encoding
from fedgtv.data.cells import to_numbers
from fedgtv.data.ids import id_texts, number_ids
from fedgtv.data.io.files import find_column
from fedgtv.errors import InputError, some
from fedgtv.evaluation.results import Results
from fedgtv.graphs.matrices import to_networkx
from fedgtv.models.base import Learner, Model
from fedgtv.results.folder.claim import claim
from fedgtv.results.folder.reading import read_run
from fedgtv.results.folder.writing import write_run
from fedgtv.results.joining import Newcomer, join
from fedgtv.results.predictions import Predictor


class Run:
    """What `simulate` and `load_run` return. Arrays follow the order of `client_ids`."""

    def __init__(
        self, results: Results, model: Model, scenario: dict[str, Any], plan: Plan | None = None
    ) -> None:
        self._results, self._scenario, self._plan = results, scenario, plan
        self.model = model
        self.client_ids: list[Any] = results.ids
        self.summary: dict[str, Any] = results.summary
        """What the run chose, and every headline figure."""
        self.history: pd.DataFrame = results.history
        """A row per round trip."""
        self.alpha: float = self.summary["alpha"]
        self.rounds: int = self.summary["rounds"]
        self.total_rounds: int = self.summary["total_rounds"]
        self.converged: bool = self.summary["converged"]
        self.clusters: Array | None = results.columns.get("cluster")
        """Fair where the clients have groups."""
        self.plain_clusters: Array | None = results.columns.get("plain_cluster")

    @property
    def parameters(self) -> Array | None:
        """(n_clients, d), in the model's units; None for models coupled through predictions."""
        return self._results.arrays["parameters"] if self._learner.parametric else None

    @property
    def cluster_parameters(self) -> Array | None:
        """(n_clusters, d): one model for each of `clusters`, trained on all its members' rows."""
        return self._results.arrays.get("cluster_parameters") if self._learner.parametric else None

    @cached_property
    def graph(self) -> nx.Graph:
        return to_networkx(self._results.graph, self.client_ids)

    @cached_property
    def clients(self) -> pd.DataFrame:
        """A row per client: its rows, group, clusters and scores."""
        return self._results.client_table()

    def predict(self, client_id: Any, X: Any) -> Array:
        """One client's labels or values in the user's terms, for an array or a DataFrame of raw columns."""
        return self._predictor(client_id).predict(X)

    def predict_table(self, frame: pd.DataFrame) -> Array:
        """A prediction for each row, by the model of the client that the row names."""
        encoding = self._results.encoding
        client = find_column(frame, encoding.client_column or "client")
        codes, ids = number_ids(frame[client], "client")
        predictors = list(map(self._predictor, ids))
        X = encoding.features(
            frame if encoding.columns is not None else _array_features(frame, client, encoding)
        )
        answers = np.zeros(len(X), int if encoding.classes else float)
        for code, rows in pd.Series(codes).groupby(codes).indices.items():
            answers[rows] = predictors[code].answer(X[rows])
        return encoding.decode(answers)

    def join(
        self,
        X: Any = None,
        y: Any = None,
        *,
        attributes: Mapping[str, Any] | None = None,
        client_id: Any = None,
    ) -> Newcomer:
        """Give a new client neighbours, a cluster and a model, from a few rows or its attributes alone."""
        return join(self._results, self._learner, self._plan, self._scenario, X, y, attributes, client_id)

    def save(self, folder: str | PathLike[str]) -> None:
        with claim(Path(folder)):
            write_run(Path(folder), self._results, self.model, self._scenario)

    def __repr__(self) -> str:
        ours, summary = self.summary["methods"]["gtvmin"], self.summary
        clusters = f", {summary['clusters']['count']} clusters" if summary["clusters"] else ""
        score = f"{summary['scored_on']} {summary['metric']} {ours['score']:.4g}"
        return f"Run({len(self.client_ids):,} clients{clusters}, alpha {self.alpha:g}, {score})"

    def _repr_html_(self) -> str:
        from fedgtv.report import run_summary  # loads matplotlib

        return run_summary(self._results)

    @cached_property
    def _learner(self) -> Learner:
        learner = self.model.encoded(self._results.encoding).prepare(self._results.schema)
        if learner.size != (size := self._results.arrays["parameters"].shape[1]):
            raise InputError(f"this model has {learner.size:,} coupled parameters, but the run has {size:,}")
        return learner

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {text: position for position, text in enumerate(id_texts(self.client_ids))}

    def _position(self, client_id: Any) -> int:
        if (position := self._positions.get(id_texts([client_id])[0])) is None:
            known = f"this run's ids, as typed, are {some(self.client_ids)}"
            raise InputError(
                f"unknown client {str(client_id)!r}; {known}; Run.join gives a new client a model"
            )
        return position

    def _predictor(self, client_id: Any) -> Predictor:
        results, at = self._results, self._position(client_id)
        vectors = results.arrays["parameters"][at], results.arrays["private"][at]
        return Predictor(
            self._learner, results.encoding, *vectors, results.exported[at] if results.exported else None
        )


def _array_features(frame: pd.DataFrame, client: str, encoding: Encoding) -> Array:
    """Where a run on arrays knows no column names, every other column is a feature, in order."""
    names = [find_column(frame, name) for name in encoding.array_columns or ()]
    names, width = names or [name for name in frame if name != client], math.prod(encoding.feature_shape)
    if len(names) != width:
        raise InputError(f"this run needs {width} feature columns besides {client!r}, not {len(names)}")
    return np.column_stack([to_numbers(frame[name], frame.attrs.get("decimal")) for name in names]).reshape(
        -1, *encoding.feature_shape
    )


def load_run(folder: str | PathLike[str], model: Any = None, trust: bool = False) -> Run:
    """Open a run folder. A custom model is passed in as `model`, or loaded from the folder on `trust`."""
    return Run(*read_run(Path(folder), model, trust))
