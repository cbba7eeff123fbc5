"""One node's part of a GTVMin problem."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from fedgtv.arrays import Array
from fedgtv.models.base import Learner, Losses
from fedgtv.solvers.coarse import LocalPatches
from fedgtv.solvers.penalties import Penalty, is_squared
from fedgtv.solvers.weights import Metric


@dataclass
class Problem:
    """`coupling` holds alpha A_ij, with a row per own client and a column per own client, then per outsider.

    `outsiders` are the federation positions of the neighbours on other nodes.
    """

    learner: Learner
    losses: Losses
    penalty: Penalty
    coupling: sparse.csr_array
    outsiders: Array
    seed: int
    metric: Metric | None = None
    """The penalty weights, for a solver that applies them itself. Any other sees the model in v = M^1/2 w."""
    patches: LocalPatches = field(init=False)
    """The coarse level's patches, for a solver that has one."""
    _memo: dict[str, tuple[Any, Any]] = field(default_factory=dict)

    @property
    def n_clients(self) -> int:
        return int(self.coupling.shape[0])

    @cached_property
    def squared(self) -> bool:
        """Whether the penalty is the plain squared one."""
        return is_squared(self.penalty)

    @cached_property
    def positions(self) -> Array:
        """The federation position of each column."""
        return np.concatenate([self.losses.shard.positions, self.outsiders])

    @cached_property
    def degree(self) -> Array:
        """alpha d_i."""
        return self.coupling @ np.ones(self.coupling.shape[1])

    @cached_property
    def edge_counts(self) -> Array:
        return np.diff(self.coupling.indptr)

    @cached_property
    def receivers(self) -> Array:
        """The own client at each stored entry of `coupling`."""
        return np.repeat(np.arange(self.n_clients), self.edge_counts)

    @cached_property
    def edge_weights(self) -> sparse.csr_array:
        """(own clients, stored entries): adds up a vector per entry, each times its alpha A_ij."""
        entries = self.coupling.data, np.arange(self.coupling.nnz), self.coupling.indptr
        return sparse.csr_array(entries, (self.n_clients, self.coupling.nnz))

    @cached_property
    def inside(self) -> sparse.csr_array:
        return self.coupling[:, : self.n_clients] if len(self.outsiders) else self.coupling

    @cached_property
    def outside(self) -> sparse.csr_array:
        return self.coupling[:, self.n_clients :]

    @cached_property
    def boundary(self) -> Array:
        """Own clients with a neighbour on another node: only their vectors travel."""
        return np.flatnonzero(np.diff(self.outside.indptr)) if len(self.outsiders) else np.empty(0, int)

    def memo(self, name: str, version: Any, build: Callable[[], Any]) -> Any:
        """A value that `build` can always recompute from the state, kept until `version` changes."""
        if name not in self._memo or self._memo[name][0] != version:
            self._memo[name] = version, build()
        return self._memo[name][1]


@dataclass
class Heard:
    """The vectors that clients sent in the last round: those of this node's clients, and the outsiders'."""

    problem: Problem
    own: Array
    outsiders: Array

    lag = 0.0
    """About how many rounds late the vectors are."""

    @cached_property
    def stacked(self) -> Array:
        """A vector per column of the coupling."""
        return np.concatenate([self.own, self.outsiders]) if len(self.outsiders) else self.own

    def weighted_sum(self) -> Array:
        """alpha sum_j A_ij v_j for each own client."""
        return self.problem.coupling @ self.stacked

    def weighted_echo(self) -> Array:
        """alpha sum_j A_ij (client j's copy of v_i). A sender knows what has arrived."""
        return self.problem.degree[:, None] * self.own

    def by_edge(self) -> tuple[Array, Array]:
        """For each stored entry ij of the coupling: client i's copy of v_j, and client j's copy of v_i."""
        return self.stacked[self.problem.coupling.indices], self.own[self.problem.receivers]
