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
MAY_CHANGE = ("max_rounds", "tol", "timeout", "checkpoint_seconds")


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


def open_checkpoints(folder: Path, data: str, options: dict[str, Any], contents: dict[str, str]) -> Path:
    """The folder for checkpoints, after making sure that any in it belong to this data and these options.

    data, contents: digests of the data, and of the files and code behind each option.
    """
    path = folder / CHECKPOINTS / IDENTITY
    options = {key: value for key, value in options.items() if key not in MAY_CHANGE}
    text = json.dumps(
        {"format_version": FORMAT_VERSION, "data": data, "options": options, "contents": contents}
    )
    if path.exists() and (_has_progress(folder) or (folder / SUMMARY).exists()):
        try:
            change = _change(json.loads(path.read_bytes()), json.loads(text))
        except (KeyError, TypeError, UnicodeError, json.JSONDecodeError):
            change = f"{path} is damaged"
        if change:
            raise InputError(f"cannot resume {folder}: {change}")
    else:
        with replacing(path) as partial:
            path.parent.mkdir(exist_ok=True)
            partial.write_text(text, "utf-8")
    return path.parent


def _change(before: dict[str, Any], now: dict[str, Any]) -> str | None:
    def differing(part: str) -> list[str]:
        old, new = before[part], now[part]
        return sorted(key for key in old | new if old.get(key) != new.get(key))

    if before["format_version"] > FORMAT_VERSION:
        return "a newer fedgtv wrote it"
    if before["data"] != now["data"]:
        return "the data have changed"
    if names := differing("options"):
        return f"{some(names)} changed; only {', '.join(MAY_CHANGE)} may"
    if names := differing("contents"):
        return f"the file or code behind {some(names)} has changed"
    return None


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
