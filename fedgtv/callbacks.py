"""Callbacks that log a run's learning curves. Each method, and each cell of a sweep, is a run of its own."""

import math
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from time import time
from typing import Any

from fedgtv.errors import InputError

__all__ = ["MLflow", "TensorBoard"]

LONGEST_NAME = 120


@dataclass
class _Logger:
    """Keeps the open run. Methods train one after the other, so there is only ever one."""

    _open: tuple[str, int, Any] | None = field(default=None, init=False, repr=False, compare=False)

    def __call__(self, record: Mapping[str, Any]) -> None:
        name = ", ".join(str(record[key]) for key in ("method", "cell") if key in record)
        step = int(record["round"])
        if self._open is None or self._open[0] != name or self._open[1] >= step:
            self.close()
            run = self._begin(name)
        else:
            run = self._open[2]
        self._open = name, step, run
        values = {key: value for key, value in record.items() if key not in ("method", "cell", "round")}
        self._log(run, step, {key: float(value) for key, value in values.items() if math.isfinite(value)})

    def close(self) -> None:
        self._open = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_open": None}

    def _begin(self, name: str) -> Any:
        raise NotImplementedError

    def _log(self, run: Any, step: int, values: dict[str, float]) -> None:
        raise NotImplementedError


@dataclass
class TensorBoard(_Logger):
    """Write the metrics and bytes of every evaluated round as TensorBoard scalars.

    Parameters
    ----------
    log_dir : path
        Gets a folder for each method. An earlier run's folder is never written to again.

    Examples
    --------
    >>> run = fedgtv.simulate(data, evaluate_every=5, callbacks=[TensorBoard("logs")])  # doctest: +SKIP
    """

    log_dir: str | PathLike[str] = "runs/tensorboard"

    def __post_init__(self) -> None:
        _require("tensorboard")

    def close(self) -> None:
        """End the writer's thread. Every record is on disk even without this."""
        if self._open:
            self._open[2].close()
        super().close()

    def _begin(self, name: str) -> Any:
        from torch.utils.tensorboard import SummaryWriter

        root, number = Path(self.log_dir).expanduser(), 1
        root.mkdir(parents=True, exist_ok=True)
        while True:
            folder = root / (_plain(name) + f"-{number}" * (number > 1))
            with suppress(FileExistsError):  # creating it is the test, since a sweep's workers race
                folder.mkdir()
                return SummaryWriter(str(folder))
            number += 1

    def _log(self, run: Any, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            run.add_scalar(name, value, step)
        run.flush()


@dataclass
class MLflow(_Logger):
    """Log the metrics and bytes of every evaluated round to MLflow, with its telemetry off.

    Parameters
    ----------
    tracking_uri : str, optional
        Such as "sqlite:///mlflow.db" or a server's address. By default MLflow's own.
    experiment : str
        It is created if need be, and gets a run for each method.

    Examples
    --------
    >>> logger = MLflow("sqlite:///mlflow.db")  # doctest: +SKIP
    >>> run = fedgtv.simulate(data, evaluate_every=5, callbacks=[logger])  # doctest: +SKIP
    """

    tracking_uri: str | None = None
    experiment: str = "fedgtv"

    def __post_init__(self) -> None:
        _require("mlflow")

    def _begin(self, name: str) -> Any:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow import MlflowClient, MlflowException

        client = MlflowClient(self.tracking_uri)
        try:
            experiment = client.create_experiment(self.experiment)
        except MlflowException:  # looking first would race with a sweep's other workers
            if (found := client.get_experiment_by_name(self.experiment)) is None:
                raise
            experiment = found.experiment_id
        return client, client.create_run(experiment, run_name=name).info.run_id

    def _log(self, run: Any, step: int, values: dict[str, float]) -> None:
        from mlflow.entities import Metric

        client, run_id = run
        now = round(1000 * time())
        client.log_batch(run_id, [Metric(_plain(name), value, now, step) for name, value in values.items()])
        client.set_terminated(run_id)  # a callback is not told which record is the last


def _require(package: str) -> None:
    if find_spec(package) is None:
        raise InputError(f"this callback needs an extra: pip install -e '.[{package}]'")


def _plain(name: str) -> str:
    """A name that is one harmless part of a path, and that MLflow accepts."""
    plain = re.sub(r"[^\w.-]+|\.{2,}", "_", name, flags=re.ASCII).strip("._") or "_"
    if len(plain) > LONGEST_NAME:
        return f"{plain[:LONGEST_NAME]}-{sha256(name.encode()).hexdigest()[:8]}"
    return plain
