"""Weighted fits and uniform predictions for any estimator."""

from typing import Any

import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.dummy import DummyClassifier
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

from fedgtv.arrays import Array

FAINTEST_LABEL = 1e-3  # a class with less probability than this gets no copy of a shared row


def labelled(shared: Array, labels: Array) -> tuple[Array, Array, Array]:
    """(X, y, weights) for the shared set. Class probabilities become weighted copies of a row."""
    if labels.ndim == 1:
        return shared, labels, np.ones(len(labels))
    classes, rows = np.nonzero(((labels >= FAINTEST_LABEL) | (labels == labels.max(axis=1, keepdims=True))).T)
    return shared[rows], classes, np.clip(labels[rows, classes], FAINTEST_LABEL, 1)


def fit(estimator: Any, X: Array, y: Array, weights: Array) -> Any:
    """Fit a copy. Weights are at most 1; an estimator that takes none gets that share of the rows."""
    keyword = _weight_keyword(estimator)
    if keyword is None:
        kept = np.diff(np.floor(np.cumsum(np.append(0.5, weights)))) > 0
        X, y = X[kept], y[kept]
    if is_classifier(estimator) and (y == y[0]).all():  # many classifiers refuse a single class
        return DummyClassifier().fit(X, y)
    return clone(estimator).fit(X, y, **({keyword: weights} if keyword and (weights != 1).any() else {}))


def predictions(estimator: Any, X: Array, n_classes: int) -> Array:
    """Values (rows,), or probabilities (rows, classes)."""
    if not len(X):
        return np.empty((0, n_classes) if n_classes else 0)
    X = X.reshape(len(X), -1)
    if not n_classes:
        return np.asarray(estimator.predict(X), dtype=float).reshape(len(X))
    if not hasattr(estimator, "predict_proba"):
        return (estimator.predict(X)[:, None] == np.arange(n_classes)).astype(float)
    probabilities = np.zeros((len(X), n_classes))
    probabilities[:, estimator.classes_] = estimator.predict_proba(X)
    return probabilities


def _weight_keyword(estimator: Any) -> str | None:
    if not isinstance(estimator, Pipeline):
        return "sample_weight" if has_fit_parameter(estimator, "sample_weight") else None
    name, last = estimator.steps[-1]
    keyword = _weight_keyword(last)
    return keyword and f"{name}__{keyword}"
