"""Groups that are keyed by a graph's nodes."""

import networkx as nx
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import fedgtv

GRAPH = nx.relabel_nodes(nx.planted_partition_graph(2, 15, 0.6, 0.1, seed=1), lambda node: f"n{node}")
GROUPS = pd.Series(["f"] * 15 + ["m"] * 15, list(GRAPH))


def labels(groups):
    return fedgtv.FairSpectralClustering(2).fit(GRAPH, sensitive_features=groups).labels_


@pytest.mark.parametrize("form", [pd.Series, pd.DataFrame, dict])
def test_keyed_groups_are_matched_to_the_nodes_in_any_order(form):
    assert_array_equal(labels(form(GROUPS.sample(frac=1, random_state=0))), labels(GROUPS.to_numpy()))


def test_a_plain_index_is_the_order_of_the_nodes_and_a_wrong_one_is_refused():
    assert_array_equal(labels(GROUPS.reset_index(drop=True)), labels(GROUPS))
    with pytest.raises(fedgtv.InputError, match="lacks 'n0'"):
        labels(GROUPS.rename({"n0": "zero"}))


def test_groups_in_the_place_of_y_get_a_warning():
    with pytest.warns(fedgtv.FedGTVWarning, match="sensitive_features"):
        fedgtv.FairSpectralClustering(2).fit(GRAPH, GROUPS)
