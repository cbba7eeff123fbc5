"""`flwr run` on Flower's Ray engine gives the in-process result."""

from importlib.util import find_spec

import pytest

from server.launch import REPOSITORY
from server.loopback import loopback, ray_flags

pytestmark = [
    pytest.mark.xdist_group("ray"),
    pytest.mark.skipif(find_spec("ray") is None, reason="needs the extra fedgtv[ray]"),
]


@pytest.fixture(scope="module")
def engine():
    with loopback() as flower:
        flower.start_ray_engine()
        yield flower


def test_a_new_app_runs_its_numpy_model_and_fair_clustering(engine, app, tmp_path, assert_as_in_process):
    engine.run(app, {"out": str(tmp_path / "out")}, *ray_flags(3))
    run = assert_as_in_process(tmp_path / "out", app / "scenario.toml")
    assert run.summary["nodes"] == 3
    assert run.summary["clusters"]["fair"]["min_balance"] == 1


def test_this_repository_runs_a_torch_model(engine, write_scenario, tmp_path, assert_as_in_process):
    scenario = write_scenario(model="model:network", max_rounds=4, n_clusters="none")
    engine.run(REPOSITORY, {"scenario": str(scenario), "out": str(tmp_path / "out")}, *ray_flags(2))
    assert_as_in_process(tmp_path / "out", scenario, tolerance=1e-5)


def test_the_launcher_learns_a_graph_for_estimators_and_leaves_nothing_behind(
    launch, write_scenario, tmp_path, assert_as_in_process
):
    data = {"name": "clustered_regression", "n_clients": 12, "n_clusters": 2, "n_features": 2, "n_groups": 2}
    graph = {"name": "learned", "passes": 1, "cut": False}
    scenario = write_scenario(model="model:trees", graph=graph, max_rounds=2, n_clusters=2, data=data)
    outcome = launch(scenario, "--ray", "--nodes", 2, "--out", tmp_path / "out")
    assert outcome.status == 0, outcome.errors
    assert "raylet" in outcome.names
    assert "rewiring" in set(assert_as_in_process(tmp_path / "out", scenario).history.phase)
