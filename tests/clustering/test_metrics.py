import networkx as nx
import numpy as np
import pytest

from fedgtv import InputError
from fedgtv.clustering import metrics


def test_balance_of_a_worked_example():
    labels, groups = list("aaabbbbcc"), list("xxyxxyyxx")
    assert metrics.cluster_sizes(labels).tolist() == [3, 4, 2]
    assert metrics.balances(labels, groups).tolist() == [0.5, 1, 0]
    assert (metrics.mean_balance(labels, groups), metrics.min_balance(labels, groups)) == (0.5, 0)
    assert metrics.population_balance(groups) == 0.5


def test_normalised_cut_matches_networkx():
    graph, labels = nx.karate_club_graph(), np.arange(34) % 3
    parts = [np.flatnonzero(labels == label).tolist() for label in range(3)]
    expected = sum(nx.cut_size(graph, p, weight="weight") / nx.volume(graph, p, "weight") for p in parts)
    assert metrics.normalized_cut(graph, labels) == pytest.approx(expected)
    with pytest.raises(InputError, match="33 labels for 34 nodes"):
        metrics.normalized_cut(graph, labels[1:])
