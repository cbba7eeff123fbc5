"""The edges that touch a node, oriented the same way on every node."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from fedgtv.arrays import Array
from fedgtv.solvers.problem import Problem


@dataclass(frozen=True)
class Edges:
    """`incidence` (edges, columns) gives differences along edges; `gather` is its transpose for own clients.

    `share` is 1/2 for an edge that another node holds too, so that sums over nodes count it once.
    """

    incidence: sparse.csr_array
    gather: sparse.csr_array
    weights: Array
    share: Array

    def total(self, A: Array) -> float:
        """This node's part of the sum of squares of a vector per edge."""
        return float(self.share @ np.einsum("ij,ij->i", A, A))


def edges_of(problem: Problem) -> Edges:
    def build() -> Edges:
        own, other = problem.receivers, problem.coupling.indices
        keep = own < other
        own, other = own[keep], other[keep]
        sign = np.where(problem.positions[own] < problem.positions[other], 1.0, -1.0)
        entries = np.column_stack([sign, -sign]).ravel(), np.column_stack([own, other]).ravel()
        shape = len(own), problem.coupling.shape[1]
        incidence = sparse.csr_array((*entries, 2 * np.arange(len(own) + 1)), shape)
        share = np.where(other < problem.n_clients, 1.0, 0.5)
        return Edges(incidence, incidence.T.tocsr()[: problem.n_clients], problem.coupling.data[keep], share)

    return problem.memo("edges", None, build)
