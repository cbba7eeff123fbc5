"""Rules that link clients whose representations are close. Each also works on any other points."""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from fedgtv import checks
from fedgtv.arrays import Array
from fedgtv.graphs.base import Clients, GraphRule
from fedgtv.graphs.matrices import from_neighbours, placed, refuse_dense
from fedgtv.graphs.neighbours import nearest

NEIGHBOURS = 8


def candidates(points: Array, k: int, seed: int) -> tuple[Array, Array]:
    """`nearest`, with k cut to the number of other points and refused where it gives a near-dense graph."""
    n = len(points)
    k = max(1, min(k, n - 1))
    refuse_dense(n, n * k / 2, "choose a smaller k")
    return nearest(points, k, seed)


class Sparsifier(GraphRule):
    """Clients without rows have nothing to compare, and get no edges."""

    uses_representation = True

    def build(self, clients: Clients) -> sparse.csr_array:
        holders = np.flatnonzero(clients.counts)
        return placed(self.link(clients.represent()[holders], clients.seed), holders, len(clients.ids))

    @abstractmethod
    def link(self, points: Array, seed: int) -> sparse.csr_array:
        """The graph on (n, dimensions) points."""


@dataclass(frozen=True)
class Nearest(Sparsifier):
    """Weight 1 where either client is among the other's k nearest."""

    k: int = NEIGHBOURS

    def __post_init__(self) -> None:
        checks.whole("k", self.k)

    def link(self, points: Array, seed: int) -> sparse.csr_array:
        return from_neighbours(candidates(points, self.k, seed)[0])
