import sys
import tomllib

import pytest
from flwr.cli.build import build_fab_from_disk

import fedgtv
from fedgtv.api.simulation import run_scenario
from fedgtv.cli import main
from fedgtv.config.scenario import Scenario


def status(*arguments):
    with pytest.raises(SystemExit) as ending:
        main(list(map(str, arguments)))
    return ending.value.code


@pytest.fixture
def folder(tmp_path):
    assert status("new", tmp_path / "my app") == 0
    yield tmp_path / "my app"
    sys.modules.pop("model", None)


def test_the_printed_command_runs_and_finds_the_clusters(capsys, folder, monkeypatch):
    assert f"cd '{folder}'\n    fedgtv run scenario.toml" in capsys.readouterr().out
    monkeypatch.chdir(folder)
    assert status("run", "scenario.toml", "--set", "baselines=[]") == 0
    run = fedgtv.load_run(folder / "runs" / "scenario", trust=True)
    assert run.converged
    assert run.summary["clusters"]["fair"]["ari"] == 1


@pytest.mark.parametrize("name", ["network", "trees"])
def test_the_other_models_learn(folder, name):
    changes = [f"model=model:{name}", "max_rounds=8", "n_clusters=none"]
    scenario = Scenario.read(folder / "scenario.toml", [*changes, "data.n_clients=12"])
    error = run_scenario(scenario).summary["methods"]["gtvmin"]["score"]
    assert error < 0.9 * scenario.load_data().test.y.var()


def test_flower_bundles_the_app_without_its_runs(folder):
    (folder / "runs").mkdir()
    (folder / "runs" / "summary.json").write_text("{}")
    bundle = build_fab_from_disk(folder)
    assert all(name in bundle for name in (b"scenario.toml", b"model.py", b"app.py"))
    assert b"summary.json" not in bundle


def test_the_app_asks_flower_to_install_nothing_from_an_index(folder):
    assert tomllib.loads((folder / "pyproject.toml").read_text())["project"]["dependencies"] == []


def test_nothing_is_overwritten(folder, capsys):
    (folder / "model.py").write_text("mine")
    assert status("new", folder) == 2
    assert "is not empty" in capsys.readouterr().err
    assert status("new", folder / "model.py") == 2
    assert (folder / "model.py").read_text() == "mine"
