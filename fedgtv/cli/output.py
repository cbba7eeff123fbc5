"""A command's table of results, on standard output or in a file."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedgtv.errors import InputError


def check_out(out: Path | None, inputs: list[Path | None]) -> None:
    """Refuse a bad --out before the work starts."""
    if out is None:
        return
    if out.is_dir() or not out.parent.is_dir():
        raise InputError(f"cannot write {out}: name a file in a folder that exists")
    if out.resolve() in [path.resolve() for path in inputs if path]:
        raise InputError(f"--out would overwrite the input {out}")


def write_table(frame: Any, out: Path | None) -> None:
    from fedgtv.data.io.csv_text import write_csv

    try:
        write_csv(frame, out or sys.stdout)
        sys.stdout.flush()
    except UnicodeEncodeError as error:
        raise InputError(f"the output's encoding, {error.encoding}, lacks some letters; use --out") from None
    except OSError as error:
        if out is None:
            with suppress(OSError):  # or Python would try again at exit, and print that failure too
                sys.stdout.close()
        raise InputError(f"cannot write {out or 'the output'}: {error.strerror}") from None
