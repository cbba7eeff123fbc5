"""Federated data from a file, or from one file per client."""

from collections.abc import Callable, Sequence
from functools import partial
from inspect import signature
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from fedgtv.data.federated import FederatedData
from fedgtv.data.ids import check_distinct
from fedgtv.data.io.files import PARQUET, WORKBOOKS, File, name_key, read_lines
from fedgtv.data.limits import MAX_FILE_BYTES
from fedgtv.data.tables import Names
from fedgtv.errors import InputError, some, unknown

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *WORKBOOKS, *PARQUET)


def read_table(
    path: File | Sequence[File],
    client: str | None = None,
    target: str | None = None,
    features: Names | None = None,
    group: str | None = None,
    *,
    sheet: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    header_line: int | None = None,
    **options: Any,
) -> FederatedData:
    """Read a CSV, TSV, Excel or Parquet file, or a folder or list of them.

    Without `client`, each file of a folder or list is one client, named after the file. `sheet`, `encoding`,
    `delimiter` and `header_line` override what is detected. Other options are `FederatedData.from_frame`'s.
    """
    known = signature(FederatedData.from_frame).parameters.keys() - {"df"}
    for name in options.keys() - known:
        raise unknown("table option", name, sorted([*known, "sheet", "encoding", "delimiter", "header_line"]))
    read = partial(read_lines, sheet=sheet, encoding=encoding, delimiter=delimiter, header_line=header_line)
    if target is None:
        raise InputError("set target to the column to predict")
    frame, client = read_rows(path, client, read, options.get("attributes"))
    return FederatedData.from_frame(frame, client, target, features, group, **options)


def read_rows(
    path: File | Sequence[File], client: str | None, read: Callable[[File], pd.DataFrame], attributes: object
) -> tuple[pd.DataFrame, str]:
    """All rows of the file or files, each read by `read`, and the name of the column of clients."""
    if isinstance(path, str | PathLike) and not Path(path).expanduser().is_dir():
        frame = read(path)
        if client is None:
            raise InputError(f"set client to the column that names each row's client, one of {some(frame)}")
    else:
        files, notes = _list_files(path, attributes)
        frames = [read(file) for file in files]
        frame = _join(files, frames, notes)
        if client is None:
            client = "client"
            _name_clients_after(files, frames, frame, client)
    return frame, client


def _list_files(source: File | Sequence[File], attributes: object) -> tuple[list[Path], list[str]]:
    notes = []
    if isinstance(source, str | PathLike):
        # Hidden files and Excel's lock files are not the user's, and a table of attributes is not a client.
        entries = sorted(entry for entry in Path(source).expanduser().iterdir() if entry.name[0] not in ".~")
        if isinstance(attributes, str | PathLike):
            entries = [entry for entry in entries if entry.resolve() != Path(attributes).resolve()]
        files = [entry for entry in entries if entry.suffix.lower() in TABLE_SUFFIXES and entry.is_file()]
        if skipped := sorted({entry.name for entry in entries} - {file.name for file in files}):
            notes.append(f"Skipped {some(skipped)}: not a table file.")
    else:
        files = [Path(file) for file in source]
    if not files:
        raise InputError(f"{source} holds no file that ends in {some(TABLE_SUFFIXES)}")
    if (size := sum(file.stat().st_size for file in files if file.exists())) > MAX_FILE_BYTES:
        raise InputError(f"the files have {size:,} bytes together; the limit is {MAX_FILE_BYTES:,}")
    return files, notes


def _join(files: list[Path], frames: list[pd.DataFrame], notes: list[str]) -> pd.DataFrame:
    """Stack the files' rows under the first file's column names."""
    spelling = {name_key(name): name for name in frames[0]}
    renamed = []
    for file, frame in zip(files, frames, strict=True):
        names = [name if name in frames[0] else spelling.get(name_key(name), name) for name in frame]
        if sorted(names) != sorted(frames[0]):
            differing = sorted(set(names) ^ set(frames[0])) or names
            raise InputError(f"{file.name} and {files[0].name} differ in the columns {some(differing)}")
        renamed.append(frame.set_axis(names, axis=1))
        notes += frame.attrs["notes"]
    joined = pd.concat(renamed, keys=[file.name for file in files], names=["file", "line"])
    joined.attrs = {
        "notes": notes if len(notes) <= 10 else [*notes[:9], f"And {len(notes) - 9:,} more like these."]
    }
    joined.attrs["guessed"] = sorted({name for frame in frames for name in frame.attrs.get("guessed", ())})
    if marks := {frame.attrs["decimal"] for frame in frames if "decimal" in frame.attrs}:
        shown = marks - {None}
        joined.attrs["decimal"] = shown.pop() if len(shown) == 1 else None
    return joined


def _name_clients_after(
    files: list[Path], frames: list[pd.DataFrame], joined: pd.DataFrame, column: str
) -> None:
    ids = check_distinct([file.stem for file in files], "file")
    owners = ids.repeat([len(frame) for frame in frames])
    for name in [name for name in joined if name_key(name) == column]:
        if (joined.pop(name).to_numpy() != owners).any():
            raise InputError(
                f"the files have a column {name!r} that differs from their names; set client to it"
            )
    joined[column] = owners
    joined.attrs["client_ids"] = ids.tolist()
