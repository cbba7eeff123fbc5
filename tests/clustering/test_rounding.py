from itertools import combinations, product

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

from fedgtv import FairSpectralClustering, InputError
from fedgtv.clustering import transport
from fedgtv.clustering.generators import m_sbm, rand_laplace
from fedgtv.errors import FedGTVWarning

pytestmark = pytest.mark.filterwarnings("ignore::fedgtv.errors.FedGTVWarning")


def assert_balanced(labels, groups, slack):
    counts = pd.crosstab(labels, groups).to_numpy()
    proportional = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / len(labels)
    assert (counts > (1 - slack) * proportional - 1).all()
    assert (counts < proportional / (1 - slack) + 1).all()


@given(
    n=st.integers(15, 120),
    k=st.integers(1, 7),
    h=st.integers(1, 5),
    slack=st.sampled_from([0, 0.05, 0.2, 0.6]),
    seed=st.integers(0, 999),
)
def test_every_count_is_within_the_slack_and_no_cluster_is_empty(n, k, h, slack, seed):
    rng = np.random.default_rng(seed)
    groups = rng.choice(h, n, p=rng.dirichlet(np.ones(h)))
    rows = rng.standard_normal((n, 2)) + groups[:, None]
    labels = FairSpectralClustering(k, affinity="rbf", slack=slack).fit_predict(
        rows, sensitive_features=groups
    )
    assert set(labels) == set(range(k))
    assert_balanced(labels, groups, slack)


def test_a_crumb_grows_until_it_holds_every_group():
    graph, groups = nx.lollipop_graph(38, 2), np.arange(40) % 4
    labels = FairSpectralClustering(2).fit_predict(graph, sensitive_features=groups)
    assert pd.crosstab(labels, groups).to_numpy().min() >= 1


@given(m=st.integers(1, 60), k=st.integers(1, 6), seed=st.integers(0, 999))
def test_transport_matches_the_hungarian_method(m, k, seed):
    rng = np.random.default_rng(seed)
    costs, counts = rng.random((m, k)), rng.multinomial(m, np.ones(k) / k)
    labels, seats = transport.assign(costs, counts, rng), np.repeat(costs, counts, axis=1)
    np.testing.assert_array_equal(np.bincount(labels, minlength=k), counts)
    assert costs[np.arange(m), labels].sum() == pytest.approx(seats[linear_sum_assignment(seats)].sum())


def test_a_large_transport_has_exact_counts_and_nearly_the_least_cost():
    rng = np.random.default_rng(0)
    costs = rng.random((20_000, 2))
    labels = transport.assign(costs, np.array([17_000, 3000]), rng)
    least = costs[:, 0].sum() + np.sort(costs[:, 1] - costs[:, 0])[:3000].sum()
    assert labels.sum() == 3000
    assert costs[np.arange(20_000), labels].sum() <= 1.001 * least


@pytest.mark.parametrize("assign_labels", ["balanced", "kmeans"])
@given(seed=st.integers(0, 999), k=st.integers(2, 3))
def test_links_are_obeyed_exactly_when_brute_force_can_obey_them(assign_labels, seed, k):
    rng = np.random.default_rng(seed)
    pairs = rng.permutation(list(combinations(range(6), 2))).tolist()
    must, cannot = pairs[:2], pairs[2 : rng.integers(3, 9)]

    def obeys(labels):
        return all(labels[i] == labels[j] for i, j in must) and all(labels[i] != labels[j] for i, j in cannot)

    graph, model = rand_laplace(40, density=0.4), FairSpectralClustering(k, assign_labels=assign_labels)
    arguments = {"sensitive_features": graph.groups, "must_link": must, "cannot_link": cannot}
    if any(map(obeys, product(range(k), repeat=6))):
        assert obeys(model.fit_predict(graph.weights, **arguments))
        if assign_labels == "balanced":
            assert_balanced(model.labels_, graph.groups, 0.2)
    else:
        with pytest.raises(InputError, match="infeasible"):
            model.fit(graph.weights, **arguments)


def test_links_outrank_balance_and_say_so():
    graph = m_sbm(40, 2, 2)
    first, second = (np.flatnonzero(graph.groups == group) for group in (0, 1))
    must = [(members[0], member) for members in (first, second) for member in members]
    with pytest.warns(FedGTVWarning, match="links outrank balance"):
        model = FairSpectralClustering(2).fit(graph.weights, sensitive_features=graph.groups, must_link=must)
    np.testing.assert_array_equal(model.labels_, graph.groups)


@pytest.mark.parametrize(
    ("must", "cannot", "message"),
    [
        (["ab", "bc"], ["ac"], "'a' and 'c' cannot link"),
        (["ab", "bc", "cd"], None, "1 set"),
        (None, ["ab", "bc", "ca"], "cannot keep every"),
        (["az"], None, "'z', which does not exist"),
        (["abc"], None, "pairs of nodes"),
    ],
)
def test_impossible_links_are_reported_by_node_name(must, cannot, message):
    with pytest.raises(InputError, match=message):
        FairSpectralClustering(2).fit(nx.path_graph("abcd"), must_link=must, cannot_link=cannot)
