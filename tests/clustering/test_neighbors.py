import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score as ari
from sklearn.neighbors import kneighbors_graph

from fedgtv import FairSpectralClustering, InputError
from fedgtv.clustering.affinity import LandmarkKernel


def fit(rows, k, groups=None, affinity="nearest_neighbors"):
    rows = np.asarray(rows, float)
    return FairSpectralClustering(k, affinity=affinity).fit_quietly(rows.reshape(len(rows), -1), groups)


@pytest.mark.parametrize("copies", [1, 2, 12, [40, 1, 3, 25, 2, 90], 700])
def test_copies_of_a_row_do_not_hide_its_other_neighbours(copies):
    ratings = np.random.default_rng(0).permutation(np.repeat([1, 2, 3, 101, 102, 103], copies))
    model = fit(ratings, 2)
    assert ari(model.labels_, ratings > 50) == 1
    assert isinstance(model.affinity_matrix_, LandmarkKernel) == (copies == 700)  # never quadratic


def test_answers_on_several_rating_scales_form_their_clusters_and_stay_balanced():
    rng = np.random.default_rng(0)
    truth, groups = np.arange(3000) % 3, np.arange(3000) % 2
    rows = np.round(np.array([[2, 2], [2, 9], [9, 5]])[truth] + 0.8 * rng.standard_normal((3000, 2)))
    assert ari(fit(rows, 3, groups).labels_, truth) > 0.97


@pytest.mark.parametrize("affinity", ["nearest_neighbors", "rbf"])
def test_there_are_no_more_clusters_than_different_rows(affinity):
    rows = [[0, 0], [50, 0], [0, 50], [-0.0, 0]] * 20
    assert ari(fit(rows, 3, affinity=affinity).labels_, [0, 1, 2, 0] * 20) == 1
    with pytest.raises(InputError, match=r"4 clusters are too many.*only 3 different"):
        fit(rows, 4, affinity=affinity)


def test_fewer_rows_than_neighbours_still_follow_their_distances():
    model = fit([0, 10, 0.3, 10.4, 0.1, 10.2, 30, 30.5], 3)
    assert model.labels_.tolist() == [0, 1, 0, 1, 0, 1, 2, 2]
    assert "leave each 2 neighbour(s), not 10" in model.notes_[0]


def test_different_rows_get_the_plain_neighbour_graph():
    rows = np.random.default_rng(0).standard_normal((50, 2))
    nearest = kneighbors_graph(rows, 10).toarray()
    np.testing.assert_array_equal(fit(rows, 5).affinity_matrix_.toarray(), (nearest + nearest.T) / 2)
