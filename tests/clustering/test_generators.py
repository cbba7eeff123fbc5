import numpy as np
import pytest

from fedgtv import InputError
from fedgtv.clustering.generators import elliptical_points, m_sbm, rand_laplace


def test_m_sbm_has_the_stated_edge_probabilities():
    graph = m_sbm(1200, 3, 2)
    W, pairs = graph.weights.toarray(), ~np.eye(1200, dtype=bool)
    group, cluster = (labels[:, None] == labels for labels in (graph.groups, graph.clusters))
    kinds = [group & cluster, group & ~cluster, ~group & cluster, ~group & ~cluster]
    expected = np.array([10, 7, 4, 1]) * (np.log(1200) / 1200) ** (2 / 3)
    np.testing.assert_allclose([W[kind & pairs].mean() for kind in kinds], expected, rtol=0.04)
    assert (W == W.T).all()
    assert not W.diagonal().any()


def test_rand_laplace_has_uniform_weights_on_a_tenth_of_the_pairs():
    W = rand_laplace(1000).weights
    assert (W.nnz / 1e6, W.data.mean()) == pytest.approx((0.1, 0.5), rel=0.02)


def test_ellipses_have_the_stated_centres_and_spread():
    points = elliptical_points(8000)
    noise = points.rows - np.column_stack([4 * points.clusters, 6 * points.groups])
    np.testing.assert_allclose([noise.mean(axis=0), noise.std(axis=0)], [[0, 0], [0.5, 1]], atol=0.04)


def test_too_few_nodes_for_the_blocks_are_refused():
    with pytest.raises(InputError, match="5 nodes cannot fill"):
        m_sbm(5, 3, 2)
