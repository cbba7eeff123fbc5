"""A run from end to end, as the coordinator sees it."""

from typing import Any

import numpy as np

from fedgtv.api.clusters import find_clusters
from fedgtv.api.summary import summarise
from fedgtv.clustering.groups import encode_groups
from fedgtv.clustering.limits import require_dimensions
from fedgtv.config.options import Plan
from fedgtv.evaluation.certificates import Certifier
from fedgtv.evaluation.results import Results
from fedgtv.evaluation.scoring import score_fit
from fedgtv.federation.clients import Trainer
from fedgtv.federation.coordinator import Federation
from fedgtv.federation.privacy.clients import PrivateTrainer
from fedgtv.federation.rounds import Solution
from fedgtv.methods import choose_baselines, train_baseline
from fedgtv.methods.gtvmin.screening import set_aside
from fedgtv.methods.gtvmin.selection import Selection, select


def coordinate(federation: Federation, plan: Plan) -> Results:
    roster, ledger = federation.roster, federation.ledger
    if isinstance(plan.n_clusters, int):
        n = len(roster.ids)
        require_dimensions(plan.n_clusters, n, len(encode_groups(roster.groups, n).names))
    untuned = (PrivateTrainer if plan.privacy else Trainer).set_up(federation, plan)
    baselines = choose_baselines(plan.options.baselines, untuned)

    selection = select(untuned)
    trainer = untuned if selection.ridge is None else untuned.with_ridge(selection.ridge)
    solution = _solve(trainer, selection)
    models, summary = solution.models, summarise(trainer, selection, solution)
    cost = {"rounds": summary["total_rounds"], "bytes": ledger.bytes_between(0, summary["total_rounds"])}

    clusters = find_clusters(*set_aside(trainer, models, selection.graph), selection.n_clusters)
    labels = clusters.columns.get("cluster")
    known = {"rows": roster.counts, "group": roster.groups, "true_cluster": roster.true_clusters}
    columns = {name: column for name, column in known.items() if column is not None} | clusters.columns
    arrays = {"parameters": models.shared, "private": models.private, **clusters.arrays}
    figures, columns["score"] = score_fit(trainer, models, labels)
    methods = {"gtvmin": figures | cost}

    arrays["local_losses"], certificates = np.full(trainer.n_clients, np.nan), []
    if not plan.privacy and trainer.honest.all():  # the bound needs every client's exact loss and true vector
        certifier = Certifier(trainer, selection.graph, selection.alpha, summary["penalty"], models)
        arrays["local_losses"], certificates = certifier.losses, certifier.of_clusters(labels)
    exported = trainer.export(models)

    for name in baselines:
        fit, spent = train_baseline(name, untuned)
        figures, columns[f"score_{name}"] = score_fit(trainer, fit.models, fit.labels)
        methods[name] = figures | spent | {"settings": fit.settings}

    summary |= {
        "methods": methods,
        "clusters": clusters.record,
        "certificates": certificates,
        "privacy": trainer.account(),
        "lost_clients": [str(roster.ids[client]) for client in federation.lost],
        "notes": summary.pop("notes") + clusters.notes,
    }
    described = trainer.encoding, trainer.schema, roster.attributes
    return Results(
        summary, roster.ids, columns, arrays, selection.graph, ledger.table(), *described, exported
    )


def _solve(trainer: Trainer, selection: Selection) -> Solution:
    options = trainer.plan.options
    trainer.rehost(selection.graph)
    trainer.ledger.phase = "solve"
    limits: dict[str, Any] = {"tol": options.tol, "max_rounds": options.max_rounds, "resumable": True}
    return trainer.solve(selection.graph, selection.alpha, selection.start, **limits)
