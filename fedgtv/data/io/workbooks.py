"""The cells of an Excel workbook."""

import re
import unicodedata
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

import pandas as pd

from fedgtv.data.io.sources import Source, check_unzipped
from fedgtv.data.limits import MAX_WORKBOOK_BYTES
from fedgtv.errors import InputError, some, unknown

WORKBOOKS = (".xlsx", ".xlsm")


def read_workbook(source: Source, sheet: str | None) -> pd.DataFrame:
    """The named sheet, or else the one visible sheet with a table, as text."""
    file = source.for_library()
    try:
        check_unzipped(file, source, MAX_WORKBOOK_BYTES)
        with pd.ExcelFile(file, engine="openpyxl") as book:
            if sheet is not None and sheet not in book.sheet_names:
                raise unknown("sheet", sheet, book.sheet_names)
            names = (
                [sheet]
                if sheet
                else [tab.title for tab in book.book.worksheets if tab.sheet_state == "visible"]
            )
            sheets = pd.read_excel(book, names, header=None, dtype=object, na_filter=False)
    except OSError as error:
        raise InputError(f"cannot read {source}: {error.strerror or error}") from None
    except (BadZipFile, KeyError, ParseError):
        raise InputError(
            f"{source} is not an Excel workbook, or is damaged or protected by a password"
        ) from None
    filled = [name for name, cells in sheets.items() if cells.size]
    tables = [name for name in filled if min(sheets[name].shape) > 1] or filled
    if len(tables) != 1:
        raise InputError(
            f"{source} has the sheets {some(tables)}; set sheet to one" if tables else f"{source} is empty"
        )
    cells = sheets[tables[0]].map(_spelt)
    cells.index = pd.RangeIndex(1, len(cells) + 1, name="line")
    cells.attrs["notes"] = [f"Read the sheet {tables[0]!r} of {source.name}."] if len(filled) > 1 else []
    return cells


def _spelt(value: object) -> str:
    """A workbook cell as text. The number 1.234 gains a zero, so that nobody takes it for a thousand."""
    text = "" if pd.isna(value) else unicodedata.normalize("NFC", str(value))
    return f"{text}0" if isinstance(value, float) and re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", text) else text
