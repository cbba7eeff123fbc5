"""Simulated clustered federated learning on Flower."""

from importlib import import_module
from typing import Any

# Names load on first use, so that `fedgtv --help` imports no numerical library.
_HOMES = {
    "FederatedData": "fedgtv.data",
    "read_table": "fedgtv.data",
    "FairSpectralClustering": "fedgtv.clustering",
    "fair_embedding": "fedgtv.clustering",
    "InputError": "fedgtv.errors",
    "RunError": "fedgtv.errors",
    "FedGTVWarning": "fedgtv.errors",
    "simulate": "fedgtv.api.simulation",
    "Run": "fedgtv.results.run",
    "load_run": "fedgtv.results.run",
    "sweep": "fedgtv.studies",
    "load_study": "fedgtv.studies",
    "certify": "fedgtv.api.certification",
    "check_model": "fedgtv.api.model_check",
}
_SUBPACKAGES = ("clustering", "datasets", "graphs", "models", "plots", "solvers")
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    if name in _SUBPACKAGES:
        return import_module(f"fedgtv.{name}")
    raise AttributeError(f"module 'fedgtv' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*_HOMES, *_SUBPACKAGES]
