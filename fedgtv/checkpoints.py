"""Named snapshots of a run in progress."""

import time
from pathlib import Path
from typing import Any

import numpy as np

from fedgtv import packing
from fedgtv.atomic import replacing

WORK_PER_SAVE = 10  # work this many times as long as the last save took before saving again


class Checkpoints:
    """Without a folder, nothing is kept and nothing is ever due."""

    def __init__(self, folder: Path | None = None, seconds: float = 0.0) -> None:
        self.folder, self.seconds = folder, seconds
        self._next = time.monotonic() + seconds

    @property
    def due(self) -> bool:
        return self.folder is not None and time.monotonic() >= self._next

    def save(self, name: str, tree: Any) -> None:
        if self.folder is None:
            return
        began = time.monotonic()
        text, arrays = packing.split(tree)
        with replacing(self.folder / f"{name}.npz") as path:
            np.savez(path, np.frombuffer(text.encode(), np.uint8), *map(np.ravel, arrays))
        now = time.monotonic()
        self._next = now + (self.seconds and max(self.seconds, WORK_PER_SAVE * (now - began)))

    def load(self, name: str) -> Any:
        if self.folder is None or not (self.folder / f"{name}.npz").exists():
            return None
        with np.load(self.folder / f"{name}.npz") as stored:
            text, *arrays = stored.values()
        return packing.join(text.tobytes().decode(), arrays)

    def drop(self, name: str) -> None:
        if self.folder is not None:
            (self.folder / f"{name}.npz").unlink(missing_ok=True)
