"""The graphs among which validation chooses, each built from the rows in a view's scope."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy import sparse

from fedgtv.arrays import Array
from fedgtv.federation.clients import Clients
from fedgtv.federation.handles import Models
from fedgtv.federation.history import Tree
from fedgtv.graphs.base import Clients as KnownClients
from fedgtv.graphs.base import GraphRule
from fedgtv.graphs.domain import Attributes
from fedgtv.graphs.learned import Learned
from fedgtv.graphs.matrices import from_pairs
from fedgtv.methods.gtvmin import partitions, screening
from fedgtv.methods.gtvmin.alphas import Scale
from fedgtv.methods.gtvmin.coupling import Coupling
from fedgtv.methods.gtvmin.graph_learner import learn_graph
from fedgtv.methods.gtvmin.partitions import Partition
from fedgtv.methods.gtvmin.rewiring import rewire
from fedgtv.methods.pooling import without_excluded

RINGS = 4
CUT_LEVEL = 4  # clients in one cluster probably share a model, so that path begins at a large alpha
# Simplest first. Each is a property of `Proposals`.
GRAPHS = {
    "evidence": "the graph from the evidence",
    "random": "a random graph, which draws every client towards the federation's mean",
    "cut": "the rewired graph, cut between the clusters",
    "attributes": "the nearest neighbours by the clients' attributes",
    "first": "the starting graph",
    "rewired": "the rewired graph",
    "updated": "the graph learner's graph",
}


@dataclass(frozen=True)
class Proposal:
    graph: sparse.csr_array
    start: Models | None = None


def has_attributes(clients: Clients) -> bool:
    attributes = clients.roster.attributes
    return attributes is not None and not attributes.empty and bool(attributes.notna().all(axis=None))


def first_graph(clients: Clients) -> sparse.csr_array:
    """The graph of the run's rule, which for a learned graph is where learning starts."""
    return _build(clients.plan.rule, clients)


def _build(rule: GraphRule, clients: Clients) -> sparse.csr_array:
    roster, schema = clients.roster, clients.schema
    known = roster.attributes, roster.true_clusters, schema, schema.seed
    known_clients = KnownClients(roster.ids, clients.counts, *known, clients.represent)
    clients.history.phase = "graph"
    if not rule.uses_rows:
        return rule.build(known_clients)
    return clients.checkpointed("graph", lambda: {"graph": rule.build(known_clients)})["graph"]


@dataclass
class Proposals:
    """Each graph is built on first use. `earlier` holds a fold's graphs, from which learning goes on.

    Beside a coupling `from_evidence`, only the graphs that could add something to it are proposed.
    """

    clients: Clients
    scale: Scale
    from_evidence: Coupling | None = None
    earlier: "Proposals | None" = None
    counts_tried: dict[int, float] = field(default_factory=dict)

    def available(self) -> list[str]:
        """The graphs worth validating; the likeliest winner is first, so others can be dropped early."""
        learned, complete = self.clients.plan.learned, has_attributes(self.clients)
        if not learned:
            return ["updated" if self.clients.plan.graph_learner else "first"]
        if self.from_evidence:
            return [
                "evidence",
                *["attributes"] * complete,
                *["rewired"] * self.from_evidence.record["shaped"],
            ]
        optional = {"cut": learned.cut and self.partition.count > 1, "attributes": complete}
        return [
            name for name in ("cut", "rewired", "random", "attributes", "first") if optional.get(name, True)
        ]

    @property
    def phases(self) -> dict[str, sparse.csr_array]:
        """The stages of learning that have been built."""
        return {name: vars(self)[name].graph for name in ("first", "rewired", "cut") if name in vars(self)}

    def start(self, name: str) -> Models | None:
        """Where a path of alphas begins. A network's all begin alike, or the longest trained would win."""
        alike = self.clients.plan.learned and not self.clients.learner.convex
        return self.rewired.start if alike else getattr(self, name).start

    @cached_property
    def evidence(self) -> Proposal:
        assert self.from_evidence is not None
        return Proposal(self.from_evidence.graph, self.from_evidence.start)

    @cached_property
    def attributes(self) -> Proposal:
        start = self.from_evidence.start if self.from_evidence else None
        return Proposal(_build(Attributes(), self.clients), start)

    @cached_property
    def first(self) -> Proposal:
        return Proposal(first_graph(self.clients))

    @cached_property
    def updated(self) -> Proposal:
        """A `GraphLearner` sees models trained at the largest given alpha, or else at the natural one."""
        alphas, graph = self.clients.plan.alphas, self.first.graph
        return Proposal(
            *learn_graph(self.clients, graph, alphas[-1] if alphas else self.scale.alpha(graph, 0))
        )

    @cached_property
    def random(self) -> Proposal:
        """An expander, on which every client is drawn towards the federation's mean."""
        if screening.expects_attacks(self.clients):
            return Proposal(
                screening.without(self._expander, screening.shut_out((self.earlier or self).rewired.graph))
            )
        return Proposal(self._expander)

    @property
    def _expander(self) -> sparse.csr_array:
        return _rings(np.zeros(self.clients.n_clients, int), self.clients.schema.seed)

    @cached_property
    def rewired(self) -> Proposal:
        begin = self.earlier.rewired if self.earlier else Proposal(self._with_nobody_alone(self.first.graph))
        self.clients.history.phase = "rewiring"
        settings = self.clients.plan.learned or Learned()
        return Proposal(*rewire(self.clients, settings, self.scale, begin.graph, begin.start))

    @cached_property
    def partition(self) -> Partition:
        def compute() -> Tree:
            parameters = without_excluded(clients, clients.fetch(models))
            if self.earlier:
                refined = partitions.refine(clients, models, parameters, self.earlier.partition.labels)
                return vars(refined) | {"tried": []}
            partition, tried = partitions.search(clients, models, parameters)
            return vars(partition) | {"tried": list(tried.items())}

        rewired = (self.earlier or self).rewired
        clients = self.clients.excluding(screening.excluded(self.clients, rewired.graph))
        models = rewired.start or clients.new_models()
        clients.history.phase = "cutting"
        found = clients.checkpointed("partition", compute)
        self.counts_tried = dict(found["tried"])
        labels, centres = found["labels"], found["centres"]
        if clients.excluded is not None:
            labels = screening.second_chance(clients, clients.excluded, labels, centres, models)
        return Partition(labels, centres)

    @cached_property
    def cut(self) -> Proposal:
        """The rewired edges inside clusters, and random ones that keep each cluster connected."""
        rewired, labels = (self.earlier or self).rewired, self.partition.labels
        edges = rewired.graph.tocoo()
        inside = labels[edges.row] == labels[edges.col]
        kept = sparse.csr_array((edges.data[inside], (edges.row[inside], edges.col[inside])), edges.shape)
        graph = kept.maximum(_rings(labels, self.clients.schema.seed))
        start = self.clients.copy(rewired.start) if rewired.start else self.clients.new_models()
        self.clients.assign(start, self.partition.centres, labels)
        if screening.expects_attacks(self.clients):
            alpha = self.scale.alpha(graph, CUT_LEVEL)
            graph = screening.screened(self.clients, graph, alpha, start, self.partition.centres[labels])
        return Proposal(graph, start)

    def _with_nobody_alone(self, graph: sparse.csr_array) -> sparse.csr_array:
        alone = sparse.diags_array((np.diff(graph.indptr) == 0) * 1.0) @ self._expander
        return sparse.csr_array(graph.maximum(alone.maximum(alone.T)))


def _rings(labels: Array, seed: int) -> sparse.csr_array:
    """The union of a few random cycles through each label's clients."""
    n, random = len(labels), np.random.default_rng(seed)
    sizes = np.bincount(labels)
    following = np.arange(1, n + 1)
    following[np.cumsum(sizes) - 1] -= sizes
    orders = np.array([np.lexsort((random.random(n), labels)) for _ in range(RINGS)])
    return from_pairs(n, orders.ravel(), orders[:, following].ravel())
