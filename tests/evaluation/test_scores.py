"""Metrics through whole runs, against scikit-learn on the runs' own predictions."""

import numpy as np
import pytest
from sklearn import metrics as sk
from sklearn.linear_model import LogisticRegression

import fedgtv
from fedgtv.datasets import partition
from fedgtv.models import MLP, Sklearn

FIXED = {"graph": {"name": "knn", "k": 2}, "alpha": 0.1, "n_clusters": None}


def two_classes(n_rows, share):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, 2))
    latent = X[:, 0] + 2 * rng.normal(size=n_rows)
    y = np.where(latent > np.quantile(latent, 1 - share), "yes", "no")
    return partition(X, y, 5, size_skew=0.5).hold_out(0.4)


def test_two_percent_of_positives_bring_a_note_and_fitting_metrics():
    run = fedgtv.simulate(two_classes(4000, 0.02), baselines=[{"name": "global", "ridge": 0.0}], **FIXED)
    for figures in run.summary["methods"].values():
        assert figures["score"] == figures["accuracy"] > 0.97
        assert (figures["balanced_accuracy"], figures["auc"] > 0.65) == (0.5, True)
    assert any("rare" in note and "balanced accuracy is 0.5" in note for note in run.summary["notes"])


def test_even_classes_bring_none():
    run = fedgtv.simulate(two_classes(200, 0.5), **FIXED)
    assert "auc" not in run.summary["methods"]["gtvmin"]
    assert not any("rare" in note for note in run.summary["notes"])


@pytest.mark.filterwarnings("ignore:GTVMin did not converge")
@pytest.mark.parametrize(
    "model",
    ["logistic", MLP([4]), Sklearn(LogisticRegression(), shared=20)],
    ids=["linear", "mlp", "estimator"],
)
def test_the_first_metric_is_the_score_and_each_is_a_column_of_the_curves(model):
    data, metrics = two_classes(400, 0.4), ["auc", "f1", "log_loss", sk.matthews_corrcoef]
    run = fedgtv.simulate(
        data, model=model, metrics=metrics, evaluate_every=2, max_rounds=4, nodes=2, **FIXED
    )
    tests = [data.test.of(client) for client in range(5)]
    chances = [run.predict_proba(client, X)[:, 1] for client, (X, _) in enumerate(tests)]
    labels = [run.predict(client, X) for client, (X, _) in enumerate(tests)]
    areas = [sk.roc_auc_score(y, p) for (_, y), p in zip(tests, chances, strict=True)]
    matthews = [sk.matthews_corrcoef(y, found) for (_, y), found in zip(tests, labels, strict=True)]
    expected = {
        "auc": np.average(areas, weights=data.test.counts),
        "f1": sk.f1_score(data.test.y, np.concatenate(labels), pos_label="yes"),
        "log_loss": sk.log_loss(data.test.y, np.concatenate(chances)),
        "matthews_corrcoef": np.average(matthews, weights=data.test.counts),
    }
    assert run.curves.iloc[-1, 3:].to_dict() == pytest.approx(expected, rel=1e-5)
    expected |= {"score": expected["auc"], "client_mean": np.mean(areas), "worst_decile": min(areas)}
    figures = run.summary["methods"]["gtvmin"]
    assert {name: figures[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    np.testing.assert_allclose(run.clients["score"], areas)
    assert run.summary["metric"] == "AUC"


def test_a_logger_is_chosen_by_name_in_a_scenario(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    logger = {"name": "tensorboard", "log_dir": str(tmp_path)}
    run = fedgtv.simulate(two_classes(200, 0.5), callbacks=[logger], evaluate_every=3, **FIXED)
    logged = events.EventAccumulator(str(tmp_path / "gtvmin")).Reload().Scalars("accuracy")
    np.testing.assert_allclose([(one.step, one.value) for one in logged], run.curves[["round", "accuracy"]])
