"""FedPer (Arivazhagan et al. 2019): clients average the base layers, and keep the last ones."""

from dataclasses import dataclass

from fedgtv.methods.base import Fit, round_budget
from fedgtv.methods.interface import (
    Clients,
    LocalClients,
    LocalModels,
    Mean,
    Operation,
    Reduction,
)
from fedgtv.methods.local_steps import (
    Stepping,
    body_size,
    head_objection,
    pass_numbers,
    train,
)
from fedgtv.support import checks


@dataclass(frozen=True, kw_only=True)
class FedPer(Stepping):
    """A shared body under a personal head, trained together.

    Parameters
    ----------
    personal_layers : int, default=1
        The paper's K_P: how many of the last layers form the head. At 0 this is FedAvg. A linear model's
        last layer is its intercept.
    rounds, passes, learning_rate, ridge : optional
        See docs/baselines.md.
    """

    personal_layers: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.whole("personal_layers", self.personal_layers, 0)

    def objection(self, clients: Clients) -> str | None:
        return super().objection(clients) or head_objection(clients.learner, self.personal_layers)

    def fit(self, clients: Clients) -> Fit:
        models, body = clients.new_models(), body_size(clients.learner, self.personal_layers)
        training = TrainWhole(self.passes or 1, self.learning_rate, body)
        for _ in clients.rounds(self.rounds or round_budget(clients), models, {}):
            clients.assign_leading(models, clients.run(training, models)["body"])
        return Fit(models)


@dataclass(frozen=True)
class TrainWhole(Operation):
    passes: int
    learning_rate: float | None
    body: int

    def run(self, node: LocalClients, models: LocalModels) -> dict[str, Reduction]:
        W = models.parameters
        W = models.parameters = train(
            node.losses, W, pass_numbers(node, self.passes), self.learning_rate, W, 0
        )
        return {"body": Mean(W[:, : self.body])}
