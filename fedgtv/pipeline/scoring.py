"""Scores of a finished fit: the only place where test rows and the truth are used."""

from typing import Any

import numpy as np
from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score

from fedgtv.arrays import Array
from fedgtv.federation.rounds import Models
from fedgtv.federation.trainer import Scores, Trainer


def judged_rows(trainer: Trainer) -> str:
    return "test" if trainer.federation.roster.has_test else "train"


def client_scores(trainer: Trainer, scores: Scores) -> Array:
    """Accuracy, or squared error in the user's units; NaN for a client without such rows."""
    return np.where(scores.counts > 0, scores.score * trainer.encoding.target_scale**2, np.nan)


def score_fit(trainer: Trainer, models: Models) -> tuple[dict[str, Any], Array]:
    """The figures of one method, and each client's score."""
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
    return figures | _parameter_error(trainer, models.shared), per_client


def recovery(
    labels: Array | None, truth: Array | None, among: Array | slice = slice(None)
) -> dict[str, float]:
    if labels is None or truth is None:
        return {}
    labels, truth = labels[among], np.unique(truth, return_inverse=True)[1][among]
    return {"ari": adjusted_rand_score(truth, labels), "nmi": normalized_mutual_info_score(truth, labels)}


def _parameter_error(trainer: Trainer, parameters: Array) -> dict[str, float]:
    """The honest clients' mean ||w - true w||^2. A truth that is one entry short has a zero intercept."""
    truth = trainer.federation.roster.true_parameters
    if truth is None or not trainer.learner.parametric or parameters.shape[1] - truth.shape[1] not in (0, 1):
        return {}
    errors = parameters[trainer.honest]
    errors[:, : truth.shape[1]] -= truth[trainer.honest]
    return {"parameter_error": float(np.vdot(errors, errors) / len(errors))}
