"""A run from end to end, as the coordinator sees it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from fedgtv.api.clusters import find_clusters
from fedgtv.api.summary import setting_notes, summarise
from fedgtv.clustering.groups import encode_groups
from fedgtv.clustering.limits import require_dimensions, require_room
from fedgtv.config.options import Plan
from fedgtv.evaluation.certificates import Certifier
from fedgtv.evaluation.curves import curve_table
from fedgtv.evaluation.results import Results, Trained
from fedgtv.evaluation.scoring import run_metrics, score_fit, score_notes, scoring_operation
from fedgtv.federation.clients import Clients
from fedgtv.federation.coordinator import Federation
from fedgtv.federation.operation import Operation
from fedgtv.federation.operations import LocalObjective
from fedgtv.federation.scope import Scope
from fedgtv.federation.setup import set_up
from fedgtv.methods.base import Fit, Method
from fedgtv.methods.choice import choose_methods
from fedgtv.methods.fitting import train
from fedgtv.methods.units import restored, view_for
from fedgtv.models.base import Model

Outcome = dict[str, Any]
"""One finished method as plain data, so that a checkpoint can hold it."""


def coordinate(federation: Federation, plan: Plan) -> tuple[Results, Model]:
    """The results, and the model as the main method trained it."""
    roster, options = federation.roster, plan.options
    if isinstance(plan.n_clusters, int):
        n = len(roster.ids)
        require_dimensions(plan.n_clusters, n, len(encode_groups(roster.groups, n).names))
        require_room(plan.n_clusters, plan.clustering.min_size if plan.clustering else None, n)
    clients = set_up(federation, plan)
    methods, outcomes = choose_methods(clients), dict[str, Outcome]()
    notes = setting_notes(clients, methods)
    for place, (name, method) in enumerate(methods.items(), 1):
        clients.shared.memo, clients.shared.latest = {}, None
        clients.place_for(None)
        work = partial(train_baseline if outcomes else _main, clients, name, method)
        stage = f"method-{options.max_rounds}-{options.tol}"
        outcomes[name] = work() if place == len(methods) else clients.checkpointed(stage, work)

    (name, main), *others = outcomes.items()
    known = {"rows": roster.counts, "group": roster.groups, "true_cluster": roster.true_clusters}
    columns = {key: column for key, column in known.items() if column is not None} | main["columns"]
    columns |= {"score": main["scores"]} | {f"score_{other}": one["scores"] for other, one in others}
    summary = {"method": name, **main["summary"]} | {
        "methods": {each: one["figures"] for each, one in outcomes.items()},
        "privacy": clients.guarantee(),
        "lost_clients": [str(roster.ids[client]) for client in federation.lost],
        "notes": [
            *notes,
            *(note for one in outcomes.values() for note in one["notes"]),
            *score_notes(main["figures"]),
            *federation.loss_notes,
        ],
    }
    results = Results(
        summary,
        roster.ids,
        columns,
        main["arrays"],
        main["graph"],
        clients.history.table(),
        clients.encoding,
        clients.schema,
        roster.attributes,
        _exported(main),
        {other: Trained(one["arrays"], _exported(one)) for other, one in others},
        curve_table(clients),
    )
    return results, replace(clients, scope=Scope(**main["scope"])).model


def train_baseline(clients: Clients, name: str, method: Method) -> Outcome:
    fit, _, cost = _trained(clients, name, method)
    outcome = _fetched(clients, fit)
    if fit.clusters is not None:
        outcome["arrays"]["clusters"] = fit.clusters
    notes = [note if name in note else f"{name}: {note}" for note in fit.notes]
    return _scored(clients, fit, outcome, fit.clusters, cost) | {"notes": notes}


def _main(clients: Clients, name: str, method: Method) -> Outcome:
    """The main method also gets the run's clusters and, where it solves GTVMin, their certificates."""
    fit, rounds, cost = _trained(clients, name, method)
    clients, n = clients.like(fit.models), clients.n_clients
    graph = sparse.csr_array((n, n) if fit.graph is None else fit.graph)
    summary, warnings = summarise(clients, fit, graph, rounds, cost["rounds"])
    # The bound needs every client's exact loss and true vector.
    certified = fit.solution and fit.alpha is not None and not clients.plan.privacy and clients.scored.all()
    only_losses = certified and clients.plan.n_clusters is None  # clusters' certificates measure them too
    outcome = _fetched(clients, fit, [LocalObjective()] if only_losses else [])
    parameters = outcome["arrays"]["parameters"]
    plain = clients.mixing(None).excluding(fit.excluded)  # a cluster's model is never a mixture
    unmixed = replace(fit, models=plain.new_models()) if clients.scope.components else fit
    clusters = find_clusters(plain, unmixed, parameters)
    labels = clusters.columns.get("cluster")
    outcome = _scored(clients, fit, outcome, fit.clusters if labels is None else labels, cost)

    weights = {"penalty_weights": fit.penalty_weights, "client_weights": fit.client_weights}
    outcome["arrays"] |= {key: array for key, array in weights.items() if array is not None}
    losses, certificates = np.full(n, np.nan), []
    if certified and fit.alpha is not None:
        certifier = Certifier(clients, graph, fit.alpha, summary["penalty"], fit.models, outcome["arrays"])
        certificates, losses = certifier.of_clusters(labels), certifier.losses
    outcome["arrays"] |= clusters.arrays | {"local_losses": losses}
    return outcome | {
        "summary": summary | {"clusters": clusters.record, "certificates": certificates},
        "columns": clusters.columns,
        "graph": graph,
        "scope": vars(clients.scope),
        "notes": [*fit.notes, *warnings, *clusters.notes],
    }


def _trained(clients: Clients, name: str, method: Method) -> tuple[Fit, int, dict[str, int]]:
    """The fit, the rounds of its final training, and the rounds and bytes of all of it, tuning included."""
    history = clients.history
    before = history.rounds, history.bytes
    fit, rounds = train(view_for(clients, method), name, method)
    return (
        restored(clients, fit),
        rounds,
        {"rounds": history.rounds - before[0], "bytes": history.bytes - before[1]},
    )


def _fetched(clients: Clients, fit: Fit, measuring: Sequence[Operation] = ()) -> Outcome:
    """Handing the finished models to the coordinator is no part of training them."""
    clients.history.phase = "results"
    # If a node is lost in between, the scores are asked for again, for which privacy has no budget.
    scoring = [] if clients.plan.privacy else [scoring_operation(clients, run_metrics(clients))]
    fetched = clients.fetch_whole(fit.models, measuring=[*scoring, *measuring])
    return {
        "arrays": fit.arrays | {"parameters": fetched.parameters, "private": fetched.personal},
        "exported": fetched.exported and [np.frombuffer(item, np.uint8) for item in fetched.exported],
    }


def _scored(clients: Clients, fit: Fit, outcome: Outcome, labels: Any, cost: dict[str, int]) -> Outcome:
    figures, scores = score_fit(clients.like(fit.models), fit.models, outcome["arrays"]["parameters"], labels)
    return outcome | {"figures": figures | cost | {"settings": fit.settings}, "scores": scores}


def _exported(outcome: Outcome) -> list[bytes] | None:
    return outcome["exported"] and [item.tobytes() for item in outcome["exported"]]
