"""FedEM (Marfoq et al. 2021): every client's rows come from its own mixture of a few shared models."""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from fedgtv.arrays import Array
from fedgtv.methods.base import Fit, round_budget
from fedgtv.methods.interface import (
    Candidates,
    Clients,
    Each,
    LocalClients,
    LocalModels,
    Mean,
    Operation,
    Reduction,
)
from fedgtv.methods.local_steps import (
    Stepping,
    is_network,
    pass_numbers,
    random_starts,
    train_weighted,
)
from fedgtv.models.linear_losses import LinearLearner
from fedgtv.models.mixture import LEAST_WEIGHT, MixtureLosses, row_losses
from fedgtv.support import checks


@dataclass(frozen=True, kw_only=True)
class FedEM(Stepping):
    """Expectation-maximisation over shared components. A client predicts with its mixture of them.

    Parameters
    ----------
    components : int, optional
        The paper's M. At 1 this is FedAvg.
    rounds, passes, learning_rate, ridge : optional
        See docs/baselines.md.
    """

    components: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.components is not None:
            checks.whole("components", self.components)

    def objection(self, clients: Clients) -> str | None:
        if not (is_network(clients) or isinstance(clients.learner, LinearLearner)):
            return "weights single rows, so it needs a network or a built-in linear model"
        return super().objection(clients)

    def candidates(self, clients: Clients) -> dict[str, Candidates]:
        return {"components": Candidates((2, 3, 4, 6, 8, 12, 16), 3)} | super().candidates(clients)

    def fit(self, clients: Clients) -> Fit:
        assert self.components is not None
        state, clients = {"theta": random_starts(clients, self.components)}, clients.mixing(self.components)
        models = clients.new_models()
        for _ in clients.rounds(self.rounds or round_budget(clients), models, state):
            reply = clients.run(EMStep(state["theta"], self.passes or 1, self.learning_rate), models)
            state["theta"] = reply["theta"].reshape(self.components, -1)
        weights = clients.run(TakeComponents(state["theta"]), models)["weights"]
        return Fit(
            models,
            np.unique(weights.argmax(axis=1), return_inverse=True)[1],
            arrays={"mixture_weights": weights},
        )


@dataclass(frozen=True)
class EMStep(Operation):
    theta: Array
    passes: int
    learning_rate: float | None

    def run(self, node: LocalClients, models: LocalModels) -> dict[str, Reduction]:
        mixture, rows = _with_components(node, self.theta), node.rows("train")
        pi, q = mixture.learner.parts(mixture.private)[0], np.empty((0, len(self.theta)))
        if len(rows.y):
            prior = np.log(np.maximum(pi, LEAST_WEIGHT))[rows.owner]
            q = softmax(prior - row_losses(mixture.component_outputs(rows), rows.y), axis=1)
            np.divide(rows.sums(q), rows.counts[:, None], out=pi, where=rows.counts[:, None] > 0)
        numbers = pass_numbers(node, self.passes)
        trained = [
            train_weighted(mixture.component, W, numbers, self.learning_rate, q[:, m])
            for m, W in enumerate(mixture.components())
        ]
        models.parameters = pi @ self.theta
        return {"theta": Mean(np.hstack(trained))}


@dataclass(frozen=True)
class TakeComponents(Operation):
    theta: Array

    def run(self, node: LocalClients, models: LocalModels) -> dict[str, Reduction]:
        mixture = _with_components(node, self.theta)
        pi = mixture.learner.parts(mixture.private)[0]
        models.parameters = pi @ self.theta
        return {"weights": Each(pi)}


def _with_components(node: LocalClients, theta: Array) -> MixtureLosses:
    mixture = node.losses
    assert isinstance(mixture, MixtureLosses)
    mixture.learner.parts(mixture.private)[1][:] = theta
    return mixture
