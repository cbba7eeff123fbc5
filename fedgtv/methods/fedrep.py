"""FedRep (Collins et al. 2021): each client fits its head to the shared body, and then improves the body."""

from dataclasses import dataclass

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
    Stepping,
    body_size,
    head_objection,
    pass_numbers,
    train_columns,
)
from fedgtv.support import checks


@dataclass(frozen=True, kw_only=True)
class FedRep(Stepping):
    """A shared body under a personal head, trained in turns. Bodies are averaged with equal weights.

    Parameters
    ----------
    tau : int, optional
        Passes on the head in each round. The body then gets `passes`.
    personal_layers : int, default=1
        How many of the last layers form the head. A linear model's last layer is its intercept.
    rounds, passes, learning_rate, ridge : optional
        See docs/baselines.md.
    """

    tau: int | None = None
    personal_layers: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.whole("personal_layers", self.personal_layers)
        if self.tau is not None:
            checks.whole("tau", self.tau, 0)

    def objection(self, clients: Clients) -> str | None:
        return super().objection(clients) or head_objection(clients.learner, self.personal_layers)

    def candidates(self, clients: Clients) -> dict[str, Candidates]:
        return super().candidates(clients) | {"tau": Candidates((1, 3, 10), 1, patience=1)}

    def fit(self, clients: Clients) -> Fit:
        assert self.tau is not None
        models, body = clients.new_models(), body_size(clients.learner, self.personal_layers)
        training = TrainInTurns(self.tau, self.passes or 1, self.learning_rate, body)
        for _ in clients.rounds(self.rounds or round_budget(clients), models, {}):
            clients.assign_leading(models, clients.run(training, models)["body"])
        return Fit(models)


@dataclass(frozen=True)
class TrainInTurns(Operation):
    tau: int
    passes: int
    learning_rate: float | None
    body: int

    def run(self, node: LocalClients, models: LocalModels) -> dict[str, Reduction]:
        numbers, rate = pass_numbers(node, self.tau + self.passes), self.learning_rate
        W = train_columns(node, models.parameters, numbers[: self.tau], rate, slice(self.body, None))
        W = models.parameters = train_columns(node, W, numbers[self.tau :], rate, slice(self.body))
        return {"body": Mean(W[:, : self.body], node.counts > 0)}
