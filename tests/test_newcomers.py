"""Clients that join after training."""

import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import fedgtv
from fedgtv.datasets import clustered_regression
from fedgtv.graphs import Coordinates
from fedgtv.models import Linear


def test_a_few_rows_give_neighbours_a_cluster_and_a_model(tmp_path):
    everyone = clustered_regression(81, 4, 10, 8)
    data = everyone.take(range(80))
    fedgtv.simulate(data).save(tmp_path)
    run, (X, y) = fedgtv.load_run(tmp_path), everyone.train.of(80)
    newcomer = run.join(X[:3], y[:3])
    peers = np.flatnonzero(data.true_clusters == everyone.true_clusters[80])
    assert newcomer.neighbours and set(newcomer.neighbours) <= set(peers)
    assert newcomer.cluster == run.clusters[peers[0]]
    X, y = everyone.test.of(80)
    assert np.mean((newcomer.predict(X) - y) ** 2) < 0.03


@pytest.mark.parametrize(
    ("penalty", "phi"), [("squared", cp.sum_squares), ("l2", cp.norm2), ("l1", cp.norm1)]
)
def test_the_newcomer_minimises_its_part_of_the_objective(penalty, phi):
    data = clustered_regression(20, 1, 3, 10, spread=0.5)
    run = fedgtv.simulate(data, model=Linear(intercept=False), graph="knn", alpha=0.05, penalty=penalty)
    X, y = data.test.of(0)
    newcomer, w = run.join(X, y), cp.Variable(3)
    coupling = sum(weight * phi(w - run.parameters[client]) for client, weight in newcomer.neighbours.items())
    cp.Problem(cp.Minimize(cp.sum_squares(X @ w - y) / len(y) + 0.05 * coupling)).solve(cp.CLARABEL)
    assert_allclose(newcomer.parameters, w.value, atol=1e-4)


@pytest.mark.parametrize("graph", ["learned", Coordinates(k=3)])
def test_attributes_alone_are_enough(tmp_path, graph):
    base = clustered_regression(40, 2, 3, 8)
    Xs, ys = zip(*map(base.train.of, range(40)), strict=True)
    places = {"latitude": 50.0 * base.true_clusters + np.arange(40) / 40, "longitude": np.zeros(40)}
    run = fedgtv.simulate(fedgtv.FederatedData.from_arrays(Xs, ys, attributes=places), graph=graph)
    run.save(tmp_path)
    newcomer = fedgtv.load_run(tmp_path).join(attributes={"latitude": 50.2, "longitude": 0.0})
    north = np.argmax(base.true_clusters)
    assert newcomer.neighbours == run.join(attributes={"latitude": 50.2, "longitude": 0.0}).neighbours
    assert newcomer.cluster == run.clusters[north]
    assert_allclose(newcomer.parameters[:3], base.true_parameters[north], atol=0.1)


def test_a_newcomer_with_nothing_to_go_on_is_refused():
    run = fedgtv.simulate(clustered_regression(10, 1, 2, 5), graph="knn", alpha=1)
    with pytest.raises(fedgtv.InputError, match="needs rows"):
        run.join()
    with pytest.raises(fedgtv.InputError, match="X has 2 rows, but y has 1"):
        run.join(np.ones((2, 2)), [1.5])
    with pytest.raises(fedgtv.InputError, match="attributes"):
        run.join(attributes={"size": 3})
