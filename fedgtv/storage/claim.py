"""Who may write into a folder: one run at a time, and never over another run's files."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fedgtv.atomic import replacing
from fedgtv.errors import InputError, some
from fedgtv.storage import FORMAT_VERSION, SUMMARY
from fedgtv.storage.writing import FILES

CHECKPOINTS = "checkpoints"
IDENTITY = "identity.json"
MAY_CHANGE = ("max_rounds", "tol")


@contextmanager
def claim(folder: Path, resume: bool = False) -> Iterator[None]:
    """Hold the folder's lock. Without `resume`, refuse a folder that holds a run, even an unfinished one."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _refuse_occupied(folder, resume)  # before the lock, which is a file too
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"another run is writing to {folder}") from None
    except OSError as error:
        raise InputError(f"cannot use {folder} as the output folder: {error.strerror}") from None
    with lock:
        _refuse_occupied(folder, resume)
        yield


def open_checkpoints(folder: Path, fingerprint: str, options: dict[str, Any]) -> Path:
    """The folder for checkpoints, after making sure that any in it belong to this data and these options."""
    checkpoints = folder / CHECKPOINTS
    checkpoints.mkdir(exist_ok=True)
    options = {key: value for key, value in options.items() if key not in MAY_CHANGE}
    identity = json.loads(
        json.dumps({"format_version": FORMAT_VERSION, "data": fingerprint, "options": options})
    )
    if (checkpoints / IDENTITY).exists() and (_has_progress(folder) or (folder / SUMMARY).exists()):
        before = json.loads((checkpoints / IDENTITY).read_bytes())
        if before["format_version"] > FORMAT_VERSION:
            raise InputError(f"cannot resume {folder}: a newer fedgtv wrote it")
        if before["data"] != fingerprint:
            raise InputError(f"cannot resume {folder}: the data have changed")
        old, new = before["options"], identity["options"]
        if differing := sorted(key for key in old | new if old.get(key) != new.get(key)):
            raise InputError(
                f"cannot resume {folder}: {some(differing)} changed; only max_rounds and tol may"
            )
    with replacing(checkpoints / IDENTITY) as path:
        path.write_text(json.dumps(identity), "utf-8")
    return checkpoints


def drop_checkpoints(folder: Path) -> None:
    """Keep only the identity, by which `resume` knows the finished run."""
    for path in (folder / CHECKPOINTS).glob("*.npz"):
        path.unlink()


def forget_if_unstarted(folder: Path) -> None:
    if not (_has_progress(folder) or any((folder / name).exists() for name in FILES)):
        shutil.rmtree(folder / CHECKPOINTS, ignore_errors=True)


def _has_progress(folder: Path) -> bool:
    return any((folder / CHECKPOINTS).glob("[!.]*.npz"))


def _refuse_occupied(folder: Path, resume: bool) -> None:
    ours = (folder / CHECKPOINTS / IDENTITY).exists()
    if resume and ours:
        return
    if (folder / SUMMARY).exists():
        raise InputError(f"{folder} already holds a run; choose another folder")
    if ours and _has_progress(folder):
        raise InputError(f"{folder} holds an unfinished run; resume it, or choose another folder")
    if taken := [
        name for name in (*FILES, *[CHECKPOINTS] * _has_progress(folder)) if (folder / name).exists()
    ]:
        raise InputError(
            f"{folder} already holds {some(taken)}, which a run would overwrite; choose another folder"
        )
