"""Running a study."""

import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from itertools import product
from os import PathLike
from pathlib import Path
from typing import Any

from joblib import cpu_count
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from fedgtv.config.scenario import read_toml
from fedgtv.errors import FedGTVWarning, InputError
from fedgtv.studies.cells import Outcome, reason, try_out
from fedgtv.studies.design import Design, labels
from fedgtv.studies.folder import claim, refuse_occupied, write_cell, write_study
from fedgtv.studies.study import Study
from fedgtv.studies.workers import run_cells
from fedgtv.support import checks


def sweep(
    file: str | PathLike[str] | None = None,
    *,
    out: str | PathLike[str] | None = None,
    workers: int | None = None,
    resume: bool = False,
    progress: bool = False,
    changes: Sequence[str] = (),
    **keys: Any,
) -> Study:
    """Run a scenario at every point of a grid, with every seed, and score every method.

    file: a study file. `keys` take the place of its keys, or of the whole file:
        data: a generator's name, a table of settings, a function that returns `FederatedData`, or the data.
        grid: lists of values by dotted option, as {"alpha": [0.1, 1], "data.noise": [0, 0.5]}.
        seeds: a count or a list. Each seeds both the data and the run.
        methods: "gtvmin" and names of baselines. title: for the report. And any option of `simulate`.
    changes: texts such as "data.noise=0.5", which change one setting of the scenario.
    out: a folder for the finished cells, the table, the figures and the report; `resume` goes on from it.
    workers: processes, by default one per core. With 1, everything runs in this process.
    """
    if not isinstance(file, str | PathLike | None):
        raise InputError(f"sweep takes a study file first, not a {type(file).__name__}; pass data as data=")
    if resume and out is None:
        raise InputError("resume needs `out`, the folder to resume from")
    workers = cpu_count() if workers is None else checks.whole("workers", workers)
    table, beside = ({}, Path.cwd()) if file is None else (read_toml(Path(file)), Path(file).parent)
    design, folder = Design.of(table | keys, beside, changes), None if out is None else Path(out)
    if folder:
        refuse_occupied(folder, resume)
    identity = design.describe() | {"data": _check(design)}
    held: AbstractContextManager[dict[int, Outcome]] = (
        claim(folder, identity, design.title, resume) if folder else nullcontext({})
    )
    with held as outcomes:
        _fill(outcomes, design, workers, folder, progress)
        study = Study(identity, design.title, outcomes)
        if folder:
            write_study(folder, study)
    if len(failed := study.failures):
        message = f"{len(failed):,} of {len(outcomes):,} cells failed, the first with: {failed['error'][0]}"
        warnings.warn(message, FedGTVWarning, stacklevel=2)
    return study


def _check(design: Design) -> list[str]:
    """Refuse a value of the grid that no point accepts, and return fingerprints of the data on the way.

    A combination that is refused, such as a solver with the wrong penalty, is only a failed cell.
    """
    accepted: set[tuple[int, int]] = set()
    refused: dict[tuple[int, int], str] = {}
    fingerprints: list[str] = []
    for point in design.points():
        if fingerprints and accepted.issuperset(enumerate(point)):
            continue
        try:
            fingerprints.append(try_out(design.scenario(point, design.seeds[0])))
        except InputError as error:
            refused = dict.fromkeys(enumerate(point or [0]), reason(error)) | refused
            continue
        except Exception as error:  # not a refusal, so the cell will meet it again and record it
            fingerprints.append(type(error).__name__)
        accepted.update(enumerate(point))
    if not fingerprints:
        raise InputError(refused[0, 0])
    for axis, at in sorted(refused.keys() - accepted if design.grid else ()):
        key, values = list(design.grid.items())[axis]
        raise InputError(f"with {key} = {labels(values)[at]}: {refused[axis, at]}")
    return fingerprints


def _fill(
    outcomes: dict[int, Outcome], design: Design, workers: int, folder: Path | None, shown: bool
) -> None:
    """Run the cells that have no outcome yet."""
    cells = list(product(design.points(), design.seeds))
    missing = [number for number in range(len(cells)) if number not in outcomes]
    scenarios = ((number, design.scenario(*cells[number])) for number in missing)
    console, columns = Console(stderr=True), (*Progress.get_default_columns(), MofNCompleteColumn())
    with (
        Progress(
            *columns, console=console, transient=True, disable=not (shown and console.is_interactive)
        ) as bar,
        closing(run_cells(scenarios, min(workers, len(missing)))) as finished,
    ):
        task, failed = bar.add_task("cells", total=len(cells), completed=len(outcomes)), 0
        for number, outcome in finished:
            outcomes[number] = outcome
            if folder:
                write_cell(folder, number, outcome)
            failed += bool(outcome.error)
            bar.update(task, advance=1, description=f"cells ({failed:,} failed)" if failed else "cells")
