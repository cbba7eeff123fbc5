"""Coordinator side: the loops of round trips that fit mixtures and run samplers."""

from typing import Any

import numpy as np

from fedgtv.arrays import Array
from fedgtv.federation.clients import Clients
from fedgtv.federation.operation import PerClient
from fedgtv.methods.gtvmin.evidence.families import Family
from fedgtv.methods.gtvmin.evidence.fitting import Estimate, update
from fedgtv.methods.gtvmin.evidence.operations import DrawComponents, MixtureSums, Survey
from fedgtv.methods.gtvmin.evidence.search import Sampler

MOST_ITERATIONS, MOST_DRAWS = 12, 400
SETTLED, SETTLED_PER_CLIENT = 0.05, 2e-4  # in the log evidence
HOPELESS = 10.0  # a fit ends when it trails by this much, and by this many times its last step


class Rounds:
    """The clients, seen as a source of sums. Only those that `choose` names take part."""

    def __init__(self, clients: Clients) -> None:
        self.clients, self.models, self.family = clients, clients.new_models(), Family.of(clients.learner)
        rows = int(clients.counts.sum())
        survey = clients.run(Survey(rows), self.models)
        if "curvature" in survey:
            self.family = self.family.surveyed(
                {**survey, "rows": np.array(rows)}, clients.schema.task == "regression"
            )
        self.keys, self.wild = survey["keys"], survey["wild"]
        if not clients.counts[~self.wild].any():
            self.wild = np.zeros(clients.n_clients, bool)
        self.usable = (clients.counts > 0) & ~self.wild
        self.choose(self.usable)

    def choose(self, chosen: Array) -> None:
        self.chosen, self._unsent = chosen, True
        self.counts = self.clients.counts[chosen]

    def ask(self, operation: Any, *fields: Any) -> dict[str, Array]:
        chosen, self._unsent = PerClient(self.chosen) if self._unsent else None, False
        return self.clients.run(operation(vars(self.family), chosen, *fields), self.models)

    def fit(
        self, starts: list[Estimate], most: int = MOST_ITERATIONS, rival: float | None = None
    ) -> list[Estimate]:
        """Fit side by side. Given a `rival`'s log evidence, those that cannot catch up end early."""
        estimates, active = list(starts), list(range(len(starts)))
        settled = SETTLED + SETTLED_PER_CLIENT * len(self.counts)
        for step in range(most):
            fits = {
                str(i): {
                    "mixture": vars(estimates[i].mixture),
                    "uncertainty": estimates[i].uncertainty,
                    "new": not step,
                }
                for i in active
            }
            reply = self.ask(MixtureSums, fits)
            for i in active:
                estimates[i] = update(estimates[i], _part(reply, str(i)), self.family)
            best = -np.inf if rival is None else max(rival, *(one.log_evidence for one in estimates))
            active = [
                i
                for i in active
                if estimates[i].progress > max(settled, (best - estimates[i].log_evidence) / HOPELESS - 1)
            ]
            if not active or (rival is not None and _has_won(active, estimates, rival)):
                break
        return estimates

    def sample(self, samplers: list[Sampler], hard: bool) -> None:
        active = {str(i): sampler for i, sampler in enumerate(samplers)}
        own_levels = [name for name, sampler in active.items() if sampler.own_levels]
        for step in range(MOST_DRAWS):
            proposals = {name: vars(sampler.proposal) for name, sampler in active.items()}
            reply = self.ask(DrawComponents, proposals, own_levels, step)
            for name, sampler in active.items():
                sampler.absorb(_part(reply, name))
            active = {name: sampler for name, sampler in active.items() if not sampler.finished(hard)}
            if not active:
                break


def _has_won(active: list[int], estimates: list[Estimate], rival: float) -> bool:
    """Whether the only fit that still climbs is a mixture, and is far ahead already."""
    others = [rival, *(one.log_evidence for i, one in enumerate(estimates) if i != active[0])]
    leader = estimates[active[0]]
    return len(active) == 1 and leader.count > 1 and leader.log_evidence > max(others) + HOPELESS


def _part(reply: dict[str, Array], name: str) -> dict[str, Array]:
    return {key.partition("/")[2]: value for key, value in reply.items() if key.startswith(f"{name}/")}
