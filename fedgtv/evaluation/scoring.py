"""Scores of a finished fit: the only place where test rows and the truth are used."""

from typing import Any

import numpy as np
from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score

from fedgtv.arrays import Array
from fedgtv.federation.clients import Clients, Scores
from fedgtv.federation.handles import Models
from fedgtv.federation.operations import Evaluate


def judged_rows(clients: Clients) -> str:
    return "test" if clients.roster.has_test else "train"


def client_scores(clients: Clients, scores: Scores) -> Array:
    """Accuracy, or squared error in the user's units; NaN for a client without such rows."""
    return np.where(scores.counts > 0, scores.score * clients.encoding.target_scale**2, np.nan)


def metric_names(clients: Clients) -> list[str]:
    return ["mse" if clients.schema.task == "regression" else "accuracy"]


def metric_values(clients: Clients, models: Models) -> dict[str, float]:
    """A point of a curve. Its round trip is no part of the method's cost."""
    scores = Scores(**clients.measure(Evaluate(judged_rows(clients)), models, counted=False))
    return {metric_names(clients)[0]: scores.mean(np.nan_to_num(client_scores(clients, scores)))}


def score_fit(
    clients: Clients, models: Models, parameters: Array, labels: Array | None
) -> tuple[dict[str, Any], Array]:
    """The figures of one method, over the honest clients, and each client's score."""
    clients.history.phase = "scoring"
    scores = clients.evaluate(models, judged_rows(clients))
    per_client = client_scores(clients, scores)
    known = per_client[scores.counts > 0]
    sign = 1 if clients.schema.task == "regression" else -1
    worst = np.sort(sign * known)[len(known) - max(1, len(known) // 10) :] * sign
    figures = {
        "score": scores.mean(np.nan_to_num(per_client)),
        "worst_decile": float(worst.mean()) if len(worst) else np.nan,
        "loss": scores.mean(scores.loss),
    }
    if (errors := parameter_errors(clients, parameters, clients.scored)) is not None:
        figures["parameter_error"] = float(np.vdot(errors, errors) / len(errors))
    return figures | recovery(labels, clients.roster.true_clusters, clients.scored), per_client


def recovery(
    labels: Array | None, truth: Array | None, among: Array | slice = slice(None)
) -> dict[str, float]:
    if labels is None or truth is None:
        return {}
    labels, truth = labels[among], np.unique(truth, return_inverse=True)[1][among]
    return {"ari": adjusted_rand_score(truth, labels), "nmi": normalized_mutual_info_score(truth, labels)}


def parameter_errors(clients: Clients, parameters: Array, members: Array) -> Array | None:
    """w_i - true w_i, where that is known. A truth that is one entry short has a zero intercept."""
    truth, learner = clients.roster.true_parameters, clients.learner
    if truth is None or not learner.parametric or (missing := learner.size - truth.shape[1]) not in (0, 1):
        return None
    return parameters[members] - np.pad(truth[members], ((0, 0), (0, missing)))
