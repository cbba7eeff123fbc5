"""Options that take a built-in name, a table of settings, `module:attribute` or an object."""

import dataclasses
import inspect
from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

from fedgtv.errors import InputError, unknown


def resolve(kind: str, spec: Any, built_in: Mapping[str, Any]) -> Any:
    """Turn "name", {"name": ..., setting: ...} or "module:attribute" into an object; objects pass through."""
    if isinstance(spec, Mapping):
        settings = dict(spec)
        if "name" not in settings:
            example = next(iter(built_in), "module:attribute")
            raise InputError(f"the {kind} table needs a `name`, such as {example!r}")
        return construct(kind, _look_up(kind, str(settings.pop("name")), built_in), settings)
    if isinstance(spec, list | tuple) and any(isinstance(item, str) for item in spec):
        raise InputError(f"a run takes one {kind}, not a list; a sweep compares several")
    found = _look_up(kind, spec, built_in) if isinstance(spec, str) else spec
    return construct(kind, found, {}) if isinstance(found, type) else found


def construct(kind: str, factory: Any, settings: Mapping[str, Any]) -> Any:
    """Call `factory` with the user's settings, naming one that is misspelt or missing."""
    if not callable(factory):
        if settings:
            raise InputError(f"this {kind} is a ready object and takes no settings")
        return factory
    signature = inspect.signature(factory)
    # Scenario files put their keys in lower case.
    spelt = {name.casefold(): name for name in signature.parameters} | {n: n for n in signature.parameters}
    settings = {spelt.get(key, key): value for key, value in settings.items()}
    if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        for key in settings.keys() - signature.parameters.keys():
            raise unknown(f"{kind} setting", key, signature.parameters)
    try:
        signature.bind(**settings)
    except TypeError as error:
        raise InputError(f"{kind}: {error}") from None
    return factory(**settings)


def describe(value: Any, built_in: Mapping[str, Any]) -> dict[str, Any] | None:
    """The table that `resolve` turns back into `value`, or None where it holds the user's own objects."""
    name = next((name for name, kind in built_in.items() if type(value) is kind), None)
    if name is None or not dataclasses.is_dataclass(value):
        return None
    settings = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
    settings = {key: setting for key, setting in settings.items() if setting is not None}
    return {"name": name, **settings} if _is_plain(list(settings.values())) else None


def _is_plain(value: Any) -> bool:
    return (
        all(map(_is_plain, value))
        if isinstance(value, list | tuple)
        else isinstance(value, str | int | float)
    )


def _look_up(kind: str, name: str, built_in: Mapping[str, Any]) -> Any:
    if ":" in name:
        try:
            return resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(f"cannot load the {kind} {name!r}: {error}") from error
    key = name.strip().casefold().replace("-", "_")
    if key not in built_in:
        raise unknown(kind, name, built_in)
    return resolve_name(built_in[key]) if isinstance(built_in[key], str) else built_in[key]
