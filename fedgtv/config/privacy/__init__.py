"""The `privacy` option, its budget, and what it covers."""

from fedgtv.config.privacy.settings import Privacy

__all__ = ["Privacy"]
