"""A method's scores while it trains, and the callbacks that see them."""

from typing import Any

import numpy as np
import pandas as pd

from fedgtv.evaluation.scoring import metric_names, metric_values
from fedgtv.federation.clients import Clients
from fedgtv.federation.handles import Models


class Curve:
    """Follows one method's final training. Its state is kept in the history, so checkpoints hold it.

    Rounds count from where the training begins: the first loop or solve, or the work that leads up to the
    method's models, such as learning a graph. Tuning is no part of it, and scoring costs it nothing.
    """

    def __init__(self, clients: Clients, method: str) -> None:
        self.clients, self.method, self.history = clients, method, clients.history
        self._scored: tuple[str, int] | None = None
        start = {"rounds_before": self.history.rounds, "bytes_before": self.history.bytes}
        self.history.curves[method] = {**start, "begun": False, "stopped": False, "records": []}

    @property
    def _state(self) -> dict[str, Any]:
        return self.history.curves[self.method]

    @property
    def round(self) -> int:
        return int(self.history.rounds - self._state["rounds_before"])

    @property
    def stopped(self) -> bool:
        return bool(self._state["stopped"])

    @property
    def stopped_after(self) -> int:
        return int(self._state["stopped"])

    def begin(self) -> None:
        if not self._state["begun"]:
            self._state.update(begun=True, rounds_before=self.history.rounds)

    def after_round(self, models: Models) -> None:
        records, every = self._state["records"], self.clients.plan.evaluate_every
        if every and self.round // every > (records[-1]["round"] if records else 0) // every:
            self._state["stopped"] = self._record(models) and self.round

    def finish(self, models: Models) -> None:
        """The curve ends at the models that the method returns."""
        if self.clients.plan.evaluate_every and self._scored != (models.key, models.changes):
            self._state["records"] = [one for one in self._state["records"] if one["round"] < self.round]
            self._record(models)

    def _record(self, models: Models) -> bool:
        """Whether a callback asks to stop. Only True does, so that one may return what it has written."""
        spent = {"round": self.round, "bytes": self.history.bytes - self._state["bytes_before"]}
        record = {
            "method": self.method,
            **spent,
            **metric_values(self.clients, self.clients.restored(models)),
        }
        self._state["records"].append(record)
        self._scored = models.key, models.changes
        answers = [callback(dict(record)) for callback in self.clients.plan.callbacks]
        return any(isinstance(answer, bool | np.bool_) and answer for answer in answers)


def curve_table(clients: Clients) -> pd.DataFrame:
    records = [record for state in clients.history.curves.values() for record in state["records"]]
    return pd.DataFrame(records, columns=["method", "round", "bytes", *metric_names(clients)])
