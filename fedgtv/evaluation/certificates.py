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
from fedgtv.federation.clients import Trainer
from fedgtv.federation.pooling import label_means
from fedgtv.federation.rounds import Models


@dataclass
class Certifier:
    """A solution of GTVMin and the federation that knows its losses. `penalty` is named as in a summary."""

    trainer: Trainer
    graph: sparse.csr_array
    alpha: float
    penalty: str
    models: Models

    @cached_property
    def losses(self) -> Array:
        """L_i(w_i)."""
        return self.trainer.local_objective(self.models)

    def of_clusters(self, labels: Array | None) -> list[dict[str, Any]]:
        """The summary's record of each cluster, about its mean parameters."""
        if labels is None:
            return []
        centers = label_means(self.models.shared, labels, np.ones(len(labels)))
        clusters = dict(sorted(pd.Series(labels).groupby(labels).indices.items()))
        found = self.of_sets(list(clusters.values()), centers[list(clusters)])
        return [
            {"cluster": int(label), **{key: value for key, value in vars(one).items() if value is not None}}
            for label, one in zip(clusters, found, strict=True)
        ]

    def of_sets(self, sets: list[Array], centers: Array) -> list[Certificate]:
        """Disjoint sets of positions, which share one round trip."""
        parameters, moved = self.models.shared, self.models.shared.astype(float)
        for members, center in zip(sets, centers, strict=True):
            moved[members] = center
        at_centers = self.trainer.local_objective(Models(moved, self.models.private))
        return [
            certificate(
                self.graph,
                self.alpha,
                parameters,
                members,
                center,
                own_losses=self.losses[members],
                center_losses=at_centers[members],
                errors=parameter_errors(self.trainer, parameters, members),
                objection=self._objection(members),
            )
            for members, center in zip(sets, centers, strict=True)
        ]

    def _objection(self, members: Array) -> str | None:
        if not self.trainer.learner.parametric:
            return "the models are coupled through their predictions and have no parameters to bound"
        if self.penalty != "squared":
            return f"it is about the squared penalty, and this run used {self.penalty}"
        if np.isin(members, self.trainer.federation.lost).any():
            return "a client of the cluster was lost, so its loss is unknown"
        return None
