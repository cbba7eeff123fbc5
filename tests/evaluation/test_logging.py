"""The logging callbacks, read back by the real libraries from local files."""

import os
import pickle

import pytest

from fedgtv.callbacks import MLflow, TensorBoard

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"


def log(callback):
    """Two methods, then the first again, as a second run with the same callback would."""
    for method, rounds in (("ditto", [5, 10]), ("../mine(a=1)", [5]), ("../mine(a=1)", [5])):
        for at in rounds:
            record = {"method": method, "round": at, "bytes": 100 * at, "auc": at / 20, "f1": float("nan")}
            assert not callback(record)
    assert pickle.loads(pickle.dumps(callback)) == callback


def test_tensorboard_gets_a_run_for_each_training_inside_its_folder(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    log(callback := TensorBoard(tmp_path / "logs"))
    folders = sorted(str(path.parent.relative_to(tmp_path)) for path in tmp_path.rglob("events*"))
    assert folders == ["logs/ditto", "logs/mine_a_1", "logs/mine_a_1-2"]
    for folder, expected in (("ditto", [(5, 0.25), (10, 0.5)]), ("mine_a_1-2", [(5, 0.25)])):
        found = events.EventAccumulator(str(tmp_path / "logs" / folder)).Reload()
        assert sorted(found.Tags()["scalars"]) == ["auc", "bytes"]
        assert [(event.step, event.value) for event in found.Scalars("auc")] == expected
    callback.close()


@pytest.mark.slow
def test_mlflow_gets_a_finished_run_for_each_training(tmp_path, monkeypatch):
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.chdir(tmp_path)
    address = f"sqlite:///{tmp_path / 'mlflow.db'}"
    log(MLflow(address, "trial"))
    client = mlflow.MlflowClient(address)
    runs = client.search_runs([client.get_experiment_by_name("trial").experiment_id], order_by=["run_name"])
    assert [run.info.run_name for run in runs] == ["../mine(a=1)", "../mine(a=1)", "ditto"]
    assert {run.info.status for run in runs} == {"FINISHED"}
    history = client.get_metric_history(runs[2].info.run_id, "auc")
    assert [(point.step, point.value) for point in history] == [(5, 0.25), (10, 0.5)]
