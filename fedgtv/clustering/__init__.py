"""Fair spectral clustering: an embedding that is fair by constraint, rounded to balanced clusters."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedgtv.clustering.embedding import fair_embedding
    from fedgtv.clustering.estimator import FairSpectralClustering

__all__ = ["FairSpectralClustering", "fair_embedding"]

# Loaded on first use, so that a process that needs only a small module of this package skips scikit-learn.
_MODULES = {"FairSpectralClustering": "estimator", "fair_embedding": "embedding"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
