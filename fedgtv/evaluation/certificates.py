"""The cluster bound for sets of clients. All that it needs from them is two loss values each."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from fedgtv.arrays import Array
from fedgtv.evaluation.scoring import parameter_errors
from fedgtv.evaluation.theory import Certificate, certificate
from fedgtv.federation.clients import Clients
from fedgtv.federation.handles import Models
from fedgtv.federation.operations import LocalObjective


@dataclass
class Certifier:
    """A solution of GTVMin and the federation that knows its losses. `penalty` is named as in a summary."""

    clients: Clients
    graph: sparse.csr_array
    alpha: float
    penalty: str
    models: Models
    parameters: Array

    @cached_property
    def losses(self) -> Array:
        """L_i(w_i)."""
        return self.clients.measure(LocalObjective(), self.models)["value"]

    def of_clusters(self, labels: Array | None) -> list[dict[str, Any]]:
        """The summary's record of each cluster, about its mean parameters."""
        if labels is None:
            return []
        clusters = dict(sorted(pd.Series(labels).groupby(labels).indices.items()))
        centers = np.array(
            [self.parameters[members].mean(axis=0, dtype=float) for members in clusters.values()]
        )
        found = self.of_sets(list(clusters.values()), centers)
        return [
            {"cluster": int(label), **{key: value for key, value in vars(one).items() if value is not None}}
            for label, one in zip(clusters, found, strict=True)
        ]

    def of_sets(self, sets: list[Array], centers: Array) -> list[Certificate]:
        """Disjoint sets of positions, which share one round trip."""
        parameters, picks = self.parameters, np.zeros(len(self.parameters), int)
        for place, members in enumerate(sets):
            picks[members] = place
        moved = self.clients.copy(self.models)
        self.clients.assign(moved, centers, picks)
        at_centers = self.clients.measure(LocalObjective(), moved)["value"]
        return [
            certificate(
                self.graph,
                self.alpha,
                parameters,
                members,
                center,
                own_losses=self.losses[members],
                center_losses=at_centers[members],
                errors=parameter_errors(self.clients, parameters, members),
                objection=self._objection(members),
            )
            for members, center in zip(sets, centers, strict=True)
        ]

    def _objection(self, members: Array) -> str | None:
        if not self.clients.learner.parametric:
            return "the models are coupled through their predictions and have no parameters to bound"
        if self.penalty != "squared":
            return f"it is about the squared penalty, and this run used {self.penalty}"
        if np.isin(members, self.clients.federation.lost).any():
            return "a client of the cluster was lost, so its loss is unknown"
        return None
