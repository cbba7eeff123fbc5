"""`fedgtv run` and `fedgtv predict`."""

import io
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from fedgtv.cli import main


def call(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    return stop.value.code, *capsys.readouterr()


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = np.random.default_rng(0).normal(size=80).round(3)
    shops = np.repeat(["007", "NA", "[bold]", "=A1"], 20)
    frame = pd.DataFrame({"Shop": shops, "x": x, "other": x[::-1], "sales": 100 + np.repeat([5, -5], 40) * x})
    frame.to_csv("shops.csv", index=False, sep=";", decimal=",")
    return frame


@pytest.mark.slow
def test_the_demo_finds_the_four_rotations_and_beats_both_baselines(capsys, tmp_path):
    code, out, _ = call(capsys, "run", "--out", tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    scores = {name: figures["score"] for name, figures in summary["methods"].items()}
    assert (code, summary["nodes"], summary["converged"]) == (0, 40, True)
    assert scores["gtvmin"] >= 0.9 > 0.8 > max(scores["local"], scores["global"])
    assert summary["clusters"]["fair"]["ari"] == 1
    assert "4 fair" in out and f"{scores['gtvmin']:.3f}" in out


def test_a_table_runs_and_predicts_in_its_own_units(capsys, table):
    command = "run", "shops.csv", "--client", "shop", "--target", "sales", "--features", "x, other"
    code, out, _ = call(capsys, *command)
    assert code == 0 and "held-out mean squared error" in out and "runs/shops" in out
    assert "Predicts 'sales' from 'x', 'other'" in out
    assert "runs/shops-2" in call(capsys, *command, "--set", "alpha=1", "--set", "graph=knn")[1]
    code, out, _ = call(capsys, "predict", "runs/shops", "shops.csv")
    answers = pd.read_csv(io.StringIO(out), keep_default_na=False)
    assert answers["Shop"].unique().tolist() == ["007", "NA", "[bold]", "'=A1"]
    np.testing.assert_allclose(answers["prediction"], table["sales"], atol=0.1)


@pytest.mark.slow
def test_a_real_table(capsys, tmp_path, real_data):
    table = real_data / "hsb82" / "data.csv"
    columns = "--client", "client", "--target", "mAch", "--features", "minrty,sx,ses", "--group", "sector"
    assert call(capsys, "run", table, *columns, "--out", tmp_path)[0] == 0
    answers = pd.read_csv(io.StringIO(call(capsys, "predict", tmp_path, table)[1]))
    assert np.mean((answers["prediction"] - answers["mAch"]) ** 2) < 0.82 * answers["mAch"].var()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run shops.csv --client shop --target sale", "did you mean 'sales'"),
        ("run shops.csv --client shop", "target"),
        ("run shops.csv --client shop --target sales --set alpha=-1", "alpha"),
        ("run shops.csv --client shop --target sales --set alpha", "key=value"),
        ("run shops.csv --client shop --target sales --out shops.csv", "output folder"),
        ("run shops.csv --client shop --target sales --set missing=k.A.", "write data.missing"),
        ("run shops.csv --client shop --target sales --encoding klingon", "klingon"),
        ("run shops.csv --client shop --target sales --categorical x,z", "unknown column 'z'"),
        ("run absent.toml", "no file absent.toml"),
        ("run --target sales", "needs a table"),
        ("run --resume", "needs --out"),
        ("predict . shops.csv", "no finished run"),
    ],
)
def test_bad_input_is_one_line_and_exit_code_2(capsys, table, tmp_path, arguments, message):
    code, out, error = call(capsys, *arguments.split())
    assert (code, out) == (2, "")
    assert message in error and error.count("\n") == 1
    assert [path.name for path in tmp_path.iterdir()] == ["shops.csv"]


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "fedgtv", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and not imported & {"numpy", "flwr", "torch", "pandas"}
