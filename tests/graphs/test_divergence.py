import numpy as np
import pytest

from fedgtv.data import FederatedData
from fedgtv.datasets import clustered_regression
from fedgtv.graphs import Divergence, KernelMean
from fedgtv.graphs.divergence import ALL_PAIRS, squared_mmd, symmetric_kl
from fedgtv.graphs.matrices import quality


def from_points(samples):
    return FederatedData.from_arrays([z[:, :-1] for z in samples], [z[:, -1] for z in samples])


def gaussian_kl(mean_a, cov_a, mean_b, cov_b):
    gap, ratio = mean_a - mean_b, np.linalg.solve(cov_b, cov_a)
    return (np.trace(ratio) + gap @ np.linalg.solve(cov_b, gap) - len(gap) - np.log(np.linalg.det(ratio))) / 2


def test_kl_is_the_closed_form_for_gaussians(clients_of):
    rng = np.random.default_rng(0)
    samples = [rng.normal(size=(20_000, 3)) @ (np.eye(3) + rng.random((3, 3)) / 2) + i for i in range(2)]
    a, b = ((z.mean(axis=0), np.cov(z.T)) for z in samples)
    clients = clients_of(from_points(samples))
    _, estimate = symmetric_kl(clients.represent("second_moments"), clients.counts)
    np.testing.assert_allclose(
        estimate(np.array([[1], [0]])), gaussian_kl(*a, *b) + gaussian_kl(*b, *a), rtol=2e-3
    )


@pytest.mark.parametrize("shift", [0.0, 1.5])
def test_mmd_is_unbiased_for_the_closed_form_at_few_rows(clients_of, shift):
    """Between N(0, I) and N(s, I) in two dimensions, the squared MMD is 2 / 3 (1 - exp(-|s|^2 / 6))."""
    rng = np.random.default_rng(0)
    samples = [rng.normal(size=(3 + 4 * (i % 2), 2)) + np.array([0, shift * (i % 2)]) for i in range(1000)]
    clients = clients_of(from_points(samples))
    _, estimate = squared_mmd(clients.represent(KernelMean(2000)), clients.counts)
    mean = estimate(np.arange(1000)[:, None] ^ 1).mean()
    assert mean == pytest.approx(2 / 3 * (1 - np.exp(-(shift**2) / 6)), abs=0.025)  # the bias would be 0.32


@pytest.mark.parametrize("measure", ["mmd", "kl"])
@pytest.mark.parametrize("n_clients", [40, ALL_PAIRS + 20])
def test_edges_stay_within_the_true_clusters(clients_of, measure, n_clients):
    data = clustered_regression(n_clients, 2, 3, 60, separation=2, seed=1)
    found = quality(Divergence(measure, k=4).build(clients_of(data)), data.true_clusters)
    assert found["wrong_share"] < 0.01
    assert 4 <= found["mean_degree"] <= 8


def test_a_threshold_cuts_the_edges_that_k_would_force(clients_of):
    data = clustered_regression(6, 2, 3, 200, separation=2, seed=1)
    graph = Divergence("kl", k=5, threshold=1.0).build(clients_of(data))
    np.testing.assert_array_equal(graph + np.eye(6), data.true_clusters[:, None] == data.true_clusters)


@pytest.mark.parametrize("measure", ["mmd", "kl"])
def test_one_row_no_rows_and_constant_or_collinear_columns(clients_of, measure):
    rng = np.random.default_rng(0)
    points = [rng.normal(size=(count, 1)) * [1, 2, 0, 1] + [0, 0, 5, 0.5] for count in (1, 0, 1, 4, 9)]
    graph = Divergence(measure, threshold=1e6).build(clients_of(from_points(points)))
    assert graph.sum(axis=1).tolist() == [3, 0, 3, 3, 3]
