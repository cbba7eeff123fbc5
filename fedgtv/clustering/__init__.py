"""Fair spectral clustering: an embedding that is fair by constraint, rounded to balanced clusters."""

import lazy_loader

# Loaded on first use, so that a process that needs only a small module of this package skips scikit-learn.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
