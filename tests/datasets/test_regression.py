import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedgtv.datasets import clustered_regression
from fedgtv.errors import InputError


def test_least_squares_on_a_cluster_recovers_its_parameters_and_the_noise():
    data = clustered_regression(40, 4, 5, 200, noise=0.3, separation=2, n_test=200)
    for rows in (data.train, data.test):
        for cluster in range(4):
            members = np.flatnonzero(data.true_clusters == cluster)
            pooled = rows.take(members)
            fit, squares, *_ = np.linalg.lstsq(pooled.X, pooled.y)
            np.testing.assert_allclose(data.true_parameters[members] - fit, 0, atol=0.03)
            assert np.sqrt(squares[0] / len(pooled.y)) == pytest.approx(0.3, rel=0.06)
    np.testing.assert_allclose(np.linalg.norm(data.true_parameters, axis=1), 2)


@given(st.integers(6, 60), st.integers(1, 6), st.integers(1, 5), st.floats(0, 5))
def test_sizes_add_up_and_groups_spread_equally(n_clients, n_clusters, n_rows, skew):
    data = clustered_regression(n_clients, n_clusters, 2, n_rows, size_skew=skew, n_groups=2)
    assert (data.counts.sum(), data.counts.min() >= 1) == (n_clients * n_rows, True)
    table = np.zeros((n_clusters, 2))
    np.add.at(table, (data.true_clusters, data.groups), 1)
    assert np.ptp(table, axis=1).max() <= 1
    assert np.ptp(table.sum(axis=1)) <= 1


def test_cluster_sizes_fall_with_rank():
    assert np.bincount(clustered_regression(100, cluster_sizes="1/rank").true_clusters).tolist() == [
        48,
        24,
        16,
        12,
    ]


@pytest.mark.parametrize("option", ["spread", "group_effect"])
def test_an_option_moves_the_parameters_that_far_and_leaves_other_draws(option):
    plain, moved = clustered_regression(20, n_groups=2), clustered_regression(20, n_groups=2, **{option: 0.4})
    np.testing.assert_allclose(np.linalg.norm(moved.true_parameters - plain.true_parameters, axis=1), 0.4)
    np.testing.assert_array_equal(moved.train.X, plain.train.X)


def test_feature_shift_moves_each_clients_features():
    gaps = clustered_regression(8, feature_shift=3).train.X - clustered_regression(8).train.X
    np.testing.assert_allclose(np.linalg.norm(gaps, axis=1), 3)


def test_the_seed_decides_the_data():
    first, again, other = (clustered_regression(8, seed=seed).fingerprint() for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_clients": 3}, "3 clients cannot fill 4 clusters"),
        ({"noise": -1}, "noise must be"),
        ({"n_rows": 2.5}, "n_rows must be a whole number"),
        ({"cluster_sizes": [1, 2]}, "4 positive numbers"),
        ({"group_effect": 1}, "needs n_groups"),
        ({"n_clients": 10**9}, "the limit is"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(InputError, match=message):
        clustered_regression(**options)
