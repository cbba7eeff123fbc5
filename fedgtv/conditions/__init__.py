"""Simulated network conditions: absent, slow and lying clients, and lossy or narrow links."""

from fedgtv.conditions.settings import Conditions

__all__ = ["Conditions"]
