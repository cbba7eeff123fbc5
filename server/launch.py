"""Run a scenario on a private Flower federation on this machine: `python -m server.launch --help`."""

import signal
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from fedgtv.errors import InputError, RunError
from server.loopback import REPOSITORY, loopback, ray_flags

NODES = 3


def launch(
    scenario: Annotated[Path, Argument(exists=True, dir_okay=False, help="The scenario file.")],
    out: Annotated[Path, Option(help="The run folder.")],
    nodes: Annotated[
        int | None, Option(min=1, help=f"How many nodes share out the scenario's data. [default: {NODES}]")
    ] = None,
    data: Annotated[
        list[Path] | None, Option(exists=True, help="One SuperNode's own table or folder; repeat for each.")
    ] = None,
    ray: Annotated[bool, Option("--ray", help="Use Flower's Ray engine in place of SuperNodes.")] = False,
    resume: Annotated[bool, Option("--resume", help="Go on from the checkpoints in --out.")] = False,
) -> None:
    """Start a SuperLink and SuperNodes on 127.0.0.1, run the scenario, and stop them all."""
    if data and (ray or nodes):
        raise InputError("--data gives each SuperNode its own rows; it goes with neither --ray nor --nodes")
    _check(scenario, out, resume)
    count = len(data) if data else nodes or NODES
    config = {
        "scenario": str(scenario.resolve()),
        "out": str(out.resolve()),
        "nodes": count,
        "resume": resume,
    }
    with loopback() as flower:
        if ray:
            flower.start_ray_engine()
            flower.run(REPOSITORY, config, *ray_flags(count))
            return
        flower.start_superlink()
        for index in range(count):
            own = {"data": str(data[index].resolve())} if data else {"num-partitions": count}
            flower.start_supernode({"partition-id": index, **own})
        flower.run(REPOSITORY, config)


def _check(path: Path, out: Path, resume: bool) -> None:
    """Refuse bad options and an occupied folder before anything is started."""
    from fedgtv.options import Options, Plan
    from fedgtv.scenario import Scenario
    from fedgtv.storage.claim import claim

    scenario = Scenario.read(path)
    with scenario.importing():
        Plan(Options.of(scenario.options))
    with claim(out, resume):
        pass


def main() -> None:
    """Bad input exits with 2, a failed run with 1, and an interrupted one with 128 plus the signal."""

    def leave(number: int, frame: object) -> None:
        for ending in endings:
            signal.signal(ending, signal.SIG_IGN)  # a second signal must not cut the clean-up short
        print("interrupted; to go on, repeat the command with --resume", file=sys.stderr)
        sys.exit(128 + number)

    for ending in (endings := (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)):
        signal.signal(ending, leave)
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command()(launch)
    try:
        app(prog_name="python -m server.launch")
    except (InputError, RunError) as error:
        print("error:", error, file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)


if __name__ == "__main__":
    main()
