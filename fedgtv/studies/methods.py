"""The methods of a study: their names in its results, and the settings that its grid varies."""

import dataclasses
from collections import Counter
from collections.abc import Mapping
from typing import Any

from fedgtv.config.descriptions import describe_value
from fedgtv.errors import InputError
from fedgtv.methods.choice import as_method, given_settings, method_name, with_settings


def labelled(methods: Any) -> dict[str, Any]:
    """Each method as it was given, by its name. Namesakes are told apart by their settings."""
    specs = methods.split(",") if isinstance(methods, str) else methods
    specs = [specs] if isinstance(specs, Mapping) or hasattr(specs, "fit") else specs
    if not isinstance(specs, list | tuple) or not specs:
        raise InputError(f'methods must be a list of names, such as ["gtvmin", "local"], not {methods!r}')
    specs = [spec.strip() if isinstance(spec, str) else spec for spec in specs]
    names = [method_name(spec, as_method(spec)) for spec in specs]
    uses, named = Counter(names), {}
    for name, spec in zip(names, specs, strict=True):
        if uses[name] > 1 and (settings := _settings(spec)):
            name = f"{name}({', '.join(f'{key}={value}' for key, value in settings.items())})"
        if name in named:
            raise InputError(f"methods lists {name!r} twice; if they differ, give one a `label` or a `name`")
        named[name] = spec
    return named


def are_plain(methods: dict[str, Any]) -> bool:
    """Whether their names say all about them."""
    return all(isinstance(spec, str) and ":" not in spec for spec in methods.values())


def with_setting(methods: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    """Set `key` in each method that has such a setting."""
    having = {name: spec for name, spec in methods.items() if hasattr(as_method(spec), key)}
    if not having:
        raise InputError(f"the grid varies method.{key}, but none of the methods has that setting")
    return methods | {name: _changed(spec, {key: value}) for name, spec in having.items()}


def _changed(spec: Any, setting: dict[str, Any]) -> Any:
    if isinstance(spec, str | Mapping):
        return {**({"name": spec} if isinstance(spec, str) else spec), **setting}
    method: Any = as_method(spec)
    return (
        dataclasses.replace(method, **setting)  # type: ignore[type-var]
        if dataclasses.is_dataclass(method)
        else with_settings(method, setting)
    )


def _settings(spec: Any) -> dict[str, Any]:
    if isinstance(spec, Mapping):
        return {key: value for key, value in describe_value(spec).items() if key not in ("name", "label")}
    return {} if isinstance(spec, str | type) else given_settings(spec)
