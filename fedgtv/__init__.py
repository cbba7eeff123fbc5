"""Simulated clustered federated learning on Flower."""

import lazy_loader

from fedgtv.support import released_paths

# Names load on first use, so that `fedgtv --help` imports no numerical library. __init__.pyi lists them.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__getattr__ = released_paths.install(__getattr__)
