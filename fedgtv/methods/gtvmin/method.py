"""GTVMin as a method: choose the graph and alpha, and then solve."""

from dataclasses import dataclass, replace
from typing import Any

from fedgtv.config.options import Plan
from fedgtv.federation.clients import Clients
from fedgtv.graphs.matrices import quality
from fedgtv.methods.base import Fit, Method
from fedgtv.methods.gtvmin import screening
from fedgtv.methods.gtvmin.choice import choose_coupling
from fedgtv.support import checks


@dataclass(frozen=True, kw_only=True)
class GTVMin(Method):
    """Generalized total variation minimization, with the run's penalty and solver.

    Parameters
    ----------
    graph, alpha : optional
        In place of the run's options of these names.
    rounds : int, optional
        The limit on the final solve; by default the run's `max_rounds`.
    """

    graph: Any = None
    alpha: Any = None
    rounds: int | None = None

    supports_privacy = True

    def __post_init__(self) -> None:
        if self.rounds is not None:
            checks.whole("rounds", self.rounds)

    def objection(self, clients: Clients) -> str | None:
        self._with_own_options(clients).solver  # noqa: B018  (refuses a solver that does not suit the model)
        clients.weights()  # and weights that do not
        return None

    def fit(self, clients: Clients) -> Fit:
        clients = self._with_own_options(clients)
        clients, coupling = choose_coupling(clients)
        clients, graph = clients.with_ridge(coupling.ridge), coupling.graph
        models = coupling.start or clients.new_models()
        clients.place_for(graph)
        clients.history.phase = "solve"
        penalty_weights, client_weights = clients.weights(coupling.penalty_weights, coupling.client_weights)
        solution = clients.solve(
            models,
            graph,
            coupling.alpha,
            penalty_weights=penalty_weights,
            client_weights=client_weights,
            max_rounds=self.rounds or clients.plan.options.max_rounds,
            final=True,
        )
        learned = "learner" in coupling.record  # validation records phases of its own
        memberships, unlike = coupling.memberships, coupling.arrays.get("unlike")
        return Fit(
            models,
            clusters=None if memberships is None else memberships.argmax(axis=1),
            graph=graph,
            alpha=coupling.alpha,
            solution=solution,
            penalty_weights=penalty_weights,
            client_weights=client_weights,
            excluded=unlike
            if unlike is not None and 0 < unlike.mean() < 0.5
            else screening.excluded(clients, graph),
            arrays=coupling.arrays | ({} if memberships is None else {"memberships": memberships}),
            summary={
                "structure": coupling.structure,
                "selection": {
                    "graph": coupling.record.get("learner"),
                    "path": [],
                    "validation_rows": 0,
                    "phases": {"learned": quality(graph, clients.roster.true_clusters)} if learned else {},
                    "clusters_tried": coupling.counts,
                    "weights_follow_rows": coupling.client_weights is not None,
                }
                | coupling.record,
            },
            notes=[*coupling.notes, *screening.verdict(clients, graph)],
        )

    def _with_own_options(self, clients: Clients) -> Clients:
        own = {name: value for name in ("graph", "alpha") if (value := getattr(self, name)) is not None}
        return replace(clients, plan=Plan(replace(clients.plan.options, **own))) if own else clients
