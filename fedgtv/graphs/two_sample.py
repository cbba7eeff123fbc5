"""Link clients that a two-sample test cannot tell apart."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.special import fdtrc

from fedgtv import checks
from fedgtv.arrays import Array
from fedgtv.errors import InputError
from fedgtv.graphs.base import Clients, GraphRule
from fedgtv.graphs.divergence import scatter
from fedgtv.graphs.forest import squared_distances
from fedgtv.graphs.matrices import from_neighbours, placed, refuse_dense
from fedgtv.graphs.neighbours import nearest

ROUNDING = 1e-12  # sums of squares of unit-length features below this are zero
PRIOR_PRECISION = 70  # the federation counts as much as a third client of 10 rows


@dataclass(frozen=True)
class TwoSample(GraphRule):
    """Weight 1 where a kernel test at significance `level` does not reject that two distributions are equal.

    Every pair is tested, or with `k` each client's k nearest. A higher level gives fewer edges.
    """

    level: float = 0.05
    k: int | None = None
    bandwidth: float = 1.0

    def __post_init__(self) -> None:
        checks.number("level", self.level, positive=True, at_most=1)
        checks.number("bandwidth", self.bandwidth, positive=True)
        if self.k is not None:
            checks.whole("k", self.k)

    def build(self, clients: Clients) -> sparse.csr_array:
        holders = np.flatnonzero(clients.counts)
        n, counts = len(holders), clients.counts[holders]
        if n < 2:
            return sparse.csr_array((len(clients.ids),) * 2)
        k = min(self.k or n, n - 1)
        refuse_dense(n, n * k / 2, "set k to test only a few nearest clients each")
        if counts.max() < 4:
            raise InputError("the two-sample test needs at least one client with 4 training rows or more")
        summaries = clients.represent({"name": "kernel_spread", "bandwidth": self.bandwidth})[holders]
        candidates, _ = nearest(summaries[:, :-1], k, clients.seed)
        alike = p_values(summaries, counts, candidates) >= self.level
        return placed(from_neighbours(np.where(alike, candidates, -1)), holders, len(clients.ids))


def p_values(summaries: Array, counts: Array, candidates: Array) -> Array:
    """(n, c): for each client and candidate, the p-value of equal distributions, from `KernelSpread`.

    An analysis of variance on the random features: the sum of squares between the two clients over that
    within them is about F(f, (rows - 2) f), with f = tr(C)^2 / tr(C^2) matching the variance of the sums.
    """
    means, spreads = np.ascontiguousarray(summaries[:, :-1]), summaries[:, -1]

    def both(values: Array) -> Array:
        return values[:, None] + values[candidates]

    squares, rows = scatter(means, counts), both(counts)
    gaps = squared_distances(means, np.arange(len(means)), candidates)
    between, within = gaps * counts[:, None] * counts[candidates] / rows, both(squares)
    # The estimate of f pools the pair, each by its precision, with a little of the whole federation.
    precision = counts * np.maximum(counts - 3.0, 0)
    traces = precision * (squares / np.maximum(counts - 1, 1)) ** 2
    spreads = precision * spreads
    prior = PRIOR_PRECISION / precision.sum()
    spread = np.maximum(both(spreads) + prior * spreads.sum(), ROUNDING)
    f = np.clip((both(traces) + prior * traces.sum()) / spread, 1, means.shape[1])
    freedom = np.maximum(rows - 2, 1)
    p = fdtrc(f, freedom * f, between * freedom / np.maximum(within, ROUNDING))
    return np.where((rows > 2) & (between > ROUNDING), p, 1.0)  # one row against one proves nothing
