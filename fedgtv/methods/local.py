"""Local training: no client learns from another."""

from dataclasses import dataclass, replace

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
        candidates, learner = super().candidates(clients), clients.learner
        # Least squares is worst with about as many rows as parameters. A fold has fewer, and hides that.
        if (
            learner.quadratic
            and "ridge" in candidates
            and (abs(clients.counts / learner.size - 1) < 0.2).any()
        ):
            ridge = candidates["ridge"]
            candidates["ridge"] = replace(
                ridge, values=[value for value in ridge.values if value >= ridge.first]
            )
        return candidates | ({} if self.rounds else pass_candidates(clients))

    def fit(self, clients: Clients) -> Fit:
        models = clients.new_models()
        train_alone(clients, models, self.passes or self.rounds)
        return Fit(models)
