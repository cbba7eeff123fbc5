"""`fedgtv sweep`."""

import os
import signal
import subprocess
import sys
import time

import pandas as pd
import pytest

import fedgtv
from fedgtv.cli import main

STUDY = """
seeds = 2
graph = "knn"
n_clusters = "none"
[data]
name = "beside:generate"
[grid]
alpha = [0.01, 0.1, 1]
"""
GENERATOR = """
import os, time
from fedgtv.datasets import clustered_regression

def generate(seed, noise=0.1):
    if seed == 1 and "HANG" in os.environ:
        time.sleep(300)
    if noise == 9:
        raise OSError("no data today")
    return clustered_regression(12, 2, 3, noise=noise, seed=seed)
"""


@pytest.fixture
def study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "files").mkdir()
    (tmp_path / "files/beside.py").write_text(GENERATOR)
    (tmp_path / "files/study.toml").write_text(STUDY)
    return "files/study.toml"


def status(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(["sweep", *arguments])
    return stop.value.code


def test_one_command_writes_the_table_figures_and_report(study, tmp_path, capsys):
    assert status(study, "--workers=1", "--seeds=1", "--methods=gtvmin,local", "--set=data.noise=2") == 0
    out = tmp_path / "runs/study"
    table = pd.read_csv(out / "results.csv")
    assert table["method"].tolist() == ["gtvmin", "local"] * 3
    assert table["score"].min() > 2  # the noise alone has a variance of 4
    assert f"{table['score'][0]:.3g}" in capsys.readouterr().out
    assert (out / "report.html").read_text("utf-8").count("<img") == len(list(out.glob("figures/*.pdf"))) == 5


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["--resume"], 2, "needs --out"),
        (["--set=data.nose=1"], 2, "did you mean 'noise'"),
        (["--set=data.noise=9", "--workers=1"], 1, "OSError: no data today"),
    ],
)
@pytest.mark.filterwarnings("always::fedgtv.errors.FedGTVWarning")
def test_bad_input_exits_with_2_and_a_study_that_failed_throughout_with_1(
    study, arguments, code, message, capsys
):
    assert status(study, *arguments) == code
    assert message in capsys.readouterr().err


@pytest.mark.skipif(os.name != "posix", reason="needs process groups")
@pytest.mark.slow
def test_ctrl_c_on_two_workers_and_a_resume_give_the_table_of_one_worker(study, tmp_path):
    command = [sys.executable, "-m", "fedgtv", "sweep", study, "--out=out", "--workers=2"]
    environment = os.environ | {"HANG": "1"}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, start_new_session=True) as sweep:
        deadline = time.monotonic() + 200
        while (
            not (tmp_path / "out/cells/2.json").exists()
            and sweep.poll() is None
            and time.monotonic() < deadline
        ):
            time.sleep(0.05)
        os.killpg(sweep.pid, signal.SIGINT)
        errors = sweep.communicate(timeout=60)[1].decode()  # ends only when the workers have, too
    assert sweep.returncode == 130
    assert "--resume" in errors
    assert "Traceback" not in errors
    assert len(fedgtv.load_study("out").failures) == 4
    assert status(study, "--out=out", "--resume", "--workers=1") == 0
    whole = fedgtv.sweep(study, workers=1).table
    pd.testing.assert_frame_equal(fedgtv.load_study("out").table, whole, check_exact=True)
