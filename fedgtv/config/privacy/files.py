"""Split a private table's file into cells, with nothing guessed from the lines below its header."""

import csv
import io
import unicodedata

import pandas as pd

from fedgtv.data.io.csv_text import unescape
from fedgtv.data.io.files import DELIMITERS, WORKBOOKS, check_delimiter, is_typed, read_cells, read_lines
from fedgtv.data.io.sources import File, Source
from fedgtv.errors import InputError
from fedgtv.support import checks


def read_plainly(
    path: File,
    *,
    sheet: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    header_line: int | None = None,
    header: bool = True,
) -> pd.DataFrame:
    """Every filled line below the header is a row, since one cell could make a row look like a footnote."""
    if is_typed(path):
        return read_lines(
            path, sheet=sheet, encoding=encoding, delimiter=delimiter, header_line=header_line, header=header
        )
    check_delimiter(delimiter)
    source, line = Source(path), 1 if header_line is None else checks.whole("header_line", header_line)
    if not checks.flag("header", header) and header_line is not None:
        raise InputError("header_line does not apply to a file without a header")
    if sheet is not None or source.suffix in WORKBOOKS:
        cells = read_cells(path, sheet=sheet, encoding=encoding, delimiters=delimiter or DELIMITERS).loc[
            line:
        ]
    elif header or delimiter:
        cells = _split(source, encoding or "utf-8", delimiter, line).apply(unescape)
    else:
        raise InputError("privacy cannot take the delimiter from the rows of a file without a header; set it")
    if cells.empty or not any(names := [name.strip() for name in cells.iloc[0]]):
        raise InputError(f"line {line} of {source} is empty; set header_line")
    names = [(name or f"Unnamed: {at}") if header else str(at + 1) for at, name in enumerate(names)]
    rows = cells.iloc[int(header) :].set_axis(names, axis=1)
    rows = rows[(rows != "").any(axis=1)]
    rows.attrs = {"notes": []}
    return rows


def _split(path: Source, encoding: str, delimiter: str | None, header_line: int) -> pd.DataFrame:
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


def _text(source: Source, encoding: str) -> str:
    source.check()
    try:
        text = source.read_bytes().decode(encoding, "replace")
    except LookupError:
        raise InputError(f"unknown encoding {encoding!r}") from None
    return unicodedata.normalize("NFC", text.lstrip("\ufeff"))
