"""`fedgtv sweep`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from fedgtv.cli.run import new_folder
from fedgtv.errors import InputError, RunError

if TYPE_CHECKING:
    from fedgtv.studies import Study

LISTED_ROWS = 40


def sweep(
    study: Annotated[Path, Argument(help="A study file: a scenario with a [grid], seeds and methods.")],
    out: Annotated[Path | None, Option(help="The study's folder. Default: a new one under runs/.")] = None,
    workers: Annotated[int | None, Option(help="Processes to run cells in. Default: one per core.")] = None,
    seeds: Annotated[int | None, Option(help="How many seeds, in place of the file's.")] = None,
    methods: Annotated[str | None, Option(help="Methods, as gtvmin,ifca, in place of the file's.")] = None,
    against: Annotated[str | None, Option(help="The method to test against. Default: the first.")] = None,
    figures: Annotated[str | None, Option(help="The figures' format: pdf or svg.")] = None,
    ray: Annotated[bool, Option("--ray", help="Run cells on Ray: at RAY_ADDRESS, or else locally.")] = False,
    ray_address: Annotated[str | None, Option(help="Run cells on the Ray cluster at this address.")] = None,
    changes: Annotated[
        list[str] | None, Option("--set", help="Set an option, as alpha=0.1 or data.noise=0.5; repeatable.")
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Run the cells that --out lacks, or that failed.")
    ] = False,
) -> None:
    """Run a scenario over a grid of options, and save tables, figures and a report."""
    from fedgtv import studies

    if resume and out is None:
        raise InputError("--resume needs --out, the folder to resume from")
    out = out or new_folder(study.stem)
    given: dict[str, Any] = {"seeds": seeds, "methods": methods, "changes": changes}
    given |= {"against": against, "figures": figures, "ray": ray if ray_address is None else ray_address}
    given = {key: value for key, value in given.items() if value is not None}
    try:
        finished = studies.sweep(study, out=out, workers=workers, resume=resume, progress=True, **given)
    except KeyboardInterrupt:
        print(f"interrupted; to go on, repeat the command with --out {out} --resume", file=sys.stderr)
        sys.exit(130)
    if (finished.table["error"] != "").all():
        raise RunError(f"every cell failed; {out / 'results.csv'} has the reasons")
    _show(finished, out)


def _show(study: "Study", folder: Path) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    from fedgtv.report.wording import counted, number

    means, keys = study.overview().drop(columns="worst_decile", errors="ignore"), [*study.grid, "method"]
    measures = [Column(study.measure(name).label, justify="right") for name in means.columns[len(keys) :]]
    compact: dict[str, Any] = {"box": box.SIMPLE_HEAD, "padding": (0, 1, 0, 0), "show_edge": False}
    table = Table(*(Column(key, overflow="fold", min_width=len(key)) for key in keys), *measures, **compact)
    for row in means.head(LISTED_ROWS).itertuples(index=False):
        table.add_row(*map(str, row[: len(keys)]), *map(number, row[len(keys) :]))
    console = Console(markup=False, highlight=False, emoji=False)  # users' names stay text
    more = f"; the first {LISTED_ROWS} of {len(means):,} rows" * (len(means) > LISTED_ROWS)
    console.print(f"Means over {counted(len(study.seeds), 'seed')}{more}", table)
    console.print(f"Saved in {folder}; open {folder / 'report.html'}", soft_wrap=True)
