"""The errors and warnings that fedgtv raises on purpose."""

from collections.abc import Iterable
from difflib import get_close_matches

LISTED_NAMES = 12


class InputError(ValueError):
    """Bad input. The message is one line that names the cause."""


class RunError(RuntimeError):
    """A run that started and could not go on."""


class Divergence(RunError):
    """Training ran away. Tuning takes it for a bad setting, and goes on."""


class FedGTVWarning(UserWarning):
    """Something about the input or the result that the user should know."""


def some(names: Iterable[object]) -> str:
    """List the first few names, for a message."""
    names = list(names)
    listed = ", ".join(repr(str(name)) for name in names[:LISTED_NAMES])
    return listed if len(names) <= LISTED_NAMES else f"{listed} and {len(names) - LISTED_NAMES} more"


def unknown(kind: str, name: object, known: Iterable[object]) -> InputError:
    """The error for a name that is not among `known`, with a suggestion where one is close."""
    spellings = {str(option).casefold(): str(option) for option in known}
    close = get_close_matches(str(name).casefold(), spellings, n=1)
    hint = f"did you mean {spellings[close[0]]!r}?" if close else f"choose from {some(spellings.values())}"
    return InputError(f"unknown {kind} {name!r}; {hint}")
