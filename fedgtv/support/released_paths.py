"""Import paths that an earlier release's manual, examples or pickles use, and the modules they now mean."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    "fedgtv.certification": "fedgtv.api.certification",
    "fedgtv.conditions": "fedgtv.config.conditions",
    "fedgtv.model_check": "fedgtv.api.model_check",
    "fedgtv.newcomers": "fedgtv.results.joining",
    "fedgtv.options": "fedgtv.config.options",
    "fedgtv.penalties": "fedgtv.solvers.penalties",
    "fedgtv.privacy": "fedgtv.config.privacy",
    "fedgtv.run": "fedgtv.results.run",
    "fedgtv.scenario": "fedgtv.config.scenario",
    "fedgtv.simulation": "fedgtv.api.simulation",
    "fedgtv.storage": "fedgtv.results.folder",
    "fedgtv.storage.claim": "fedgtv.results.folder.claim",
    "fedgtv.theory": "fedgtv.evaluation.theory",
}


class _Importer:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])


def install(attribute: Callable[[str], Any]) -> Callable[[str], Any]:
    """Let the old paths be imported, and return the package's `__getattr__` with them added."""
    sys.meta_path.insert(0, _Importer())
    return lambda name: import_module(f"fedgtv.{name}") if f"fedgtv.{name}" in MOVED else attribute(name)
