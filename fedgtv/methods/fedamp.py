"""FedAMP (Huang et al. 2021): each client is drawn to a mix of the models that are close to its own."""

from dataclasses import dataclass

import numpy as np

from fedgtv.arrays import Array
from fedgtv.methods.base import Fit, round_budget
from fedgtv.methods.interface import (
    Candidates,
    Clients,
    Each,
    LocalClients,
    LocalModels,
    Operation,
    PerClient,
    Reduction,
)
from fedgtv.methods.local_steps import (
    Proximal,
    around,
    pass_numbers,
    train,
)
from fedgtv.methods.training import local_fits, typical_curvature
from fedgtv.support import checks

MOST_CLIENTS = 5000


@dataclass(frozen=True, kw_only=True)
class FedAMP(Proximal):
    """Minimise the clients' losses + ``lam`` times the sum over pairs of ``1 - exp(-distance^2 / sigma)``.

    Parameters
    ----------
    lam : float, optional
        The paper's lambda.
    sigma : float, optional
        The squared distance over which attention fades.
    alpha : float, optional
        The step size. By default ``sigma / clients``, so that no client's weight on itself is negative.
    rounds, passes, learning_rate, ridge : optional
        See docs/baselines.md.
    """

    lam: float | None = None
    sigma: float | None = None
    alpha: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("lam", "sigma", "alpha"):
            if getattr(self, name) is not None:
                checks.number(name, getattr(self, name), positive=True)

    def objection(self, clients: Clients) -> str | None:
        if clients.n_clients > MOST_CLIENTS:
            return (
                f"compares all pairs, so it takes at most {MOST_CLIENTS:,} clients, not {clients.n_clients:,}"
            )
        return super().objection(clients)

    def candidates(self, clients: Clients) -> dict[str, Candidates]:
        if self.lam is not None and self.sigma is not None:
            return super().candidates(clients)
        curvature, sigma = typical_curvature(clients), self.sigma
        if sigma is None:
            fits = local_fits(clients, clients.new_models(), curvature)
            sigma = float(np.median(_squared_distances(fits))) or 1.0
        lam = curvature * (self.alpha or sigma / clients.n_clients)
        return {"sigma": around(sigma), "lam": around(lam)} | super().candidates(clients)

    def fit(self, clients: Clients) -> Fit:
        assert self.lam is not None and self.sigma is not None
        alpha, models = self.alpha or self.sigma / clients.n_clients, clients.new_models()
        state = {"W": np.tile(clients.learner.initial(), (clients.n_clients, 1))}
        for _ in clients.rounds(self.rounds or round_budget(clients), models, state):
            W = state["W"]
            xi = alpha * np.exp(-_squared_distances(W) / self.sigma) / self.sigma
            xi[np.diag_indices_from(xi)] += 1 - xi.sum(axis=1)
            cloud = PerClient(xi.astype(W.dtype) @ W)
            reply = clients.run(
                TrainNear(cloud, self.lam / alpha, self.passes or 1, self.learning_rate), models
            )
            W[reply.heard] = reply["parameters"][reply.heard]
        return Fit(models)


@dataclass(frozen=True)
class TrainNear(Operation):
    cloud: Array
    strength: float
    passes: int
    learning_rate: float | None

    def run(self, node: LocalClients, models: LocalModels) -> dict[str, Reduction]:
        numbers = pass_numbers(node, self.passes)
        models.parameters = train(
            node.losses, models.parameters, numbers, self.learning_rate, self.cloud, self.strength
        )
        return {"parameters": Each(models.parameters)}


def _squared_distances(W: Array) -> Array:
    centred = W - W.mean(axis=0)  # networks differ by little of their length
    products = (centred @ centred.T).astype(float)
    return np.maximum(np.add.outer(products.diagonal(), products.diagonal()) - 2 * products, 0)
