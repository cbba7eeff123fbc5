import pytest

from clients import batch_norm_cnn, mixed_estimators, quantile_regression


def test_the_cnn_beats_local_training():
    methods = batch_norm_cnn.main(n_clients=12, rounds=15).summary["methods"]
    assert methods["gtvmin"]["score"] > methods["local"]["score"] + 0.05


def test_the_quantile_regression_covers_nine_rows_in_ten():
    assert quantile_regression.main(n_clients=30) == pytest.approx(0.9, abs=0.03)


def test_mixed_estimators_beat_local_training():
    methods = mixed_estimators.main(n_clients=24, rounds=5).summary["methods"]
    assert methods["gtvmin"]["score"] < 0.8 * methods["local"]["score"]
