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
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'fedgtv' has no attribute {name!r}")
