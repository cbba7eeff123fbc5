"""The metrics against scikit-learn's, client by client and over all rows."""

import warnings
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as sk

from fedgtv.data.rows import Rows
from fedgtv.data.targets import Target
from fedgtv.errors import InputError
from fedgtv.evaluation.metrics import METRICS, Predictions, choose_metrics, summarise

COUNTS = np.array([9, 0, 1, 14, 6])


def classified(seed, n_classes):
    rng = np.random.default_rng(seed)
    y, votes = rng.integers(n_classes, size=30), rng.integers(1, 4, size=(30, n_classes))  # with ties
    target = Target("y", list("abcd")[:n_classes])
    return Predictions(Rows(y, y, COUNTS), votes / votes.sum(axis=1)[:, None], target)


def regressed(seed):
    y, outputs = np.random.default_rng(seed).normal(size=(2, 30))
    target = Target("y", None, 50.0, 7.0)
    return Predictions(Rows(y, y, COUNTS), outputs, target)


def values(metric, seen):
    sums = metric.sums(seen)
    return metric.value(sums), metric.value(sums.sum(axis=0))


def by_client(function, y, outputs):
    parts = zip(*(np.split(array, np.cumsum(COUNTS)[:-1]) for array in (y, outputs)), strict=True)
    with warnings.catch_warnings(action="ignore"):
        return np.array([function(*part) if len(part[0]) else np.nan for part in parts])


@settings(max_examples=8)
@given(st.integers(0, 99), st.integers(2, 4))
def test_classification_metrics_equal_scikit_learns(seed, n_classes):
    seen = classified(seed, n_classes)
    average = "binary" if n_classes == 2 else "macro"
    for name, function, outputs in [
        ("accuracy", sk.accuracy_score, seen.classes),
        ("balanced_accuracy", sk.balanced_accuracy_score, seen.classes),
        ("f1", partial(sk.f1_score, average=average, zero_division=np.nan), seen.classes),
        ("log_loss", partial(sk.log_loss, labels=range(n_classes)), seen.outputs),
    ]:
        each, pooled = values(METRICS[name], seen)
        np.testing.assert_allclose(each, by_client(function, seen.rows.y, outputs), err_msg=name)
        assert pooled == pytest.approx(function(seen.rows.y, outputs))


@settings(max_examples=8)
@given(st.integers(0, 99), st.integers(2, 4))
def test_auc_is_each_clients_own_and_weighted_by_rows(seed, n_classes):
    def auc(y, scores):
        areas = [sk.roc_auc_score(y == k, scores[:, k]) for k in set(y) if (y != k).any()]
        return np.mean(areas) if areas else np.nan

    seen = classified(seed, n_classes)
    each, pooled = values(METRICS["auc"], seen)
    expected = by_client(auc, seen.rows.y, seen.outputs)
    np.testing.assert_allclose(each, expected)
    assert pooled == pytest.approx(np.nansum(expected * COUNTS) / COUNTS[np.isfinite(expected)].sum())


@pytest.mark.parametrize(
    ("name", "function"),
    [("mse", sk.mean_squared_error), ("mae", sk.mean_absolute_error), ("r2", sk.r2_score)],
)
def test_regression_metrics_are_in_the_users_units(name, function):
    seen = regressed(0)
    each, pooled = values(METRICS[name], seen)
    np.testing.assert_allclose(each, by_client(function, seen.truth, 50 + 7 * seen.outputs))
    assert pooled == pytest.approx(function(seen.truth, 50 + 7 * seen.outputs))


def test_a_label_unseen_in_training_counts_as_missed():
    rows = Rows(np.zeros(3), np.array([0, 1, -1]), np.array([3]))
    seen = Predictions(rows, np.eye(2)[[0, 1, 1]], Target("y", ["a", "b"]))
    for metric in choose_metrics(["accuracy", "balanced_accuracy", sk.accuracy_score], "classification"):
        assert values(metric, seen)[1] == pytest.approx(2 / 3)


@pytest.mark.filterwarnings("ignore:Only one class")
@pytest.mark.parametrize(
    ("spec", "name", "seen"),
    [
        (sk.roc_auc_score, "auc", classified(0, 2)),
        (partial(sk.log_loss, labels=list("abc")), "log_loss", classified(0, 3)),
        ("sklearn.metrics:accuracy_score", "accuracy", classified(0, 3)),
        (lambda truth, predicted: np.abs(truth - predicted).mean(), "mae", regressed(0)),
    ],
)
def test_a_function_gets_labels_values_or_probabilities_and_has_the_right_direction(spec, name, seen):
    (metric,) = choose_metrics([spec], METRICS[name].task)
    for ours, expected in zip(values(metric, seen), values(METRICS[name], seen), strict=True):
        np.testing.assert_allclose(ours, expected)
    assert metric.higher_is_better == METRICS[name].higher_is_better


def test_the_worst_tenth_follows_the_direction_and_skips_undefined_clients():
    each = np.r_[np.arange(20.0), np.nan]
    assert summarise(METRICS["mae"], each, np.array([6, 3])) == {
        "rows": 2,
        "clients": 9.5,
        "worst_decile": 18.5,
    }
    assert summarise(METRICS["auc"], each, np.array([6, 3]))["worst_decile"] == 0.5


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        (["acuracy"], "did you mean 'accuracy'"),
        (["mse"], "does not suit a classification"),
        ([], "list of names or functions"),
        ([3], "a name or a function"),
        ([lambda a, b: 0, lambda a, b: 1], "name the metrics yourself"),
        ({"round": "auc"}, "'round' is taken"),
    ],
)
def test_bad_metrics_are_named(specs, message):
    with pytest.raises(InputError, match=message):
        choose_metrics(specs, "classification")
