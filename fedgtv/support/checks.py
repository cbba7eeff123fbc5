"""Checks on what users set."""

import math
from collections.abc import Callable
from functools import wraps
from inspect import signature
from numbers import Integral, Real
from typing import Any, ParamSpec, TypeVar

from fedgtv.errors import InputError, unknown

P = ParamSpec("P")
T = TypeVar("T")


def number(name: str, value: Any, *, positive: bool = False, at_most: float = math.inf) -> float:
    """A finite number that is not negative."""
    is_number = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if not is_number or not 0 <= value <= at_most or (positive and value == 0):
        low = "above 0" if positive else "of at least 0"
        high = f" and at most {at_most:g}" if at_most < math.inf else ""
        raise InputError(f"{name} must be a finite number {low}{high}, not {value!r}")
    return float(value)


def whole(name: str, value: Any, at_least: int = 1) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < at_least:
        raise InputError(f"{name} must be a whole number of at least {at_least}, not {value!r}")
    return int(value)


def flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise InputError(f"{name} must be true or false, not {value!r}")
    return bool(value)


def refusing_unknown(kind: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Make a misspelt keyword an `InputError` with a suggestion. Editors still see the signature."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        known = signature(function).parameters

        @wraps(function)
        def checked(*arguments: P.args, **keywords: P.kwargs) -> T:
            for name in keywords.keys() - known.keys():
                raise unknown(kind, name, known)
            return function(*arguments, **keywords)

        return checked

    return decorate
