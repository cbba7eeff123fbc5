"""FedProx (Li et al. 2020): federated averaging with a pull towards the model that clients received."""

from dataclasses import dataclass

from fedgtv.methods.base import Fit, round_budget
from fedgtv.methods.interface import (
    Candidates,
    Clients,
)
from fedgtv.methods.local_steps import (
    Proximal,
    Steps,
    around,
)
from fedgtv.methods.training import typical_curvature
from fedgtv.support import checks


@dataclass(frozen=True, kw_only=True)
class FedProx(Proximal):
    """One model for all clients. Each trains on its loss + ``mu / 2 * ||w - shared model||^2``.

    Parameters
    ----------
    mu : float, optional
        The strength of the pull. At 0 this is FedAvg.
    rounds, passes, learning_rate, ridge : optional
        See docs/baselines.md.
    """

    mu: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mu is not None:
            checks.number("mu", self.mu)

    def candidates(self, clients: Clients) -> dict[str, Candidates]:
        pull = {"mu": around(typical_curvature(clients))} if self.mu is None else {}
        return pull | super().candidates(clients)

    def fit(self, clients: Clients) -> Fit:
        assert self.mu is not None
        models, steps = clients.new_models(), Steps(self.passes or 1, self.learning_rate, self.mu)
        for _ in clients.rounds(self.rounds or round_budget(clients), models, {}):
            clients.assign(models, clients.run(steps, models)["parameters"])
        return Fit(models)
