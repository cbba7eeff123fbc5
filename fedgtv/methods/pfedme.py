"""pFedMe (Dinh et al. 2020): gradient descent on the Moreau envelopes of the clients' losses."""

from dataclasses import dataclass

import numpy as np

from fedgtv.arrays import Array
from fedgtv.methods.base import Fit, round_budget
from fedgtv.methods.interface import (
    Candidates,
    Clients,
    LocalClients,
    LocalModels,
    Mean,
    Operation,
    Reduction,
)
from fedgtv.methods.local_steps import (
    Proximal,
    around,
    pass_numbers,
    train,
)
from fedgtv.methods.training import typical_curvature
from fedgtv.support import checks


@dataclass(frozen=True, kw_only=True)
class PFedMe(Proximal):
    """Each client's model minimises its loss + ``lam / 2 * ||theta - w||^2``, and w is learned with them.

    Parameters
    ----------
    lam : float, optional
        The paper's lambda.
    eta : float, optional
        The step on w. By default ``1 / lam``, the longest that is safe for every convex loss.
    beta : float, default=1
        How far the coordinator moves towards the clients' mean, which has equal weights.
    local_rounds : int, default=1
        The paper's R: steps on w in each round. Before each, theta gets `passes` passes, the paper's K.
    rounds, passes, learning_rate, ridge : optional
        See docs/baselines.md.
    """

    lam: float | None = None
    eta: float | None = None
    beta: float = 1.0
    local_rounds: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.whole("local_rounds", self.local_rounds)
        checks.number("beta", self.beta)
        for name in ("lam", "eta"):
            if getattr(self, name) is not None:
                checks.number(name, getattr(self, name), positive=True)

    def candidates(self, clients: Clients) -> dict[str, Candidates]:
        pull = {"lam": around(typical_curvature(clients))} if self.lam is None else {}
        return pull | super().candidates(clients)

    def fit(self, clients: Clients) -> Fit:
        assert self.lam is not None
        models, state = clients.new_models(), {"w": clients.learner.initial()}
        settings = self.lam, self.eta or 1 / self.lam, self.local_rounds, self.passes or 1, self.learning_rate
        for _ in clients.rounds(self.rounds or round_budget(clients), models, state):
            mean = clients.run(MoreauSteps(state["w"], *settings), models)["w"]
            state["w"] = (1 - self.beta) * state["w"] + self.beta * mean
        return Fit(models)


@dataclass(frozen=True)
class MoreauSteps(Operation):
    w: Array
    lam: float
    eta: float
    local_rounds: int
    passes: int
    learning_rate: float | None

    def run(self, node: LocalClients, models: LocalModels) -> dict[str, Reduction]:
        theta, w = models.parameters, np.tile(self.w, (len(node.counts), 1))
        numbers = pass_numbers(node, self.local_rounds * self.passes)
        for first in range(0, len(numbers), self.passes):
            theta = train(
                node.losses, theta, numbers[first : first + self.passes], self.learning_rate, w, self.lam
            )
            w += self.eta * self.lam * (theta - w)
        models.parameters = theta
        return {"w": Mean(w, node.counts > 0)}
