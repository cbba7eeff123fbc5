"""Federated methods, and all that is needed to write one. docs/methods.md shows how."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
