"""The default coupling of classifiers that are too large for full curvatures: linear ones, and networks."""

from fedgtv.federation.clients import Clients
from fedgtv.federation.operations import Represent
from fedgtv.graphs.class_means import ClassSummaries
from fedgtv.methods.gtvmin.classifiers.linear import learn_linear
from fedgtv.methods.gtvmin.classifiers.networks import learn_network
from fedgtv.methods.gtvmin.classifiers.partitions import propose
from fedgtv.methods.gtvmin.classifiers.shares import with_fitted_shares
from fedgtv.methods.gtvmin.coupling import Coupling
from fedgtv.models.linear_losses import LinearLearner
from fedgtv.solvers.conjugate_gradient import ConjugateGradient

__all__ = ["learn", "suits", "with_fitted_shares"]


def suits(clients: Clients) -> bool:
    """Whether `learn` can choose the coupling: for a classifier, with rows enough for validation."""
    learner, plan = clients.learner, clients.plan
    is_network = not learner.convex and "reach" in learner.offers
    # Only conjugate gradient solves a linear model's tight coupling in few rounds.
    is_solvable = not plan.conditions and isinstance(plan.solver, ConjugateGradient | None)
    known = is_network or (isinstance(learner, LinearLearner) and is_solvable)
    return clients.schema.task == "classification" and known and bool(clients.folds(1))


def learn(clients: Clients) -> Coupling:
    """Propose clusters from the clients' class means, and let the trained models decide."""
    clients = clients.unobserved()
    clients.history.phase = "graph"
    released = clients.run(Represent({"name": "class_means"}))["vectors"]
    partitions = propose(ClassSummaries.of(released, clients.schema.n_classes), clients.schema.seed)
    return (learn_linear if isinstance(clients.learner, LinearLearner) else learn_network)(
        clients, partitions
    )
