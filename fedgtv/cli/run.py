"""`fedgtv run`."""

import csv
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fedgtv.errors import InputError

DEMO = {"model": "softmax", "nodes": "each", "data": {"name": "rotated_digits"}}
TEST_SHARE = 0.2


def run(
    source: Annotated[
        Path | None,
        Argument(help="A scenario (.toml), a table, or a folder of tables. Without it, the demo."),
    ] = None,
    client: Annotated[str | None, Option(help="The column that names each row's client.")] = None,
    target: Annotated[str | None, Option(help="The column to predict.")] = None,
    features: Annotated[
        str | None, Option(help="Columns to predict from, as a,b,c. Default: all usable.")
    ] = None,
    group: Annotated[str | None, Option(help="The column of the clients' groups, for fair clusters.")] = None,
    task: Annotated[
        str | None, Option(help="regression or classification. Default: from the target.")
    ] = None,
    test_share: Annotated[
        float | None,
        Option(help=f"The share of a table's rows to hold out for the scores. Default: {TEST_SHARE}."),
    ] = None,
    time: Annotated[str | None, Option(help="Hold out each client's latest rows by this column.")] = None,
    categorical: Annotated[str | None, Option(help="Columns whose numbers are codes, as a,b.")] = None,
    missing: Annotated[list[str] | None, Option(help="A further mark of a missing cell; repeatable.")] = None,
    encoding: Annotated[str | None, Option(help="The table's encoding. By default it is detected.")] = None,
    changes: Annotated[
        list[str] | None, Option("--set", help="Set an option, as alpha=0.1 or data.noise=0.5; repeatable.")
    ] = None,
    out: Annotated[Path | None, Option(help="The run folder. Default: a new one under runs/.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on from the checkpoints in --out.")] = False,
    header: Annotated[bool, Option(help="Without a header, the columns are called 1, 2 and so on.")] = True,
) -> None:
    """Train on SOURCE and save the run.

    SOURCE is a scenario (.toml), or a table or folder of tables with --client and --target. Without it, the
    demo runs. Any other setting of a table is --set data.NAME=VALUE.
    """
    from fedgtv.api.simulation import run_scenario
    from fedgtv.cli.display import show_run
    from fedgtv.config.scenario import Scenario, changed, read_toml

    if resume and out is None:
        raise InputError("--resume needs --out, the folder to resume from")
    table: dict[str, Any] = DEMO
    folder = Path.cwd()
    if source is not None and (source / "scenario.toml").is_file() and target is None:
        raise InputError(f"{source} is a folder; to run its scenario, give {source / 'scenario.toml'}")
    if source is not None and ".toml" in map(str.lower, source.suffixes):
        table, folder = read_toml(source), source.parent
    elif source is not None:
        table = {"data": {"path": str(source), "test_share": TEST_SHARE}}
    names = features and [name.strip() for name in next(csv.reader([features], skipinitialspace=True))]
    columns = {"client": client, "target": target, "features": names, "group": group, "time": time}
    reading: dict[str, Any] = {"categorical": categorical, "missing": missing or None, "encoding": encoding}
    reading |= {} if header else {"header": False}
    for name, value in (columns | reading | {"task": task, "test_share": test_share}).items():
        if value is not None and source is None:
            raise InputError(f"--{name.replace('_', '-')} needs a table: fedgtv run table.csv ...")
        table = table if value is None else changed(table, f"data.{name}", value)
    scenario = Scenario.of(table, folder, changes or ())
    if "privacy" not in scenario.options:
        scenario.options.setdefault("baselines", "auto")
    out = out or new_folder(source.stem if source else "demo")
    try:
        finished = run_scenario(scenario, out, resume, progress=True)
    except KeyboardInterrupt:
        print(f"interrupted; to go on, repeat the command with --out {out} --resume", file=sys.stderr)
        sys.exit(130)
    show_run(finished.summary, out)


def new_folder(name: str) -> Path:
    folder, number = Path("runs", name), 1
    while folder.exists():
        folder = Path("runs", f"{name}-{(number := number + 1)}")
    return folder
