import networkx as nx
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from fedgtv.errors import FedGTVWarning, InputError
from fedgtv.graphs.choice import as_rule
from fedgtv.graphs.matrices import to_networkx

IDS = ["007", "NA", "c"]
MATRIX = np.array([[0, 2, 0], [2, 0, 1], [0, 1, 0]])
EDGES = [("c", "NA", {}), ("NA", "007", {"weight": 2})]


@pytest.fixture
def build(clients_with):
    return lambda spec: as_rule(spec).build(clients_with(ids=IDS))


@pytest.mark.parametrize(
    "graph",
    [
        MATRIX,
        MATRIX.tolist(),
        sparse.dok_array(MATRIX),
        sparse.csr_matrix(MATRIX),
        nx.Graph(EDGES),
        nx.Graph(EDGES).to_directed(),
        lambda clients: MATRIX,
    ],
)
def test_every_form_gives_the_matrix_in_client_order(build, graph):
    np.testing.assert_array_equal(build(graph).toarray(), MATRIX)


def test_an_edge_list_file(build, tmp_path):
    path = tmp_path / "edges.csv"
    path.write_text("source,target,weight\nc,NA,1\nNA,007,2\n")
    for spec in (path, {"name": "edge_list", "path": str(path)}):
        np.testing.assert_array_equal(build(spec).toarray(), MATRIX)


def test_self_loops_are_dropped_and_parallel_edges_add_up(build):
    given = sparse.csr_array(MATRIX + np.eye(3))
    np.testing.assert_array_equal(build(given).toarray(), MATRIX)
    assert given.diagonal().tolist() == [1, 1, 1]
    twice = nx.MultiGraph([("c", "NA"), ("NA", "007"), ("007", "NA"), ("c", "c")])
    np.testing.assert_array_equal(build(twice).toarray(), MATRIX)


@pytest.mark.parametrize("weight", [-1, np.nan, np.inf])
def test_negative_nan_and_infinite_weights_name_the_edge(build, weight):
    for graph in (
        np.where(MATRIX == 2, weight, MATRIX),
        nx.Graph([("007", "NA", {"weight": weight}), ("NA", "c")]),
    ):
        with pytest.raises(InputError, match="the edge between '007' and 'NA' has weight"):
            build(graph)


def test_asymmetric_weights_name_the_edge_unless_they_are_rounding(build):
    with pytest.raises(InputError, match="from '007' to 'NA' has weight 2 and the edge back 0"):
        build(np.triu(MATRIX))
    graph = build(MATRIX + 1e-13 * np.triu(MATRIX)).toarray()
    np.testing.assert_array_equal(graph, graph.T)


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (np.eye(2), r"3 clients need \(3, 3\)"),
        (nx.Graph([("c", "d")]), "not clients: 'd'"),
        (pd.DataFrame(MATRIX), "labels would be ignored"),
        ([[0, 1], [1]], "differ in length"),
    ],
)
def test_graphs_that_do_not_fit_the_clients(build, graph, message):
    with pytest.raises(InputError, match=message):
        build(graph)


def test_clients_missing_from_the_graph_are_named(build):
    with pytest.warns(FedGTVWarning, match="get no neighbours: 'c'"):
        assert build(nx.Graph(EDGES[1:])).nnz == 2


def test_the_way_back_to_networkx():
    graph = to_networkx(sparse.csr_array(MATRIX), IDS)
    assert list(graph) == IDS
    np.testing.assert_array_equal(nx.to_numpy_array(graph), MATRIX)
