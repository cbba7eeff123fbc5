"""What a run says of itself: its setting, its outcome and its warnings."""

import warnings
from typing import Any

import numpy as np
from scipy import sparse

from fedgtv.arrays import Array
from fedgtv.config.privacy import Privacy
from fedgtv.data import Encoding
from fedgtv.errors import FedGTVWarning, some
from fedgtv.evaluation.scoring import judged_rows
from fedgtv.federation.clients import Trainer
from fedgtv.federation.rounds import Solution
from fedgtv.graphs.matrices import quality
from fedgtv.methods.gtvmin.screening import verdict
from fedgtv.methods.gtvmin.selection import Selection
from fedgtv.solvers.choice import solver_name


def summarise(trainer: Trainer, selection: Selection, solution: Solution) -> dict[str, Any]:
    """The part of the summary that is known once the final solve has ended."""
    roster = trainer.federation.roster
    return {
        "clients": trainer.n_clients,
        "rows": int(roster.counts.sum()),
        "nodes": len(trainer.federation.members),
        "task": trainer.schema.task,
        "metric": "mean squared error" if trainer.schema.task == "regression" else "accuracy",
        "scored_on": judged_rows(trainer),
        "model": trainer.model.name,
        "ridge": trainer.learner.ridge,
        "penalty": type(trainer.plan.penalty).__name__.lower(),
        "solver": solver_name(trainer.solver),
        "alpha": selection.alpha,
        "rounds": solution.rounds,
        # Handing the finished parameters to the coordinator is no part of training them.
        "total_rounds": len(trainer.ledger) - 1,
        "converged": solution.converged,
        "residual": solution.residual,
        "graph": quality(selection.graph, roster.true_clusters),
        "selection": selection.record,
        "lying_clients": [str(roster.ids[client]) for client in np.flatnonzero(~trainer.honest)],
        "notes": [
            *roster.notes,
            *trainer.encoding.notes,
            *_columns_note(trainer.encoding),
            *selection.notes,
            *([_privacy_note(privacy)] if (privacy := trainer.plan.privacy) else []),
            *verdict(trainer, selection.graph),
            *_warn(trainer, selection, solution),
        ],
    }


def _columns_note(encoding: Encoding) -> list[str]:
    if encoding.columns is None:
        return []
    names, inputs = some(column.name for column in encoding.columns), encoding.feature_shape[0]
    note = f"Predicts {encoding.target_name!r} from {names}, encoded as {inputs:,} input{'s' * (inputs > 1)}."
    return [
        note
        if encoding.classes
        else f"{note} Losses are for the standardised target, and scores in its units."
    ]


def _privacy_note(privacy: Privacy) -> str:
    return (
        f"Differentially private within epsilon {privacy.epsilon:g} and delta {privacy.delta:g}. "
        "The scores carry noise too, and with few rows can fall outside their range."
    )


def _warn(trainer: Trainer, selection: Selection, solution: Solution) -> list[str]:
    """Warn of what the user must not miss, and return it for the run's notes."""
    roster, texts = trainer.federation.roster, []
    if len(stranded := _stranded(selection, roster.counts)):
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


def _stranded(selection: Selection, counts: Array) -> Array:
    """The clients in components that hold no row."""
    if counts.all():
        return np.empty(0, int)
    components = sparse.csgraph.connected_components(selection.graph * selection.alpha > 0, directed=False)[1]
    return np.flatnonzero(np.bincount(components, counts)[components] == 0)
