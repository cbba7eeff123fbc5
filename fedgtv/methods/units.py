"""Built-in methods train on standardised rows, unless the user gave them a setting that has units."""

from dataclasses import replace

import numpy as np

from fedgtv.config.options import is_word
from fedgtv.config.units import is_unit_free
from fedgtv.evaluation import norms
from fedgtv.federation.clients import Clients
from fedgtv.methods.base import Fit, Method
from fedgtv.methods.gtvmin.method import GTVMin
from fedgtv.solvers.penalties import L1, L2, Squared

DEGREES = {Squared: 2, L2: 1, L1: 1}


def view_for(clients: Clients, method: Method) -> Clients:
    """The view in which `method` is tuned and trained."""
    plan = clients.plan
    if not is_unit_free(method):
        return clients
    if not isinstance(method, GTVMin):
        return clients.standardised()
    alpha = plan.options.alpha if method.alpha is None else method.alpha
    automatic = is_word(alpha, "auto") and is_word(plan.options.penalty_weights, "auto")
    if not (automatic and type(plan.penalty) in DEGREES and is_unit_free(plan.solver, plan.graph_learner)):
        return clients
    # Centring mixes parameters, and no weights can undo that in a sum of absolute values.
    return clients.standardised(centred=not isinstance(plan.penalty, L1))


def restored(clients: Clients, fit: Fit) -> Fit:
    """The fit in the units of the encoded rows.

    Its penalty weights would become a large and badly conditioned matrix, so they stay standardised in its
    arrays. They take the factor that leaves alpha and the client weights as they are.
    """
    view = clients.like(fit.models)
    if (scaling := view.learner.row_scaling) is None:
        return fit
    fit = replace(fit, models=clients.restored(fit.models))
    if fit.solution is None:
        return fit
    weights = np.ones(view.learner.size) if fit.penalty_weights is None else fit.penalty_weights
    factor = scaling.target_scale ** (4 / DEGREES.get(type(clients.plan.penalty), 2) - 2)
    arrays = {norms.WEIGHTS: factor * weights, norms.CENTRES: scaling.centres}
    return replace(fit, penalty_weights=None, arrays=fit.arrays | arrays)
