"""The record of a run's round trips and curves, which goes into every checkpoint."""

from collections.abc import Callable
from typing import Any
from zlib import crc32

import numpy as np
import pandas as pd

from fedgtv.federation.checkpoints import Checkpoints

Watcher = Callable[[str, int, float], None]
"""Told the phase, the round trips so far and the latest residual (or NaN), after every round trip."""
Tree = dict[str, Any]


class History:
    """`bytes` counts what clients would exchange if each had its own node; `wire_bytes` what nodes did."""

    def __init__(self, checkpoints: Checkpoints, watcher: Watcher | None = None) -> None:
        self.checkpoints, self.watcher = checkpoints, watcher
        self.phase = "set-up"
        self.wire_bytes = 0
        """What the nodes have exchanged since the last row."""
        self.rounds = self.bytes = 0
        """The totals so far. A round trip that waits for absent clients takes several rounds."""
        self.curves: dict[str, Tree] = {}
        """The state of each method's curve."""
        self._phases: list[str] = []
        self._numbers: list[tuple[float, ...]] = []

    def __len__(self) -> int:
        return len(self._phases)

    @property
    def position(self) -> str:
        """Where the run stands. A run is deterministic, so the phases of its rounds so far tell."""
        return f"{len(self)}-{crc32(' '.join(self._phases).encode()):08x}"

    def record(self, client_bytes: int, residual: float = np.nan, rounds: int = 1) -> None:
        self.rounds, self.bytes = self.rounds + rounds, self.bytes + int(client_bytes)
        self._phases.append(self.phase)
        self._numbers.append((self.rounds, residual, int(client_bytes), self.wire_bytes))
        self.wire_bytes = 0
        if self.watcher:
            self.watcher(self.phase, self.rounds, residual)

    def table(self) -> pd.DataFrame:
        table = pd.DataFrame(self._numbers, columns=["round", "residual", "bytes", "wire_bytes"])
        table.insert(1, "phase", self._phases)
        return table.astype(dict.fromkeys(("round", "bytes", "wire_bytes"), "int64"))

    def save(self, name: str, content: Tree) -> None:
        if self.checkpoints.folder:
            own = {"phases": self._phases, "numbers": np.array(self._numbers), "curves": self.curves}
            self.checkpoints.save(name, {**content, "$history": own | {"totals": [self.rounds, self.bytes]}})

    def rewind_to(self, saved: Tree) -> Tree:
        """Take up the record where a checkpoint left it, and return the checkpoint's content."""
        own = saved.pop("$history")
        self._phases, self._numbers = own["phases"], list(map(tuple, own["numbers"].tolist()))
        self.curves, (self.rounds, self.bytes) = own["curves"], own["totals"]
        return saved
