import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedgtv.errors import InputError
from fedgtv.graphs import Planted
from fedgtv.graphs.matrices import quality


@given(st.lists(st.integers(12, 40), min_size=2, max_size=4), st.floats(0, 1), st.integers(0, 99))
def test_the_numbers_of_edges_and_of_wrong_edges_are_exact(clients_with, sizes, share, seed):
    truth = np.random.default_rng(seed).permutation(np.repeat(list("abcd")[: len(sizes)], sizes))
    matrix = Planted(6, share).build(clients_with(truth=truth, seed=seed))
    graph = nx.from_scipy_sparse_array(matrix)
    wrong = sum(truth[i] != truth[j] for i, j in graph.edges)
    assert (graph.number_of_edges(), wrong) == (3 * len(truth), round(3 * len(truth) * share))
    assert quality(matrix, truth) == {
        "edges": graph.number_of_edges(),
        "mean_degree": 6,
        "components": nx.number_connected_components(graph),
        "isolated": nx.number_of_isolates(graph),
        "wrong_share": pytest.approx(wrong / graph.number_of_edges()),
    }


def test_degree_two_connects_each_cluster_and_the_seed_decides_how(clients_with):
    graphs = [Planted(2).build(clients_with(truth=np.arange(90) % 3, seed=seed)) for seed in (0, 0, 1)]
    assert [quality(graph)["components"] for graph in graphs] == [3, 3, 3]
    assert (graphs[0] != graphs[1]).nnz == 0 < (graphs[0] != graphs[2]).nnz


def test_every_pair_can_be_drawn(clients_with):
    graph = Planted(7, 16 / 28).build(clients_with(truth=np.arange(8) % 2))
    np.testing.assert_array_equal(graph.toarray(), 1 - np.eye(8))


@pytest.mark.parametrize(
    ("truth", "message"),
    [
        (None, "needs data with true_clusters"),
        (np.zeros(20), "between the true"),
        (np.arange(20), "within the"),
    ],
)
def test_impossible_graphs_are_refused(clients_with, truth, message):
    with pytest.raises(InputError, match=message):
        Planted(4, 0.5).build(clients_with(truth=truth, ids=list(range(20))))
