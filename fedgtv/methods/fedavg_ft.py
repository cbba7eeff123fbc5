"""FedAvg with fine-tuning (Wang et al. 2019): each client trains the shared model a little further."""

from dataclasses import dataclass, fields

import numpy as np

from fedgtv.methods.base import Fit, round_budget
from fedgtv.methods.fedavg import FedAvg
from fedgtv.methods.interface import (
    Candidates,
    Clients,
    LocalClients,
    LocalModels,
    Max,
    Operation,
    Reduction,
)
from fedgtv.methods.local_steps import (
    train,
)
from fedgtv.methods.training import typical_curvature
from fedgtv.support import checks

FINE_TUNING = (0, 1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
SHORT = 10  # an implicit step's pull, in typical curvatures


@dataclass(frozen=True, kw_only=True)
class FineTunedFedAvg(FedAvg):
    """`FedAvg`, and then local training.

    Parameters
    ----------
    fine_tuning : int, optional
        The number of local passes at the end. At 0 this is FedAvg.
    rounds, passes, paper, learning_rate, first_step, strength, ridge : optional
        Those of `FedAvg`.
    """

    fine_tuning: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fine_tuning is not None:
            checks.whole("fine_tuning", self.fine_tuning, 0)

    def candidates(self, clients: Clients) -> dict[str, Candidates]:
        shared = {name: values for name, values in super().candidates(clients).items() if name != "rounds"}
        return {"fine_tuning": Candidates(FINE_TUNING, 4)} | shared

    def fit(self, clients: Clients) -> Fit:
        averaging = FedAvg(**{field.name: getattr(self, field.name) for field in fields(FedAvg)})
        models = clients.copy(
            clients.once(repr(averaging), lambda view: {"models": averaging.fit(view).models})["models"]
        )
        if self.fine_tuning:
            # A convex model's free pass would forget the shared model, so its steps are implicit and short.
            implicit = clients.learner.convex and self.learning_rate is None
            strength = SHORT * typical_curvature(clients) if implicit else self.strength or 0.0
            first = (self.rounds or round_budget(clients)) * (self.passes or 1) + 1
            clients.run(FineTuning(first, self.fine_tuning, self.learning_rate, strength), models)
        return Fit(models)


@dataclass(frozen=True)
class FineTuning(Operation):
    first_pass: int
    passes: int
    learning_rate: float | None
    strength: float

    def run(self, node: LocalClients, models: LocalModels) -> dict[str, Reduction]:
        for number in range(self.first_pass, self.first_pass + self.passes):
            W = models.parameters
            models.parameters = train(
                node.losses, W, range(number, number + 1), self.learning_rate, W, self.strength
            )
        return {"largest": Max(np.abs(models.parameters).max(axis=1))}  # so that divergence is reported
