"""Coefficients with their errors, prediction intervals and memberships."""

from typing import Any

import numpy as np
import pandas as pd

from fedgtv.arrays import Array
from fedgtv.errors import InputError
from fedgtv.evaluation.results import Results
from fedgtv.evaluation.terms import Terms
from fedgtv.methods.gtvmin.evidence.stored import StoredMixture
from fedgtv.models.base import Learner
from fedgtv.models.class_shares import from_bytes
from fedgtv.models.linear_losses import LinearLearner
from fedgtv.models.numpy_model import NumpyLearner
from fedgtv.results.predictions import Predictor
from fedgtv.support import checks


def memberships(results: Results) -> Array:
    learned, labels = results.arrays.get("memberships"), results.columns.get("plain_cluster")
    if labels is None:
        return np.ones((len(results.ids), 1)) if learned is None else learned
    if learned is not None and np.array_equal(learned.argmax(axis=1), labels):
        return learned
    return (labels[:, None] == np.arange(labels.max() + 1)) * 1.0


def coefficients(results: Results, learner: Learner) -> pd.DataFrame:
    if isinstance(learner, LinearLearner):
        terms = Terms.of(results.encoding, learner.size, learner.n_outputs)
    elif isinstance(learner, NumpyLearner):
        terms = Terms.unnamed(learner.size)
    else:
        raise InputError(f"the model {results.summary['model']} has no coefficients; a linear model has")
    estimates, stored = terms.estimates(results.arrays["parameters"]), StoredMixture.of(results)
    if results.exported and isinstance(learner, LinearLearner) and terms.names[-1].startswith("(intercept)"):
        # A client's log class shares are part of its intercepts.
        estimates[:, -learner.n_outputs :] += [
            from_bytes(own) if own else np.zeros(learner.n_outputs) for own in results.exported
        ]
    errors = np.sqrt(stored.variances(terms.matrix)) if stored else np.full(estimates.shape, np.nan)
    return pd.DataFrame(
        {
            "client": pd.Series(results.ids).repeat(len(terms.names)).array,
            "term": np.tile(np.array(terms.names, object), len(results.ids)),
            "estimate": estimates.ravel(),
            "std_error": errors.ravel(),
        }
    )


def interval(
    results: Results, predictor: Predictor, client: int, X: Any, level: float
) -> tuple[Array, Array]:
    checks.number("level", level, positive=True)
    if level >= 1:
        raise InputError(f"level must be below 1, such as 0.9 for a 90% interval, not {level:g}")
    learner, encoding, stored = predictor.learner, results.encoding, StoredMixture.of(results)
    if encoding.classes is not None:
        raise InputError("a classifier has no prediction interval; use predict_proba")
    if stored is None or not isinstance(learner, LinearLearner):
        raise InputError(
            "prediction intervals need a linear model whose coupling was learned from the evidence; "
            "leave method, graph, alpha, penalty and the weights at their defaults"
        )
    features = encoding.features(X)
    rows = np.ones((len(features), learner.size))
    rows[:, : learner.n_features] = features.reshape(len(features), learner.n_features)
    low, high = (predictor.answer(features) + end for end in stored.interval(client, rows, level))
    return encoding.decode(low), encoding.decode(high)
