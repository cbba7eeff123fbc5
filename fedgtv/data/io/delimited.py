"""Split a text file into cells."""

import csv
import io
import re
import unicodedata
from pathlib import Path
from statistics import mode

import chardet
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from fedgtv.data.io.csv_text import unescape
from fedgtv.data.io.sources import Source, refuse_misnamed
from fedgtv.data.limits import MAX_COLUMNS
from fedgtv.errors import InputError

UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32")
# Among all code pages, a short Western file would often pass for a Central European or Baltic one.
ENCODINGS = (*UNICODE, "cp1252", "cp1251", "cp932", "cp949", "gb18030")
DECIMAL_FREE = "\t;|"  # the delimiters that no number holds
SAMPLE_BYTES = 2**20
SAMPLE_LINES = 200
SNIFFED_CHARACTERS = 6_000
# A line that starts with "# " or "% ". Without the space, "#7" may be an id.
COMMENT = rb"[#%](?<![^\r\n].)[#%]*(?:[ \t][^\r\n]*|(?![^\r\n]))"


def read_delimited(source: Source, delimiters: str, encoding: str | None, comments: bool) -> pd.DataFrame:
    """Every record as a row of text, indexed by its line. `attrs` holds the delimiter and notes."""
    notes: list[str] = []
    path = source.path
    content = read_text(path, notes, encoding).encode()
    guessed = ["encoding"] if notes else []  # only a code page gets a note
    if comments:
        content = re.sub(COMMENT, b"", content)
    try:
        delimiter = delimiters if len(delimiters) == 1 else _sniff(_sample(content), delimiters, source)
        content = _unpadded(content, delimiter.encode())
        if _lacks_title_for_row_names(_sample(content), delimiter, quoted_only=comments):
            content = b'""' + delimiter.encode() + content
            notes.append(f"The header of {source.name} is one cell short, so its lines start with row names.")
        cells = _split(content, delimiter, _width(_sample(content), delimiter), path, notes)
    except (csv.Error, pa.ArrowInvalid) as error:
        raise InputError(f"{path} is not a well-formed table; look for an unclosed quote ({error})") from None
    if b"'" in content:
        cells = cells.apply(unescape)
    cells.attrs = {"delimiter": delimiter, "notes": notes, "guessed": guessed}
    return cells


def _sample(content: bytes) -> list[str]:
    head = content[:SAMPLE_BYTES].decode(errors="ignore")
    return io.StringIO(head, newline=None).readlines()[:SAMPLE_LINES]


def _unpadded(content: bytes, delimiter: bytes) -> bytes:
    """Drop the spaces that would make empty cells, or hide a cell's opening quote from Arrow."""
    if delimiter == b" ":
        return re.sub(rb"(?m)^ +| +(?=[ \r]|$)", b"", content)
    if delimiter + b' "' not in content:
        return content
    return re.sub(rb'(?m)[%b] +(?="(?:[^"]|"[%b\r]|"$))' % (delimiter, delimiter), delimiter, content)


def _sniff(sample: list[str], delimiters: str, source: Source) -> str:
    from clevercsv import Sniffer  # slow to import, and data from arrays do without

    text = "".join(sample)[:SNIFFED_CHARACTERS]
    if source.suffix != ".csv" and not set(text) & set(DECIMAL_FREE) and _split_by_spaces(sample):
        return " "
    dialect = Sniffer().sniff(text, list(delimiters))
    if dialect is None:
        raise InputError(f"cannot tell what separates the cells of {source}; save it with commas or tabs")
    return str(dialect.delimiter or delimiters[0])  # a single column has none


def _split_by_spaces(sample: list[str]) -> bool:
    """Whether spaces cut most lines, and the first without a comma, into the same number of cells."""
    lines = [line.strip() for line in sample if line.strip()]
    rows = list(csv.reader(lines, delimiter=" ", skipinitialspace=True))
    if (
        len(rows) < 2
        or "," in lines[0]
        or any(re.search(r"\D,|,\D", line) for line in lines if '"' not in line)
    ):
        return False
    usual = mode(len(row) for row in rows)
    header_fits = len(rows[0]) >= usual or (len(rows[0]) == usual - 1 and (usual > 2 or '"' in lines[0]))
    return usual > 1 and header_fits and sum(len(row) == usual for row in rows[1:]) >= 0.7 * (len(rows) - 1)


def _lacks_title_for_row_names(sample: list[str], delimiter: str, quoted_only: bool) -> bool:
    """Whether this is what R's write.table writes: every line but the header starts with its row's name.

    In an edge list, such lines could as well end in a weight, so there R's quotes must show it.
    """
    header, *rows = list(csv.reader(sample, delimiter=delimiter)) or [[]]
    rows = [row for row in rows[: SAMPLE_LINES - 2] if row]  # the sample's last line may be cut short
    if not rows or not header or not all(header) or any(len(row) != len(header) + 1 for row in rows):
        return False
    if len({row[0] for row in rows}) < len(rows) or not any(row[-1].strip() for row in rows):
        return False
    if sample[0].startswith('"') and sample[1].startswith('"'):
        return True
    # With commas, the further cell may be the decimals of a number. A lone cell may be a title.
    decimals = delimiter == "," and all(row[-1].isdigit() for row in rows)
    return not quoted_only and not decimals and len(header) > 1


def _width(sample: list[str], delimiter: str) -> int:
    """The cells in the first line that has at least the commonest number: the header, not a title."""
    widths = [len(row) for row in csv.reader(sample, delimiter=delimiter) if row]
    usual = mode([width for width in widths if width > 1] or widths or [0])
    return next((width for width in widths if width >= usual), 0)


def read_text(path: Path, notes: list[str], stated: str | None = None) -> str:
    """The file's text in the `stated` encoding, or in a detected one; a code page gets a note."""
    raw = Source(path).read_bytes()
    refuse_misnamed(raw, path)
    encoding = stated or chardet.detect(raw, max_bytes=len(raw) + 1, include_encodings=ENCODINGS)["encoding"]
    if encoding is None:
        raise InputError(f"{path} is not text in a usual encoding; set encoding, or save it as UTF-8")
    try:
        text = raw.decode(str(encoding))
    except (UnicodeError, LookupError) as error:
        raise InputError(f"cannot read {path} as {encoding} ({error}); set encoding") from None
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes, so it is binary or damaged; save it as UTF-8")
    if not stated and encoding.lower() not in UNICODE:
        notes.append(f"Read {path.name} as {encoding}; set encoding if its letters look wrong.")
    return unicodedata.normalize("NFC", text.lstrip("\ufeff"))


def _split(content: bytes, delimiter: str, width: int, path: Path, notes: list[str]) -> pd.DataFrame:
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
    if short:
        notes.append(
            f"Filled up {len(short):,} short lines of {path.name} with empty cells, "
            f"first line {lines[short[0] - 1]}."
        )
    return cells.set_axis(lines.rename("line"))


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
