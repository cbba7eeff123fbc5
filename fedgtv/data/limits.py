"""The sizes past which input is refused. docs/data.md lists them."""

from fedgtv.errors import InputError

MAX_FILE_BYTES = 2 * 10**9
MAX_WORKBOOK_BYTES = 10**9  # unzipped
MAX_COLUMNS = 20_000
MAX_CELLS = 10**9
MAX_CATEGORIES = 1_000
MAX_CLASSES = 50_000
MAX_MAGNITUDE = 1e100  # so that sums of squares stay finite


def check_cells(n_rows: int, width: int, what: str) -> None:
    if int(n_rows) * int(width) > MAX_CELLS:
        raise InputError(
            f"{what} would hold {n_rows:,} rows of {width:,} values; the limit is {MAX_CELLS:,} values"
        )
