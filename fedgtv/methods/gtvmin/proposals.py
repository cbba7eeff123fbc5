"""The graphs among which validation chooses, each built from the rows in a trainer's scope."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy import sparse

from fedgtv.arrays import Array
from fedgtv.federation.clients import Trainer
from fedgtv.federation.history import Tree
from fedgtv.federation.rounds import Models
from fedgtv.graphs.base import Clients, GraphRule
from fedgtv.graphs.domain import Attributes
from fedgtv.graphs.learned import Learned
from fedgtv.graphs.matrices import from_pairs
from fedgtv.methods.gtvmin import partitions
from fedgtv.methods.gtvmin import screening as vetting
from fedgtv.methods.gtvmin.alphas import Scale
from fedgtv.methods.gtvmin.partitions import Partition
from fedgtv.methods.gtvmin.rewiring import rewire

RINGS = 4
CUT_LEVEL = 4  # clients in one cluster probably share a model, so that path begins at a large alpha
# Simplest first. Each is a property of `Proposals`.
GRAPHS = {
    "random": "a random graph, which draws every client towards the federation's mean",
    "cut": "the rewired graph, cut between the clusters",
    "attributes": "the nearest neighbours by the clients' attributes",
    "first": "the starting graph",
    "rewired": "the rewired graph",
}


@dataclass(frozen=True)
class Proposal:
    graph: sparse.csr_array
    start: Models | None = None


def first_graph(trainer: Trainer) -> sparse.csr_array:
    """The graph of the run's rule, which for a learned graph is where learning starts."""
    return _build(trainer.plan.rule, trainer)


def _build(rule: GraphRule, trainer: Trainer) -> sparse.csr_array:
    roster, schema = trainer.federation.roster, trainer.schema
    known = roster.attributes, roster.true_clusters, schema, schema.seed
    clients = Clients(roster.ids, trainer.counts, *known, trainer.represent)
    trainer.ledger.phase = "graph"
    if not rule.uses_rows:
        return rule.build(clients)
    return trainer.ledger.stage("graph", lambda: {"graph": rule.build(clients)})["graph"]


@dataclass
class Proposals:
    """Each graph is built on first use. `earlier` holds a fold's graphs, from which learning goes on."""

    trainer: Trainer
    scale: Scale
    earlier: "Proposals | None" = None
    counts_tried: dict[int, float] = field(default_factory=dict)

    def available(self) -> list[str]:
        """The graphs worth validating; the likeliest winner is first, so others can be dropped early."""
        learned, attributes = self.trainer.plan.learned, self.trainer.federation.roster.attributes
        if not learned:
            return ["first"]
        complete = attributes is not None and not attributes.empty and attributes.notna().all(axis=None)
        optional = {"cut": learned.cut and self.partition.count > 1, "attributes": complete}
        return [
            name for name in ("cut", "rewired", "random", "attributes", "first") if optional.get(name, True)
        ]

    @property
    def phases(self) -> dict[str, sparse.csr_array]:
        """The stages of learning that have been built."""
        return {name: vars(self)[name].graph for name in ("first", "rewired", "cut") if name in vars(self)}

    @cached_property
    def attributes(self) -> Proposal:
        return Proposal(_build(Attributes(), self.trainer))

    @cached_property
    def first(self) -> Proposal:
        return Proposal(first_graph(self.trainer))

    @cached_property
    def random(self) -> Proposal:
        """An expander, on which every client is drawn towards the federation's mean."""
        if vetting.is_wary(self.trainer):
            return Proposal(
                vetting.without(self._expander, vetting.shut_out((self.earlier or self).rewired.graph))
            )
        return Proposal(self._expander)

    @property
    def _expander(self) -> sparse.csr_array:
        return _rings(np.zeros(self.trainer.n_clients, int), self.trainer.schema.seed)

    @cached_property
    def rewired(self) -> Proposal:
        begin = self.earlier.rewired if self.earlier else Proposal(self._with_nobody_alone(self.first.graph))
        self.trainer.ledger.phase = "rewiring"
        settings = self.trainer.plan.learned or Learned()
        return Proposal(*rewire(self.trainer, settings, self.scale, begin.graph, begin.start))

    @cached_property
    def partition(self) -> Partition:
        def compute() -> Tree:
            if self.earlier:
                return vars(partitions.refine(trainer, models, self.earlier.partition.labels)) | {"tried": []}
            partition, tried = partitions.search(trainer, models)
            return vars(partition) | {"tried": list(tried.items())}

        rewired = (self.earlier or self).rewired
        trainer, models = vetting.set_aside(
            self.trainer, rewired.start or self.trainer.initial(), rewired.graph
        )
        trainer.ledger.phase = "cutting"
        found = trainer.ledger.stage("partition", compute)
        self.counts_tried = dict(found["tried"])
        labels, centres = found["labels"], found["centres"]
        if trainer.barred is not None:
            labels = vetting.second_chance(trainer, trainer.barred, labels, centres, models.private)
        return Partition(labels, centres)

    @cached_property
    def cut(self) -> Proposal:
        """The rewired edges inside clusters, and random ones that keep each cluster connected."""
        rewired, labels = (self.earlier or self).rewired, self.partition.labels
        edges = rewired.graph.tocoo()
        inside = labels[edges.row] == labels[edges.col]
        kept = sparse.csr_array((edges.data[inside], (edges.row[inside], edges.col[inside])), edges.shape)
        graph = kept.maximum(_rings(labels, self.trainer.schema.seed))
        private = (rewired.start or self.trainer.initial()).private
        start = Models(self.partition.centres[labels], private)
        if vetting.is_wary(self.trainer):
            graph = vetting.vetted(self.trainer, graph, self.scale.alpha(graph, CUT_LEVEL), start)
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
