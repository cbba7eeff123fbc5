import numpy as np
import pytest

from fedgtv.data import FederatedData
from fedgtv.datasets import clustered_regression
from fedgtv.errors import InputError
from fedgtv.graphs import Nearest, TwoSample


def share_rejected(clients, level):
    n = len(clients.ids)
    return 1 - TwoSample(level).build(clients).nnz / (n * (n - 1))


@pytest.mark.parametrize(("n_features", "n_rows", "size_skew"), [(1, 8, 0), (10, 40, 0), (30, 20, 1)])
def test_equal_distributions_are_rejected_at_about_the_level(clients_of, n_features, n_rows, size_skew):
    clients = clients_of(clustered_regression(300, 1, n_features, n_rows, size_skew=size_skew, n_test=0))
    assert share_rejected(clients, 0.05) == pytest.approx(0.05, abs=0.02)
    assert share_rejected(clients, 0.2) == pytest.approx(0.2, abs=0.04)


def test_the_level_holds_for_classes_and_skewed_features(clients_of):
    rng = np.random.default_rng(0)
    X = rng.exponential(size=(300, 20, 4))
    data = FederatedData.from_arrays(X, np.digitize(X[..., 0], [0.5, 1.5]))
    assert share_rejected(clients_of(data), 0.05) == pytest.approx(0.05, abs=0.02)


def test_different_distributions_are_parted(clients_of):
    data = clustered_regression(30, 2, 3, 100, separation=2, seed=1)
    graph = TwoSample().build(clients_of(data)).toarray()
    same = data.true_clusters[:, None] == data.true_clusters
    assert not graph[~same].any()
    assert graph[same].mean() > 0.8


def test_k_tests_only_the_nearest(clients_of):
    clients = clients_of(clustered_regression(40, 8, 3, 50), "kernel_mean")
    expected = TwoSample().build(clients).multiply(Nearest(6).build(clients))
    np.testing.assert_array_equal(TwoSample(k=6).build(clients).toarray(), expected.toarray())


def test_constant_clients_link_only_to_their_equals(clients_of):
    Xs = [np.full((count, 1), value) for count, value in [(5, 0.0), (0, 0.0), (6, 0.0), (5, 3.0)]]
    graph = TwoSample().build(clients_of(FederatedData.from_arrays(Xs, [X[:, 0] + 0.5 for X in Xs])))
    assert np.argwhere(graph.toarray()).tolist() == [[0, 2], [2, 0]]


@pytest.mark.parametrize(("n_clients", "n_rows", "message"), [(5, 3, "4 training rows"), (2100, 4, "set k")])
def test_limits(clients_of, n_clients, n_rows, message):
    with pytest.raises(InputError, match=message):
        TwoSample().build(clients_of(clustered_regression(n_clients, 1, 2, n_rows)))
