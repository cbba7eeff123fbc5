import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.neighbors import NearestNeighbors

from fedgtv.graphs.neighbours import EXACT_POINTS, nearest


@given(st.integers(2, 40), st.integers(1, 12), st.integers(1, 8), st.booleans(), st.integers(0, 99))
def test_distances_are_the_smallest_even_among_equal_points(n, dimensions, k, with_copies, seed):
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(n, dimensions))
    points = points[rng.integers(max(n // 3, 1), size=n)] if with_copies else points
    k = min(k, n - 1)
    indices, distances = nearest(points, k)
    exact = cdist(points, points) + np.diag(np.full(n, np.inf))
    np.testing.assert_allclose(distances, np.sort(exact)[:, :k], atol=1e-5)
    np.testing.assert_allclose(distances, np.take_along_axis(exact, indices, 1), atol=1e-5)
    assert all(len(set(row)) == k for row in indices)


def test_approximate_search_finds_most_true_neighbours():
    points = np.random.default_rng(0).normal(size=(EXACT_POINTS + 500, 12))
    found, _ = nearest(points, 8)
    truth = NearestNeighbors(n_neighbors=8, algorithm="brute").fit(points).kneighbors()[1]
    assert (found[:, :, None] == truth[:, None]).any(axis=2).mean() > 0.95
    assert (np.diff(np.sort(np.column_stack([found, np.arange(len(found))]))) > 0).all()


def test_equal_points_make_no_hub():
    assert (np.bincount(nearest(np.ones((50, 3)), 4)[0].ravel()) == 4).all()


@pytest.mark.parametrize("change", [lambda p: p * 1e-9, lambda p: p + 1e3, lambda p: np.r_[p, p[:1] + 1e12]])
def test_scale_offset_and_a_far_outlier_change_no_neighbour(change):
    points = np.random.default_rng(0).normal(size=(60, 9))
    np.testing.assert_array_equal(nearest(change(points), 3)[0][:60], nearest(points, 3)[0])


def test_rounding_noise_breaks_no_tie():
    rng = np.random.default_rng(0)
    points = rng.integers(3, size=(80, 8)) / 3
    noisy = points * (1 + 1e-15 * rng.normal(size=points.shape))
    np.testing.assert_array_equal(nearest(noisy, 5)[0], nearest(points, 5)[0])


def test_too_few_points_leave_gaps():
    assert nearest([[0.0], [1.0]], 2)[0].tolist() == [[1, -1], [0, -1]]
