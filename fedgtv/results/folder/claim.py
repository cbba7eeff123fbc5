"""Who may write into a folder: one run at a time, and never over another run's files."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from fedgtv.errors import InputError, some
from fedgtv.results.folder import FORMAT_VERSION, SUMMARY
from fedgtv.results.folder.writing import FILES
from fedgtv.support.atomic import locked, replacing

CHECKPOINTS = "checkpoints"
IDENTITY = "identity.json"
MAY_CHANGE = ("max_rounds", "tol", "timeout", "checkpoint_seconds", "callbacks")
ADDED_OPTIONS = {"method": "gtvmin", "penalty_weights": "auto", "client_weights": "auto"}  # since version 1
Table = dict[str, Any]


def claim(folder: Path, resume: bool = False) -> AbstractContextManager[None]:
    """Hold the folder's lock. Without `resume`, refuse a folder that holds a run, even an unfinished one."""
    return locked(folder, lambda: _refuse_occupied(folder, resume))


@contextmanager
def checkpoints_for(folder: Path, data: str, identify: Callable[[], tuple[Table, Table]]) -> Iterator[Path]:
    """The folder for checkpoints, after making sure that any in it belong to this data and these options.

    `data` is a digest. `identify` gives the options, and digests of the files and code behind them.
    """

    def identity() -> Table:
        options, contents = identify()
        options, contents = (
            {k: v for k, v in part.items() if k not in MAY_CHANGE} for part in (options, contents)
        )
        return json.loads(json.dumps({"options": options, "contents": contents}))

    path, at_start = folder / CHECKPOINTS / IDENTITY, identity()
    record = {"format_version": FORMAT_VERSION, "data": data, **at_start}
    if path.exists() and (_has_progress(folder) or (folder / SUMMARY).exists()):
        record = _accepted(path, record)
    else:
        write_identity(path, record)
    try:
        yield path.parent
    except Exception:
        if not (_has_progress(folder) or any((folder / name).exists() for name in FILES)):
            shutil.rmtree(path.parent, ignore_errors=True)
        raise
    finally:
        # What a model does to itself in a run, such as counting its calls, is no change of the scenario.
        if path.exists() and (at_end := identity()) != at_start:
            write_identity(path, record | {"afterwards": at_end})


def write_identity(path: Path, record: Table) -> None:
    with replacing(path) as partial:
        path.parent.mkdir(exist_ok=True)
        partial.write_text(json.dumps(record), "utf-8")


def _accepted(path: Path, now: Table) -> Table:
    """The stored identity, unless it is another run's."""
    try:
        before = json.loads(path.read_bytes())
        change = _change(before | before.get("afterwards", {}), now) and _change(before, now)
    except (AttributeError, KeyError, TypeError, ValueError):
        change = f"{path} is damaged"
    if change:
        raise InputError(f"cannot resume {path.parents[1]}: {change}")
    return before


def _change(before: Table, now: Table) -> str | None:
    def differing(part: str) -> list[str]:
        old, new = before[part], now[part]
        if before["format_version"] == 1 or "notes" in before:  # a migrated one has notes
            new = _as_in_version_1(old, new)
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


def _as_in_version_1(old: Table, new: Table) -> Table:
    """The `new` options, or digests, as version 1 would have recorded them if they mean what `old` did."""
    new = {k: v for k, v in new.items() if ADDED_OPTIONS.get(k, ()) != v and not k.startswith("tensors in")}
    if isinstance(old.get("clustering"), str):  # its digest covers a later setting; its table says as much
        new["clustering"] = old["clustering"]
    model = old.get("model")
    if isinstance(model, dict) and model.get("local_steps") == 5 and isinstance(new.get("model"), dict):
        new["model"] = {"local_steps": 5} | new["model"]  # the default then, which is now left unset
    return new


def drop_checkpoints(folder: Path) -> None:
    """Keep only the identity, by which `resume` knows the finished run."""
    for path in (folder / CHECKPOINTS).glob("*.npz"):
        path.unlink()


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
