"""Split a text file into cells."""

import csv
import io
import re
import unicodedata
from pathlib import Path
from statistics import mode

import charset_normalizer
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from fedgtv.data.limits import MAX_COLUMNS
from fedgtv.errors import InputError

ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_32", "cp1252"]
SAMPLE_BYTES = 2**20
SAMPLE_LINES = 200


def read_delimited(path: Path, delimiters: str, encoding: str | None) -> pd.DataFrame:
    """Every record as a row of text, indexed by its line. `attrs` holds the delimiter and the encoding."""
    content, encoding = _as_utf8(path, encoding)
    head = content[:SAMPLE_BYTES].decode(errors="ignore")
    sample = io.StringIO(head, newline=None).readlines()[:SAMPLE_LINES]
    try:
        delimiter = _choose_delimiter(sample, delimiters)
        if delimiter == " ":
            content = re.sub(rb"(?m)^ +| +(?= )", b"", content)
        cells = _split(content, delimiter, _width(sample, delimiter), path)
    except (csv.Error, pa.ArrowInvalid) as error:
        raise InputError(f"{path} is not a well-formed table; look for an unclosed quote ({error})") from None
    cells.attrs |= {"delimiter": delimiter, "encoding": encoding}
    return cells


def _choose_delimiter(sample: list[str], delimiters: str) -> str:
    """The mark that splits the most lines; `csv.Sniffer` is misled by titles and decimal commas.

    Cells often hold commas and spaces, so the earlier mark wins a tie, and a space must win by far.
    """

    def score(mark: str) -> float:
        return sum(len(row) > 1 for row in csv.reader(sample, delimiter=mark)) / (3 if mark == " " else 1)

    return max(delimiters, key=score)


def _width(sample: list[str], delimiter: str) -> int:
    """The cells in the first line that has at least the commonest number: the header, not a title."""
    widths = [len(row) for row in csv.reader(sample, delimiter=delimiter) if row]
    usual = mode([width for width in widths if width > 1] or widths or [0])
    return next((width for width in widths if width >= usual), 0)


def _as_utf8(path: Path, encoding: str | None) -> tuple[bytes, str]:
    # Left to choose among all code pages, the detector takes short Western files for Baltic or Asian ones.
    candidates = [encoding] if encoding else ENCODINGS
    match = charset_normalizer.from_path(path, cp_isolation=candidates, threshold=10).best()
    if match is None:
        expected = encoding or "UTF-8, UTF-16 or Windows-1252"
        raise InputError(f"{path} is not text in {expected}; set encoding, or save it as CSV UTF-8")
    if "\0" in str(match):
        raise InputError(f"{path} holds NUL bytes, so it is binary or damaged; save it as CSV UTF-8")
    return unicodedata.normalize("NFC", str(match).lstrip("\ufeff")).encode(), match.encoding


def _split(content: bytes, delimiter: str, width: int, path: Path) -> pd.DataFrame:
    if width == 0:
        raise InputError(f"{path} is empty")
    if width > MAX_COLUMNS:
        raise InputError(f"{path} has {width:,} columns; the limit is {MAX_COLUMNS:,}")
    uneven: dict[int, str] = {}

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        uneven[row.number] = row.text
        return "skip"

    names = [str(position) for position in range(width)]
    table = pyarrow.csv.read_csv(
        pa.BufferReader(content),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=2**24),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
    )
    cells = table.to_pandas()
    lines = pd.RangeIndex(1, len(cells) + len(uneven) + 1)
    cells.index = lines.delete([record - 1 for record in uneven]) if uneven else lines
    first_full = min(cells.index[(cells["0"] != "") | (cells[names[-1]] != "")][:1], default=0)
    short = [
        record
        for record, text in uneven.items()
        if record > first_full and 0 < text.count(delimiter) < width - 1
    ]
    if b'"' in content:
        lines = _first_lines(content, delimiter, lines, path)
    if uneven:
        rows = [
            _padded(text, delimiter, width, f"line {lines[at - 1]} of {path}") for at, text in uneven.items()
        ]
        cells = pd.concat([cells, pd.DataFrame(rows, list(uneven), names, dtype="str")]).sort_index()
    cells = cells.set_axis(lines.rename("line"))
    if short:
        cells.attrs["notes"] = [
            f"Filled up {len(short):,} short lines of {path.name} with empty cells, first line {lines[short[0] - 1]}."
        ]
    return cells


def _padded(text: str, delimiter: str, width: int, place: str) -> list[str]:
    row = next(csv.reader([text], delimiter=delimiter), [])
    if "".join(row[width:]).strip():
        raise InputError(f"{place} has {len(row)} cells, not {width}; quote cells that hold {delimiter!r}")
    return row[:width] + [""] * (width - len(row))


def _first_lines(content: bytes, delimiter: str, records: pd.Index, path: Path) -> pd.Index:
    """The line on which each record starts. Arrow lets a stray quote swallow lines; this refuses that."""
    if content.count(b"\n") + (not content.endswith(b"\n")) == len(records):
        return records
    reader = csv.reader(
        io.TextIOWrapper(io.BytesIO(content), "utf-8", newline=""), delimiter=delimiter, strict=True
    )
    starts = [1]
    try:
        for _ in reader:
            starts.append(reader.line_num + 1)
    except csv.Error:
        raise InputError(
            f"line {starts[-1]} of {path} has a quote that is not closed at the end of its cell"
        ) from None
    return pd.Index(starts[:-1])
