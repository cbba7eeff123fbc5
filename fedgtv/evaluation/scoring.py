"""Scores of a finished fit: the only place where test rows and the truth are used."""

from typing import Any

import numpy as np
from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score

from fedgtv.arrays import Array
from fedgtv.federation.clients import Scores, Trainer
from fedgtv.federation.rounds import Models


def judged_rows(trainer: Trainer) -> str:
    return "test" if trainer.federation.roster.has_test else "train"


def client_scores(trainer: Trainer, scores: Scores) -> Array:
    """Accuracy, or squared error in the user's units; NaN for a client without such rows."""
    return np.where(scores.counts > 0, scores.score * trainer.encoding.target_scale**2, np.nan)


def score_fit(trainer: Trainer, models: Models, labels: Array | None) -> tuple[dict[str, Any], Array]:
    """The figures of one method, over the honest clients, and each client's score."""
    trainer.ledger.phase = "scoring"
    scores = trainer.evaluate(models, judged_rows(trainer))
    per_client = client_scores(trainer, scores)
    known = per_client[scores.counts > 0]
    sign = 1 if trainer.schema.task == "regression" else -1
    worst = np.sort(sign * known)[len(known) - max(1, len(known) // 10) :] * sign
    figures = {
        "score": scores.mean(np.nan_to_num(per_client)),
        "worst_decile": float(worst.mean()) if len(worst) else np.nan,
        "loss": scores.mean(scores.loss),
    }
    if (errors := parameter_errors(trainer, models.shared, trainer.honest)) is not None:
        figures["parameter_error"] = float(np.vdot(errors, errors) / len(errors))
    return figures | recovery(labels, trainer.federation.roster.true_clusters, trainer.honest), per_client


def recovery(
    labels: Array | None, truth: Array | None, among: Array | slice = slice(None)
) -> dict[str, float]:
    if labels is None or truth is None:
        return {}
    labels, truth = labels[among], np.unique(truth, return_inverse=True)[1][among]
    return {"ari": adjusted_rand_score(truth, labels), "nmi": normalized_mutual_info_score(truth, labels)}


def parameter_errors(trainer: Trainer, parameters: Array, clients: Array) -> Array | None:
    """w_i - true w_i, where that is known. A truth that is one entry short has a zero intercept."""
    truth, learner = trainer.federation.roster.true_parameters, trainer.learner
    if truth is None or not learner.parametric or (missing := learner.size - truth.shape[1]) not in (0, 1):
        return None
    return parameters[clients] - np.pad(truth[clients], ((0, 0), (0, missing)))
