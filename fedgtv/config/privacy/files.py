"""Split a private table's file into cells, with nothing guessed from the lines below its header."""

import csv
import io
import unicodedata
from pathlib import Path

import pandas as pd

from fedgtv.data.io.files import DELIMITERS, WORKBOOKS, File, is_parquet, read_cells, read_lines
from fedgtv.data.limits import MAX_FILE_BYTES
from fedgtv.errors import InputError, unknown
from fedgtv.support import checks


def read_plainly(
    path: File,
    *,
    sheet: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    header_line: int | None = None,
) -> pd.DataFrame:
    """Every filled line below the header is a row, since one cell could make a row look like a footnote."""
    path = Path(path).expanduser()
    if is_parquet(path):
        return read_lines(path, sheet=sheet, encoding=encoding, delimiter=delimiter, header_line=header_line)
    if delimiter not in (None, *DELIMITERS, " "):
        raise unknown("delimiter", delimiter, DELIMITERS + " ")
    line = 1 if header_line is None else checks.whole("header_line", header_line)
    if sheet is not None or path.suffix.lower() in WORKBOOKS:
        cells = read_cells(path, sheet=sheet, encoding=encoding, delimiters=delimiter or DELIMITERS).loc[
            line:
        ]
    else:
        cells = _split(path, encoding or "utf-8", delimiter, line)
    if cells.empty or not any(header := [name.strip() for name in cells.iloc[0]]):
        raise InputError(f"{path} has no header on line {line}; set header_line")
    rows = cells.iloc[1:].set_axis([name or f"Unnamed: {at}" for at, name in enumerate(header)], axis=1)
    rows = rows[(rows != "").any(axis=1)]
    rows.attrs = {"notes": []}
    return rows


def _split(path: Path, encoding: str, delimiter: str | None, header_line: int) -> pd.DataFrame:
    """The header and the records below it, indexed by the line on which each ends."""
    lines = io.StringIO(_text(path, encoding), newline="").readlines()[header_line - 1 :]
    if not lines:
        return pd.DataFrame()
    if "\0" in lines[0] or "\ufffd" in lines[0]:
        raise InputError(
            f"{path} is not {encoding} text; set encoding, or save it as .csv, .xlsx or .parquet"
        )
    delimiter = delimiter or max(reversed(DELIMITERS), key=lines[0].count)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        records = [(header_line - 1 + reader.line_num, record) for record in reader]
    except csv.Error as error:
        raise InputError(
            f"line {header_line - 1 + reader.line_num} of {path} is malformed: {error}"
        ) from None
    width = len(records[0][1])
    for line, record in records:
        if "".join(record[width:]).strip():
            raise InputError(
                f"line {line} of {path} has {len(record)} cells, but the header on line {header_line} has "
                f"{width}; quote cells that hold {delimiter!r}, or set header_line"
            )
        record[:] = record[:width] + [""] * (width - len(record))
    numbers, rows = zip(*records, strict=True)
    return pd.DataFrame(rows, pd.Index(numbers, name="line"), dtype="str")


def _text(path: Path, encoding: str) -> str:
    try:
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise InputError(f"{path} has {size:,} bytes; the limit is {MAX_FILE_BYTES:,}")
        text = path.read_bytes().decode(encoding, "replace")
    except (OSError, LookupError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    return unicodedata.normalize("NFC", text.lstrip("\ufeff"))
