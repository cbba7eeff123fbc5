"""Child processes that are ended together with everything that they have started."""

import subprocess
import time
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import psutil

PAUSE = 0.2


class Family:
    """A process and its descendants, which are remembered because Flower and Ray detach theirs."""

    def __init__(self, command: list[Any], log: Path | None, **options: Any) -> None:
        """Output goes to `log`, or without one to the terminal."""
        self.log = log
        with log.open("wb") if log else nullcontext() as output:
            # In a session of its own, so that Ctrl-C reaches only the launcher.
            self.head = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                **options,
            )
        self.members = {psutil.Process(self.head.pid)}

    def output(self) -> str:
        return self.log.read_text("utf-8", "replace") if self.log else ""

    def track(self) -> None:
        """Note the new descendants and forget the dead."""
        self.members = set(filter(_is_alive, self.members))
        pending = set(self.members)
        for member in sorted(self.members, key=psutil.Process.create_time):
            if member in pending:
                with suppress(psutil.NoSuchProcess):
                    descendants = set(member.children(recursive=True))
                    self.members |= descendants
                    pending -= descendants

    def kill(self) -> None:
        """Freeze all first, so that none starts another unseen. psutil guards against reused ids."""
        frozen: set[psutil.Process] = set()
        while fresh := self.members - frozen:
            for member in fresh:
                with suppress(psutil.NoSuchProcess):
                    member.suspend()
            frozen |= fresh
            self.track()
        for member in frozen:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        self.head.wait()
        while any(map(_is_alive, frozen)):
            time.sleep(PAUSE)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
