"""CSV files in which users' text stays text when a spreadsheet opens them."""

import csv
from os import PathLike
from typing import IO

import pandas as pd

# A spreadsheet takes a cell that starts like this for a formula. An apostrophe in front prevents that, so
# text that starts with an apostrophe gets one too: removing one is then an exact inverse.
_RISKY = "\\s*[-=+@\uff1d\uff0b\uff0d\uff20]|['\t\r\n]"
_NEGATIVE_NUMBER = r"-(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"


def write_csv(frame: pd.DataFrame, path_or_stream: str | PathLike[str] | IO[str]) -> None:
    """Write the frame as UTF-8, without its index."""
    header = _escape(pd.Series(frame.columns, dtype=object))
    columns = [cells if cells.dtype.kind in "biufM" else _escape(cells) for _, cells in frame.items()]
    # Minimal quoting covers only commas, quotes and newlines, but other locales split at semicolons and tabs.
    texts = [header, *(cells for cells in columns if cells.dtype == "str")]
    quoting = (
        csv.QUOTE_NONNUMERIC
        if any(text.str.contains("[;\t\r]").any() for text in texts)
        else csv.QUOTE_MINIMAL
    )
    safe = pd.DataFrame({at: cells.array for at, cells in enumerate(columns)})
    safe.to_csv(path_or_stream, header=header.tolist(), index=False, lineterminator="\n", quoting=quoting)


def read_csv(path: str | PathLike[str] | IO[str]) -> pd.DataFrame:
    """Read what `write_csv` wrote, with every column as text."""
    cells = pd.read_csv(path, header=None, dtype="str", na_filter=False, skip_blank_lines=False)
    cells = cells.apply(lambda column: column.str.removeprefix("'"))
    return cells.iloc[1:].set_axis(cells.iloc[0].tolist(), axis=1).reset_index(drop=True)


def unescape(cells: pd.Series) -> pd.Series:
    """Remove the apostrophes that `write_csv` adds, and no others."""
    if not cells.str.startswith("'").any():
        return cells
    return cells.mask(cells.str.match(f"'(?:{_RISKY})"), cells.str.removeprefix("'"))


def _escape(cells: pd.Series) -> pd.Series:
    text = cells.astype("str").fillna("")
    return text.mask(text.str.match(f"(?:{_RISKY})") & ~text.str.fullmatch(_NEGATIVE_NUMBER), "'" + text)
