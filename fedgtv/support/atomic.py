"""Safe writing: files that are whole or unchanged, and folders with one writer at a time."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fedgtv.errors import InputError, RunError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `path` once it is complete."""
    partial = path.with_name(f".partial-{path.name}")
    try:
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    except OSError as error:
        raise RunError(
            f"cannot write {path}: {error.strerror or error}; what was saved before is intact"
        ) from error
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def locked(folder: Path, refuse_occupied: Callable[[], None]) -> Iterator[None]:
    """Be the only writer of a folder, unless `refuse_occupied` raises."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        refuse_occupied()  # before the lock, which is a file too
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"another run is writing to {folder}") from None
    except OSError as error:
        raise InputError(f"cannot use {folder} as the output folder: {error.strerror}") from None
    with lock:
        refuse_occupied()
        yield
