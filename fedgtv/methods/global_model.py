"""One model for everybody: the fit to all rows, as if they were in one place."""

from dataclasses import dataclass

from fedgtv.federation.clients import Clients
from fedgtv.methods.base import Fit
from fedgtv.methods.training import Pooling, together


@dataclass(frozen=True, kw_only=True)
class Global(Pooling):
    """The fit to all rows, from the clients' sums.

    Parameters
    ----------
    rounds : int, optional
        The most rounds of L-BFGS, or for a model that is not convex those of averaging.
    ridge : float, optional
    """

    def fit(self, clients: Clients) -> Fit:
        models = clients.new_models()
        self.pool(clients, models, together(clients))
        return Fit(models)
