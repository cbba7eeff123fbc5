"""`fedgtv new`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument

from fedgtv.errors import InputError

TEMPLATE = Path(__file__).with_name("template")
# Under their own names, these two would configure the tools that work on this package.
RENAMED = {"project.toml": "pyproject.toml", "gitignore": ".gitignore"}


def new(folder: Annotated[Path, Argument(help="A new or empty folder.")]) -> None:
    """Write a scenario, a custom model and a Flower app to edit."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise InputError(f"{folder} is not empty; choose another folder")
        for source in filter(Path.is_file, TEMPLATE.iterdir()):
            (folder / RENAMED.get(source.name, source.name)).write_bytes(source.read_bytes())
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None
    print(f"Wrote {folder}; its README.md says what to edit. Try it:\n")
    print(f"    cd {shlex.quote(str(folder))}\n    fedgtv run scenario.toml")
