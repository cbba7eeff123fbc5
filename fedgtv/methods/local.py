"""Local training: no client learns from another."""

from dataclasses import dataclass

from fedgtv.evaluation.tuning import Candidates
from fedgtv.federation.clients import Clients
from fedgtv.methods.base import Fit
from fedgtv.methods.training import Baseline, pass_candidates, train_alone


@dataclass(frozen=True, kw_only=True)
class Local(Baseline):
    """Every client trains alone.

    Parameters
    ----------
    passes : int, optional
        Local passes, where the fit has no closed form. `rounds` means the same here.
    ridge : float, optional
    """

    passes: int | None = None

    def candidates(self, clients: Clients) -> dict[str, Candidates]:
        return super().candidates(clients) | ({} if self.rounds else pass_candidates(clients))

    def fit(self, clients: Clients) -> Fit:
        models = clients.new_models()
        train_alone(clients, models, self.passes or self.rounds)
        return Fit(models)
