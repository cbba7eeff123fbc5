"""GTVMin as a method: choose the graph and alpha, and then solve."""

from dataclasses import dataclass, replace
from typing import Any

from fedgtv.config.options import Plan
from fedgtv.federation.clients import Clients
from fedgtv.methods.base import Fit, Method
from fedgtv.methods.gtvmin import screening
from fedgtv.methods.gtvmin.selection import select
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
        return None

    def fit(self, clients: Clients) -> Fit:
        clients = self._with_own_options(clients)
        selection = select(clients)
        clients, graph = clients.with_ridge(selection.ridge), selection.graph
        models = selection.start or clients.new_models()
        clients.place_for(graph)
        clients.history.phase = "solve"
        limit = self.rounds or clients.plan.options.max_rounds
        solution = clients.solve(models, graph, selection.alpha, max_rounds=limit, final=True)
        return Fit(
            models,
            graph=graph,
            alpha=selection.alpha,
            solution=solution,
            n_clusters=selection.n_clusters,
            excluded=screening.excluded(clients, graph),
            summary={"selection": selection.record},
            notes=[*selection.notes, *screening.verdict(clients, graph)],
        )

    def _with_own_options(self, clients: Clients) -> Clients:
        own = {name: value for name in ("graph", "alpha") if (value := getattr(self, name)) is not None}
        return replace(clients, plan=Plan(replace(clients.plan.options, **own))) if own else clients
