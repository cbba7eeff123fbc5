import networkx as nx
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.metrics import adjusted_rand_score as ari
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fedgtv import FairSpectralClustering, InputError, fair_embedding
from fedgtv.clustering import metrics
from fedgtv.clustering.generators import elliptical_points, m_sbm
from fedgtv.errors import FedGTVWarning
from simulations.benchmarks.clustering_cases import real_graph

SOLVERS = ["dense", "arpack", "block", "admm"]


def labels_of(X, groups, k, **options):
    return FairSpectralClustering(k, **options).fit_predict(X, sensitive_features=groups)


def test_fair_clustering_finds_the_clusters_where_plain_clustering_finds_the_groups():
    graph = m_sbm(5000, 5, 5)
    assert ari(labels_of(graph.weights, graph.groups, 5), graph.clusters) >= 0.95
    assert ari(labels_of(graph.weights, None, 5), graph.groups) >= 0.95


@pytest.mark.parametrize("options", [{"affinity": "rbf", "gamma": 0.1}, {"affinity": "rbf"}])
def test_feature_rows_are_cut_along_the_clusters(options):
    points = elliptical_points(400)
    assert ari(labels_of(points.rows, points.groups, 2, **options), points.clusters) > 0.95


def test_nearest_neighbours_follow_rings():
    angles = np.linspace(0, 2 * np.pi, 100, endpoint=False)
    ring = np.column_stack([np.cos(angles), np.sin(angles)])
    with pytest.warns(FedGTVWarning, match="2 connected components"):
        labels = labels_of(np.vstack([ring, 3 * ring]), np.arange(200) % 2, 2, affinity="nearest_neighbors")
    assert labels.tolist() == [0] * 100 + [1] * 100


def test_sparse_dense_and_networkx_affinities_agree():
    graph = m_sbm(120, 2, 2, odds=(10, 3, 8, 1))
    W = graph.weights
    named = nx.relabel_nodes(nx.from_scipy_sparse_array(W), lambda i: f"node {-i}")
    for X in (W, sparse.coo_matrix(W), W.toarray(), W.toarray().astype(bool).tolist(), named):
        assert ari(labels_of(X, graph.groups, 2), graph.clusters) == 1


def test_several_attributes_are_balanced_in_their_intersections():
    graph = m_sbm(240, 2, 4)
    attributes = pd.DataFrame({"sex": np.where(graph.groups % 2, "f", "m"), "old": graph.groups >= 2})
    counts = pd.crosstab(labels_of(graph.weights, attributes, 2, slack=0), graph.groups)
    assert (counts.max(axis=1) - counts.min(axis=1)).max() <= 1


def test_it_clones_and_sits_in_a_pipeline():
    points = elliptical_points(200)
    pipeline = clone(make_pipeline(StandardScaler(), FairSpectralClustering(2, affinity="rbf")))
    labels = pipeline.fit_predict(points.rows, fairspectralclustering__sensitive_features=points.groups)
    assert ari(labels, points.clusters) > 0.9


@pytest.mark.parametrize("solver", SOLVERS[:3])
@pytest.mark.parametrize("k", [2, 3, 4])
def test_three_components_and_an_isolated_node_stay_whole_and_are_counted(solver, k):
    graph = nx.disjoint_union_all([nx.complete_graph(size) for size in (20, 30, 40, 1)])
    with pytest.warns(FedGTVWarning, match="4 connected components"):
        labels = labels_of(graph, None, k, solver=solver)
    assert len(set(labels)) == k
    assert all(len(set(labels[list(part)])) == 1 for part in nx.connected_components(graph))


def test_components_give_way_to_balance():
    graph, groups = nx.disjoint_union_all([nx.complete_graph(10)] * 2), np.arange(20) // 10
    with pytest.warns(FedGTVWarning, match="2 connected components"):
        labels = labels_of(graph, groups, 2, slack=0)
    # Every split is equally good, so only the guarantee is certain: equal counts, up to rounding.
    counts = pd.crosstab(labels, groups).to_numpy()
    assert counts.shape == (2, 2)
    assert counts.min() >= 1
    assert np.ptp(counts, axis=1).max() <= 1


@pytest.mark.parametrize("weight", [-1.0, np.nan, np.inf])
@pytest.mark.parametrize("stored", [np.asarray, sparse.csr_array])
def test_a_bad_weight_is_named(weight, stored):
    W = np.ones((4, 4))
    W[1, 3] = W[3, 1] = weight
    with pytest.raises(InputError, match=r"edge \(1, 3\) has weight"):
        labels_of(stored(W), None, 2)


def test_an_asymmetric_edge_is_named():
    graph = nx.DiGraph([("a", "b"), ("b", "a"), ("b", "c")])
    with pytest.raises(InputError, match=r"not symmetric: edge \('b', 'c'\)"):
        labels_of(graph, None, 2)


def test_a_self_loop_counts_once_and_an_edge_listed_twice_adds_up():
    graph = nx.MultiGraph([(0, 1), (0, 1), (1, 2), (2, 2)])
    model = FairSpectralClustering(2).fit(graph)
    np.testing.assert_array_equal(model.affinity_matrix_.toarray(), [[0, 2, 0], [2, 0, 1], [0, 1, 1]])
    assert model.labels_.tolist() == [0, 0, 1]


@pytest.mark.parametrize("solver", SOLVERS)
def test_two_nodes_make_two_clusters(solver):
    assert labels_of([[0, 1], [1, 0]], None, 2, solver=solver).tolist() == [0, 1]


def test_more_clusters_than_the_constraints_leave_room_for_gives_the_limit():
    with pytest.raises(InputError, match="at most 4"):
        labels_of(nx.path_graph(6), [0, 1, 2] * 2, 5)


def test_one_group_is_plain_clustering():
    W = m_sbm(90, 3, 1).weights
    np.testing.assert_array_equal(labels_of(W, ["all"] * 90, 3), labels_of(W, None, 3))


def test_a_group_of_one_member_is_reported():
    with pytest.warns(FedGTVWarning, match="'lone' are too small"):
        labels = labels_of(nx.ring_of_cliques(3, 8), ["lone"] + ["rest"] * 23, 3)
    assert len(set(labels)) == 3


@pytest.mark.parametrize("factor", [1e-200, 1e200])
def test_the_unit_of_the_weights_does_not_matter(factor):
    graph = m_sbm(400, 2, 2)
    assert (
        ari(labels_of(factor * graph.weights, graph.groups, 2), labels_of(graph.weights, graph.groups, 2))
        == 1
    )


def test_what_would_not_fit_in_memory_is_refused_with_the_alternative():
    with pytest.raises(InputError, match=r"dense kernel on 2,000,000 rows.*'nearest_neighbors'"):
        labels_of(np.zeros((2_000_000, 1)), None, 2, affinity="rbf")
    with pytest.raises(InputError, match="use the solver 'block'"):
        fair_embedding(sparse.eye_array(1_000_000), None, 2, "dense")


@pytest.mark.parametrize(
    ("options", "groups", "message"),
    [
        ({"solver": "arpak"}, None, "did you mean 'arpack'"),
        ({"affinity": "cosine"}, None, "unknown affinity"),
        ({"assign_labels": "qr"}, None, "unknown assign_labels"),
        ({"slack": 1.5}, None, "slack"),
        ({"gamma": 1.0}, None, "gamma applies to"),
        ({"tol": 0}, None, "tol"),
        ({"n_clusters": 2.5}, None, "n_clusters"),
        ({"solver": "dense", "device": "cpu"}, None, "only the solver 'block'"),
        ({}, [0, 1], "one row for each of the 6 nodes"),
        ({}, [0, 1, None, 0, 1, 0], "node 2 is missing"),
        ({}, "sex", "one value or one row"),
    ],
)
def test_bad_options_are_named(options, groups, message):
    with pytest.raises(InputError, match=message):
        FairSpectralClustering(2).set_params(**options).fit(nx.path_graph(6), sensitive_features=groups)


@pytest.fixture(scope="module")
def lastfm(real_data):
    return real_graph(real_data, "lastfm", 5)


@pytest.mark.parametrize(("k", "published"), [(2, 0.171), (5, 0.067), (10, 0.034)])
def test_kmeans_labels_reproduce_the_published_balance_on_lastfm(lastfm, k, published):
    labels = labels_of(lastfm.weights, lastfm.groups, k, assign_labels="kmeans")
    assert metrics.mean_balance(labels, lastfm.groups) == pytest.approx(published, abs=0.001)


def test_balanced_labels_on_lastfm_are_fair_and_still_cut_well(lastfm):
    labels = labels_of(lastfm.weights, lastfm.groups, 5, slack=0)
    assert metrics.min_balance(labels, lastfm.groups) >= 0.31
    assert metrics.normalized_cut(lastfm.weights, labels) <= 1.4
    assert metrics.cluster_sizes(labels).max() <= len(labels) / 2
