"""A run from end to end, as the coordinator sees it."""

import warnings
from typing import Any

import numpy as np
from scipy import sparse

from fedgtv.arrays import Array
from fedgtv.baselines import choose_baselines, train_baseline
from fedgtv.clustering.groups import encode_groups
from fedgtv.clustering.limits import require_dimensions
from fedgtv.conditions.tolerance import name_of
from fedgtv.errors import FedGTVWarning, some
from fedgtv.federation.coordinator import Federation
from fedgtv.federation.private_trainer import PrivateTrainer
from fedgtv.federation.rounds import Solution
from fedgtv.federation.trainer import Trainer
from fedgtv.graphs.matrices import quality
from fedgtv.options import Plan
from fedgtv.pipeline.certificates import Certifier
from fedgtv.pipeline.clusters import find_clusters
from fedgtv.pipeline.scoring import judged_rows, recovery, score_fit
from fedgtv.pipeline.selection import Selection, select
from fedgtv.pipeline.vetting import set_aside, verdict
from fedgtv.results import Results


def coordinate(federation: Federation, plan: Plan) -> Results:
    roster, ledger = federation.roster, federation.ledger
    if isinstance(plan.n_clusters, int):
        n = len(roster.ids)
        require_dimensions(plan.n_clusters, n, len(encode_groups(roster.groups, n).names))
    trainer = (PrivateTrainer if plan.privacy else Trainer).set_up(federation, plan)
    baselines = choose_baselines(plan.options.baselines, trainer)

    selection, untuned = select(trainer), trainer
    if selection.ridge is not None:
        trainer = trainer.with_ridge(selection.ridge)
    solution = _solve(trainer, selection)
    models = solution.models
    # Handing the finished parameters to the coordinator is no part of training them.
    cost = {"rounds": len(ledger) - 1, "bytes": ledger.bytes_since(0) - models.shared.nbytes}
    notes = [
        *federation.roster.notes,
        *trainer.encoding.notes,
        *selection.notes,
        *verdict(trainer, selection.graph),
        *_warn(trainer, selection, solution),
    ]

    clusters = find_clusters(*set_aside(trainer, models, selection.graph), selection.n_clusters)
    ledger.phase = "scoring"
    figures, scores = score_fit(trainer, models)
    methods = {
        "gtvmin": figures
        | recovery(clusters.columns.get("cluster"), roster.true_clusters, trainer.honest)
        | cost
    }
    known = {"rows": roster.counts, "group": roster.groups, "true_cluster": roster.true_clusters}
    columns = {name: column for name, column in known.items() if column is not None}
    columns |= clusters.columns | {"score": scores}
    local_losses, certificates = np.full(trainer.n_clients, np.nan), []
    if not plan.privacy and trainer.honest.all():  # the bound needs every client's exact loss and true vector
        certifier = Certifier(trainer, selection.graph, selection.alpha, _setting(trainer)["penalty"], models)
        local_losses, certificates = certifier.losses, certifier.of_clusters(clusters.columns.get("cluster"))
    exported = trainer.export(models)
    for name in baselines:
        fit, spent = train_baseline(name, untuned)
        ledger.phase = "scoring"
        figures, columns[f"score_{name}"] = score_fit(trainer, fit.models)
        methods[name] = (
            figures
            | recovery(fit.labels, roster.true_clusters, trainer.honest)
            | spent
            | {"settings": fit.settings}
        )

    summary = {
        **_setting(trainer),
        "alpha": selection.alpha,
        "rounds": solution.rounds,
        "total_rounds": cost["rounds"],
        "converged": solution.converged,
        "residual": solution.residual,
        "graph": quality(selection.graph, roster.true_clusters),
        "selection": selection.record,
        "methods": methods,
        "clusters": clusters.record,
        "certificates": certificates,
        "privacy": trainer.account(),
        "lying_clients": [str(roster.ids[client]) for client in np.flatnonzero(~trainer.honest)],
        "lost_clients": [str(roster.ids[client]) for client in federation.lost],
        "notes": notes + clusters.notes,
    }
    arrays: dict[str, Array] = {"parameters": models.shared, "private": models.private, **clusters.arrays}
    arrays["local_losses"] = local_losses  # by which `certify` knows the run's data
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


def _setting(trainer: Trainer) -> dict[str, Any]:
    return {
        "clients": trainer.n_clients,
        "rows": int(trainer.federation.roster.counts.sum()),
        "nodes": len(trainer.federation.members),
        "task": trainer.schema.task,
        "metric": "mean squared error" if trainer.schema.task == "regression" else "accuracy",
        "scored_on": judged_rows(trainer),
        "model": type(trainer.model).__name__,
        "ridge": trainer.learner.ridge,
        "penalty": type(trainer.plan.penalty).__name__.lower(),
        "solver": name_of(trainer.solver),
    }


def _warn(trainer: Trainer, selection: Selection, solution: Solution) -> list[str]:
    """Warn of what the user must not miss, and return it for the run's notes."""
    roster, texts = trainer.federation.roster, []
    if not roster.counts.all() and len(
        stranded := _stranded(selection.graph * selection.alpha, roster.counts)
    ):
        names = some(roster.ids[client] for client in stranded)
        texts.append(
            f"Client {names} has no rows and no neighbours to learn from, so it keeps the initial model."
        )
    noisy = trainer.plan.conditions and trainer.plan.conditions.corrupted
    if not (solution.converged or trainer.solver.stochastic or noisy):
        texts.append(
            f"GTVMin did not converge in {solution.rounds:,} rounds (residual {solution.residual:.1e}, "
            f"tol {trainer.plan.options.tol:g}); raise max_rounds."
        )
    for text in texts:
        warnings.warn(text, FedGTVWarning, stacklevel=2)
    return texts


def _stranded(coupling: sparse.csr_array, counts: Array) -> Array:
    """The clients in components that hold no row."""
    components = sparse.csgraph.connected_components(coupling > 0, directed=False)[1]
    return np.flatnonzero(np.bincount(components, counts)[components] == 0)
