"""What each node gets and gives in a GTVMin round: vectors along the edges that cross nodes, and sums."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from fedgtv.arrays import Array
from fedgtv.federation.coordinator import Federation
from fedgtv.federation.messages import MALFORMED, Payload
from fedgtv.solvers.base import Scalars, dot
from fedgtv.solvers.coarse import CoarseLevel


class NodeLostError(Exception):
    """The graph has changed under a solve."""


@dataclass(frozen=True)
class Route:
    """A node's rows of the coupling, which outsiders its clients hear, and which of its clients are heard."""

    coupling: sparse.csr_array
    members: Array
    outsiders: Array
    boundary: Array

    @classmethod
    def of(cls, coupling: sparse.csr_array, members: Array) -> "Route":
        if len(members) == coupling.shape[0]:
            return cls(coupling, members, members[:0], members[:0])
        rows = coupling[members]
        place = np.minimum(np.searchsorted(members, rows.indices), len(members) - 1)
        outside = members[place] != rows.indices
        outsiders, ranks = np.unique(rows.indices[outside], return_inverse=True)
        place[outside] = len(members) + ranks
        shape = len(members), len(members) + len(outsiders)
        boundary = np.unique(np.repeat(members, np.diff(rows.indptr))[outside])
        return cls(sparse.csr_array((rows.data, place, rows.indptr), shape), members, outsiders, boundary)

    @property
    def columns(self) -> Array:
        return np.concatenate([self.members, self.outsiders])


@dataclass(frozen=True)
class PatchRoute:
    """The patches of a node's clients, then those that they only hear, and the node's view of them."""

    patches: Array
    n_own: int
    view: Payload

    @classmethod
    def of(cls, route: Route, coarse: CoarseLevel) -> "PatchRoute":
        labels, kinds = coarse.labels[route.columns], np.zeros(coarse.count + 1, np.int8)
        kinds[labels] = 1
        kinds[labels[: len(route.members)]] = 2
        own, heard = np.flatnonzero(kinds[:-1] == 2), np.flatnonzero(kinds[:-1] == 1)
        patches, numbers = np.concatenate([own, heard]), np.full(coarse.count + 1, -1, np.int32)
        numbers[patches] = np.arange(len(patches))
        sizes = {"n_clients": len(route.members), "n_own": len(own), "n_components": coarse.n_components}
        return cls(patches, len(own), {"labels": numbers[labels], **sizes})


class Relay:
    """The routes of one solve. `sent` holds the latest vector of each client with a neighbour elsewhere."""

    def __init__(self, federation: Federation, coupling: sparse.csr_array, initial: Array) -> None:
        self.federation, self.coupling, self.coarse = federation, coupling, CoarseLevel(coupling)
        self.routes = {node: Route.of(coupling, clients) for node, clients in federation.members.items()}
        self.sent = np.zeros((coupling.shape[0] * (len(self.routes) > 1), len(initial)), initial.dtype)
        self.patch_routes: dict[int, PatchRoute] = {}
        self._labels: Array | None = None

    def new_patches(self) -> dict[int, Payload]:
        """Each node's view of the patches, if it has not been given out yet."""
        if self._labels is self.coarse.labels:
            return {}
        self._labels = self.coarse.labels
        self.patch_routes = {node: PatchRoute.of(route, self.coarse) for node, route in self.routes.items()}
        return {node: route.view for node, route in self.patch_routes.items()}

    def ask(self, request: Any, shapes: Any = lambda node: {}) -> dict[int, Payload]:
        """One round trip, which every node must answer."""
        replies = self.federation.ask(request, shapes, self._is_sound)
        self._lose_odd_ones(replies)
        if len(self.federation.members) < len(self.routes):
            raise NodeLostError
        return replies

    def boundary_shapes(self, node: int) -> dict[str, tuple[int, ...]]:
        return {"send": (len(self.routes[node].boundary), self.sent.shape[1])}

    def gather(self, replies: dict[int, Payload], vectors: Array) -> Array:
        """Write the boundary clients' vectors into `vectors`."""
        for node, reply in replies.items():
            if len(self.routes[node].boundary):
                vectors[self.routes[node].boundary] = reply["send"]
        return vectors

    def add_up(self, replies: dict[int, Payload]) -> Scalars:
        """The sums of the nodes' reports. A name that starts with "max_" gets the largest."""
        sums: Scalars = {}
        for node, reply in replies.items():
            for name, value in reply["sums"].items():
                so_far = sums.get(name, 0.0)
                sums[name] = max(so_far, value) if name.startswith("max_") else so_far + value
            for name, rows in reply.get("by_patch", {}).items():
                if name not in sums:
                    sums[name] = np.zeros((self.coarse.count, *rows.shape[1:]))
                sums[name][self.patch_routes[node].patches[: len(rows)]] += rows
        return sums

    def crossing(self) -> float:
        """alpha sum A_ij v_i'v_j over the directed edges between nodes."""
        return 2 * dot(self.sent, self._crossing_edges @ self.sent) if len(self.routes) > 1 else 0.0

    @cached_property
    def _crossing_edges(self) -> sparse.csr_array:
        host = np.zeros(len(self.sent), int)
        for index, route in enumerate(self.routes.values()):
            host[route.members] = index
        edges = self.coupling.tocoo()
        keep = host[edges.row] < host[edges.col]
        return sparse.csr_array((edges.data[keep], (edges.row[keep], edges.col[keep])), edges.shape)

    def _is_sound(self, node: int, reply: Payload) -> bool:
        try:
            return all(math.isfinite(value) for value in reply["sums"].values()) and all(
                len(rows) == self.patch_routes[node].n_own and np.isfinite(rows).all()
                for rows in reply.get("by_patch", {}).values()
            )
        except MALFORMED:
            return False

    def _lose_odd_ones(self, replies: dict[int, Payload]) -> None:
        """Rows for patches can only be added if all nodes give them the same shape."""
        forms = {
            node: tuple((name, np.shape(rows)[1:]) for name, rows in reply.get("by_patch", {}).items())
            for node, reply in replies.items()
        }
        if len(counts := Counter(forms.values())) > 1:
            for node in [node for node, form in forms.items() if form != counts.most_common(1)[0][0]]:
                self.federation.lose(node, "its reply is malformed")
