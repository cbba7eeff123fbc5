"""The one place that reads a table file."""

import re
import unicodedata
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile, ZipFile

import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from fedgtv.data.cells import decimal_marks, to_numbers, to_text
from fedgtv.data.io.delimited import SAMPLE_LINES, read_delimited
from fedgtv.data.io.headers import below_header, find_header
from fedgtv.data.limits import MAX_FILE_BYTES, MAX_WORKBOOK_BYTES, check_cells
from fedgtv.errors import InputError, some, unknown
from fedgtv.support import checks

__all__ = ["find_column", "read_frame", "to_numbers"]

File = str | PathLike[str]

DELIMITERS = "\t;|,"
WORKBOOKS = (".xlsx", ".xlsm")
PARQUET = (".parquet", ".pq")
UNSUPPORTED = (".xls", ".xlsb", ".ods", ".numbers", ".json", ".jsonl", ".zip", ".gz", ".bz2", ".xz")


def read_frame(path: File, **options: Any) -> pd.DataFrame:
    """Read a CSV, TSV, Excel or Parquet file as unpadded text, with "" for empty cells.

    `attrs["notes"]` says what was skipped; `attrs["decimal"]` tells `to_numbers` how the file writes numbers.
    The options are those of `read_lines`.
    """
    frame = read_lines(path, **options)
    if is_parquet(path):
        frame = as_text(frame)
        frame.attrs["decimal"] = "."
    return frame.reset_index(drop=True)


def as_text(frame: pd.DataFrame) -> pd.DataFrame:
    text = pd.DataFrame({name: to_text(cells) for name, cells in frame.items()}, index=frame.index)
    text.attrs = dict(frame.attrs)
    return text


def read_lines(
    path: File,
    *,
    sheet: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    header_line: int | None = None,
) -> pd.DataFrame:
    """Like `read_frame`, but indexed by line, for messages. A Parquet file's columns keep their types."""
    if delimiter not in (None, *DELIMITERS, " "):
        raise unknown("delimiter", delimiter, DELIMITERS + " ")
    if header_line is not None:
        checks.whole("header_line", header_line)
    cells = read_cells(path, sheet=sheet, encoding=encoding, delimiters=delimiter or DELIMITERS)
    if is_parquet(path):
        if header_line is not None:
            raise InputError(f"header_line does not apply to the Parquet file {path}")
        return cells
    return below_header(cells, find_header(cells) if header_line is None else header_line, Path(path).name)


def is_parquet(path: File) -> bool:
    return Path(path).suffix.lower() in PARQUET


def read_cells(
    path: File,
    *,
    sheet: str | None = None,
    encoding: str | None = None,
    delimiters: str = DELIMITERS,
    comments: bool = False,
) -> pd.DataFrame:
    """All of a file's cells, header and titles included. Only a Parquet file's columns are named."""
    path = Path(path).expanduser()
    suffix = path.suffix.lower()
    if suffix in UNSUPPORTED:
        raise InputError(f"cannot read the {suffix} file {path}; save it as .csv, .xlsx or .parquet")
    if sheet is not None and suffix not in WORKBOOKS:
        raise InputError(f"sheet applies to Excel files, not to {path}")
    if (encoding is not None or len(delimiters) == 1) and suffix in WORKBOOKS + PARQUET:
        raise InputError(f"encoding and delimiter apply to text files, not to {path}")
    try:
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise InputError(f"{path} has {size:,} bytes; the limit is {MAX_FILE_BYTES:,}")
        if suffix in PARQUET:
            return _read_parquet(path)
        cells = (
            _read_workbook(path, sheet)
            if suffix in WORKBOOKS
            else read_delimited(path, delimiters, encoding, comments)
        )
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    cells = as_text(cells)
    delimiter = cells.attrs.pop("delimiter", None)
    if delimiter is not None:
        marks = decimal_marks(cells.iloc[:SAMPLE_LINES])
        if marks == {"."} or (marks == {","} and delimiter != ","):
            cells.attrs["decimal"] = marks.pop()
        elif delimiter == ";" or marks == {","}:  # 1.234 may well be a thousand here
            cells.attrs["decimal"] = None
    return cells


def _read_workbook(path: Path, sheet: str | None) -> pd.DataFrame:
    try:
        with ZipFile(path) as archive:
            size = sum(entry.file_size for entry in archive.infolist())
        if size > MAX_WORKBOOK_BYTES:
            raise InputError(f"{path} unzips to {size:,} bytes; the limit is {MAX_WORKBOOK_BYTES:,}")
        with pd.ExcelFile(path, engine="openpyxl") as book:
            if sheet is not None and sheet not in book.sheet_names:
                raise unknown("sheet", sheet, book.sheet_names)
            names = (
                [sheet]
                if sheet
                else [tab.title for tab in book.book.worksheets if tab.sheet_state == "visible"]
            )
            sheets = pd.read_excel(book, names, header=None, dtype=object, na_filter=False)
    except (BadZipFile, KeyError, ParseError):
        raise InputError(
            f"{path} is not an Excel workbook, or is damaged or protected by a password"
        ) from None
    filled = [name for name, cells in sheets.items() if cells.size]
    tables = [name for name in filled if min(sheets[name].shape) > 1] or filled
    if len(tables) != 1:
        raise InputError(
            f"{path} has the sheets {some(tables)}; set sheet to one" if tables else f"{path} is empty"
        )
    cells = sheets[tables[0]].map(_spelt)
    cells.index = pd.RangeIndex(1, len(cells) + 1, name="line")
    cells.attrs["notes"] = [f"Read the sheet {tables[0]!r} of {path.name}."] if len(filled) > 1 else []
    return cells


def _spelt(value: object) -> str:
    """A workbook cell as text. The number 1.234 gains a zero, so that nobody takes it for a thousand."""
    text = "" if pd.isna(value) else unicodedata.normalize("NFC", str(value))
    return f"{text}0" if isinstance(value, float) and re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", text) else text


def _read_parquet(path: Path) -> pd.DataFrame:
    try:
        shape = pyarrow.parquet.read_metadata(path)
        check_cells(shape.num_rows, shape.num_columns, str(path))
        frame = pd.read_parquet(path, dtype_backend="numpy_nullable")
    except pa.ArrowException as error:
        raise InputError(f"{path} is not a readable Parquet file: {str(error).splitlines()[0]}") from None
    named = [name for name in frame.index.names if name is not None and name not in frame]
    frame = frame.reset_index(named) if named else frame
    frame.attrs = {"notes": []}
    return frame.set_axis(pd.RangeIndex(1, len(frame) + 1, name="line")).rename(columns=str)


def name_key(name: object) -> str:
    """What is left of a column's name without case, padding and the choice of space or underscore."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).casefold().replace("_", " ").split())


def find_column(frame: pd.DataFrame | Iterable[str], name: str, kind: str = "column") -> str:
    """The frame's own spelling of the column `name`, which may be padded or differently cased."""
    columns = list(frame)
    matches = [column for column in columns if column == name]
    matches = matches or [column for column in columns if name_key(column) == name_key(name)]
    if not matches:
        raise unknown(kind, name, columns)
    if len(matches) > 1:
        raise InputError(f"{len(matches)} columns are called {name!r}; rename all but one")
    return matches[0]
