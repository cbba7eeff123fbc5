"""Which learner chooses the coupling, given the model and what the options leave open."""

from dataclasses import replace

from fedgtv.config.options import is_word
from fedgtv.federation.clients import Clients
from fedgtv.graphs.learned import Learned
from fedgtv.methods.gtvmin import classifiers, screening
from fedgtv.methods.gtvmin.coupling import Coupling
from fedgtv.methods.gtvmin.evidence.families import has_affordable_curvature
from fedgtv.methods.gtvmin.evidence.learner import learn
from fedgtv.methods.gtvmin.proposals import has_attributes
from fedgtv.methods.gtvmin.selection import select
from fedgtv.solvers.conjugate_gradient import ConjugateGradient
from fedgtv.solvers.penalties import Squared


def choose_coupling(clients: Clients) -> tuple[Clients, Coupling]:
    """The coupling, and the view of the clients that it was chosen for."""
    all_open, plan = _all_open(clients), clients.plan
    if has_affordable_curvature(clients.learner):
        # The evidence fuses shared parameters, which only conjugate gradient solves in few rounds.
        if all_open and not plan.conditions and isinstance(plan.solver, ConjugateGradient | None):
            return clients, _from_evidence(clients.unobserved())  # personal intercepts replace class shares
        all_open = False
    if plan.alphas is None and not plan.privacy:
        clients = classifiers.with_fitted_shares(clients)
    return clients, classifiers.learn(clients) if all_open and classifiers.suits(clients) else select(clients)


def _from_evidence(clients: Clients) -> Coupling:
    clients.history.phase = "evidence"
    learned = Coupling(**clients.checkpointed("evidence", lambda: {"found": vars(learn(clients))})["found"])
    # Only neighbours can follow a continuum's shape, or use what the clients' attributes say.
    if learned.record["shaped"] or (has_attributes(clients) and learned.structure != "clusters"):
        validated = select(clients.with_ridge(learned.ridge), learned)
        return _combined(learned, validated)
    return learned


def _all_open(clients: Clients) -> bool:
    """Whether the options leave the graph, alpha and the weights all to be learned, for the squared penalty.

    Hostile clients could falsify any sum, so with them the graph is rewired and screened instead.
    """
    plan, options = clients.plan, clients.plan.options
    unset = options.alpha, options.penalty_weights, options.client_weights, options.representation
    return (
        plan.learned == Learned()
        and all(is_word(option, "auto") for option in unset)
        and type(plan.penalty) is Squared
        and not (options.weight_by_rows or plan.privacy or screening.expects_attacks(clients))
    )


def _combined(learned: Coupling, validated: Coupling) -> Coupling:
    """The evidence's findings, with the graph that validation chose."""
    record, notes = learned.record | validated.record, learned.notes + validated.notes
    if record.get("graph") in (None, "evidence"):
        return replace(learned, record=record, notes=notes)
    chosen = {
        name: getattr(validated, name) for name in ("graph", "alpha", "penalty_weights", "client_weights")
    }
    if learned.structure == "shared" and validated.structure == "continuum":
        notes[0] = "The clients differ, in a way that their attributes show and their rows alone do not."
        chosen["structure"] = "continuum"
    return replace(learned, record=record, notes=notes, **chosen)
