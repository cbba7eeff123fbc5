"""The record of a run's round trips, and its phases, which a resumed run skips."""

from collections.abc import Callable
from typing import Any
from zlib import crc32

import numpy as np
import pandas as pd

from fedgtv.federation.checkpoints import Checkpoints

Watcher = Callable[[str, int, float], None]
"""Told the phase, the round trips so far and the latest residual (or NaN), after every round trip."""
Tree = dict[str, Any]


class Ledger:
    """`bytes` counts what clients would exchange if each had its own node; `wire_bytes` what nodes did."""

    def __init__(self, checkpoints: Checkpoints, watcher: Watcher | None = None) -> None:
        self.checkpoints, self.watcher = checkpoints, watcher
        self.phase = "set-up"
        self._phases: list[str] = []
        self._numbers: list[tuple[float, float, float]] = []

    def __len__(self) -> int:
        return len(self._phases)

    @property
    def position(self) -> str:
        """Where the run stands. A run is deterministic, so the phases of its rounds so far tell."""
        return f"{len(self)}-{crc32(' '.join(self._phases).encode()):08x}"

    def record(self, client_bytes: float, wire_bytes: float, residual: float = np.nan) -> None:
        self._phases.append(self.phase)
        self._numbers.append((residual, client_bytes, wire_bytes))
        if self.watcher:
            self.watcher(self.phase, len(self), residual)

    def bytes_between(self, start: int, end: int) -> int:
        return int(sum(client_bytes for _, client_bytes, _ in self._numbers[start:end]))

    def table(self) -> pd.DataFrame:
        table = pd.DataFrame(self._numbers, columns=["residual", "bytes", "wire_bytes"])
        table.insert(0, "phase", self._phases)
        table.insert(0, "round", np.arange(1, len(self) + 1))
        return table.astype({"bytes": "int64", "wire_bytes": "int64"})

    def save(self, name: str, content: Tree) -> None:
        if self.checkpoints.folder:
            self.checkpoints.save(
                name, {**content, "$phases": self._phases, "$numbers": np.array(self._numbers)}
            )

    def rewind_to(self, saved: Tree) -> Tree:
        """Take up the record where a checkpoint left it, and return the checkpoint's content."""
        self._phases, self._numbers = saved.pop("$phases"), list(map(tuple, saved.pop("$numbers").tolist()))
        return saved

    def stage(self, name: str, compute: Callable[[], Tree]) -> Tree:
        """The result of `compute`, from the checkpoint if an earlier attempt got this far."""
        return self.repeat(name, {}, lambda _: {**compute(), "done": True})

    def repeat(self, name: str, state: Tree, advance: Callable[[Tree], Tree]) -> Tree:
        """Apply `advance` until the state says "done", with checkpoints on the way."""
        name = f"{self.position}-{name}"
        if saved := self.checkpoints.load(name):
            state = self.rewind_to(saved)
        while not state.get("done"):
            state = advance(state)
            if state.get("done") or self.checkpoints.due:
                self.save(name, state)
        return state
