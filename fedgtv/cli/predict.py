"""`fedgtv predict`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def predict(
    folder: Annotated[Path, Argument(help="A run folder.")],
    table: Annotated[Path, Argument(help="New rows, with the client column and the features.")],
    trust: Annotated[
        bool, Option("--trust", help="Load a custom model, which runs code from the folder.")
    ] = False,
) -> None:
    """Print the table's rows with a prediction for each, as CSV."""
    from fedgtv.data.io.csv_text import write_csv
    from fedgtv.data.io.files import as_text, read_lines
    from fedgtv.results.run import load_run

    run, frame = load_run(folder, trust=trust), read_lines(table)
    predictions, rows, name = run.predict_table(frame), as_text(frame), "prediction"
    while name in rows:
        name += "_"
    write_csv(rows.assign(**{name: predictions}), sys.stdout)
