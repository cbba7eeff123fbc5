import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.neighbors import kneighbors_graph, radius_neighbors_graph

from fedgtv.errors import InputError
from fedgtv.graphs import RBF, Mutual, Nearest, Radius
from fedgtv.graphs.choice import as_rule

SPARSIFIERS = [Nearest(), Mutual(), Radius(5), RBF()]


@given(st.integers(6, 40), st.integers(1, 10), st.integers(1, 5), st.integers(0, 99))
def test_graphs_are_those_of_scikit_learn(clients_with, n, dimensions, k, seed):
    points = np.random.default_rng(seed).normal(size=(n, dimensions))
    chosen = kneighbors_graph(points, k).toarray()
    either = np.maximum(chosen, chosen.T)
    median = np.median(cdist(points, points)[chosen > 0])

    def kernel(bandwidth):
        return either * np.exp(-cdist(points, points, "sqeuclidean") / (2 * bandwidth**2))

    for rule, expected in [
        (Nearest(k), either),
        (Mutual(k), chosen * chosen.T),
        (Radius(k), radius_neighbors_graph(points, k).toarray()),
        (RBF(k, bandwidth=2), kernel(2)),
        (RBF(k), kernel(median)),
    ]:
        np.testing.assert_allclose(rule.build(clients_with(points)).toarray(), expected, atol=1e-4)


def test_a_large_radius_graph_has_most_edges_and_no_wrong_one(clients_with):
    points = np.random.default_rng(0).normal(size=(4500, 8))
    found, exact = Radius(1.2).build(clients_with(points)), radius_neighbors_graph(points, 1.2 + 1e-6)
    assert exact.multiply(found).sum() == found.sum() > 0.98 * exact.sum()


@pytest.mark.parametrize("rule", SPARSIFIERS)
@pytest.mark.parametrize("counts", [[1], [0, 1], [1, 0, 1, 1]])
def test_tiny_federations_link_all_clients_that_have_rows(clients_with, rule, counts):
    graph = rule.build(clients_with(np.arange(len(counts))[:, None], counts=counts))
    np.testing.assert_array_equal(graph.toarray() > 0, np.outer(counts, counts) - np.diag(counts))


@pytest.mark.parametrize("rule", [Radius(100), Nearest(2500)])
def test_a_dense_graph_is_refused(clients_with, rule):
    with pytest.raises(InputError, match="the limit is a mean degree of 200"):
        rule.build(clients_with(np.random.default_rng(0).normal(size=(3000, 2))))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("mutal", "did you mean 'mutual'"),
        ("radius", "missing a required argument: 'radius'"),
        ({"name": "knn", "k": 0}, "k must be a whole number"),
        ({"name": "rbf", "bandwith": 1}, "did you mean 'bandwidth'"),
        ({"name": "divergence", "measure": "kl", "bandwidth": 1}, "belongs to the 'mmd'"),
        ({"name": "two_sample", "level": 5}, "at most 1"),
        ({"name": "coordinates", "k": 3, "radius": 5}, "unknown radius sparsifier setting 'k'"),
        (3, "not int"),
    ],
)
def test_bad_settings_are_named(spec, message):
    with pytest.raises(InputError, match=message):
        as_rule(spec)
