"""A graph learner of your own: drop the edges along which the trained models stay far apart.

fedgtv.simulate(data, graph=Pruning(), alpha=0.1)
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from fedgtv.methods import Clients, GraphLearner, Models


@dataclass
class Pruning(GraphLearner):
    """An edge goes when it is over `ratio` times as long as the shortest edge at each of its ends."""

    start: Any = "knn"
    ratio: float = 3.0

    def update(self, clients: Clients, models: Models, graph: sparse.csr_array) -> sparse.csr_array:
        W, edges = clients.fetch(models), graph.tocoo()
        lengths = np.linalg.norm(W[edges.row] - W[edges.col], axis=1)
        shortest = np.full(clients.n_clients, np.inf)
        np.minimum.at(shortest, edges.row, lengths)
        kept = lengths <= self.ratio * np.maximum(shortest[edges.row], shortest[edges.col])
        return sparse.csr_array((edges.data[kept], (edges.row[kept], edges.col[kept])), graph.shape)
