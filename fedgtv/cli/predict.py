"""`fedgtv predict`."""

import warnings
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedgtv.cli.output import check_out, write_table


def predict(
    folder: Annotated[Path, Argument(help="A run folder.")],
    table: Annotated[Path, Argument(help="New rows, with the client column and the features.")],
    trust: Annotated[
        bool, Option("--trust", help="Load a custom model, which runs code from the folder.")
    ] = False,
    out: Annotated[Path | None, Option(help="Write the CSV here, not to standard output.")] = None,
    header: Annotated[bool, Option(help="Without a header, the columns are called 1, 2 and so on.")] = True,
    sheet: Annotated[str | None, Option(help="The sheet of an Excel file.")] = None,
    encoding: Annotated[str | None, Option(help="Of a text file. By default it is detected.")] = None,
    delimiter: Annotated[str | None, Option(help="Of a text file. By default it is detected.")] = None,
) -> None:
    """Print the table's rows with a prediction for each, as CSV."""
    from fedgtv.data.io.files import as_text, read_lines
    from fedgtv.errors import FedGTVWarning
    from fedgtv.results.run import load_run

    check_out(out, [table])
    run = load_run(folder, trust=trust)
    frame = read_lines(table, sheet=sheet, encoding=encoding, delimiter=delimiter, header=header)
    for note in frame.attrs["notes"]:
        warnings.warn(note, FedGTVWarning, stacklevel=1)
    predictions, rows, name = run.predict_table(frame), as_text(frame), "prediction"
    while name in rows:
        name += "_"
    write_table(rows.assign(**{name: predictions}), out)
