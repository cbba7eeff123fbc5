"""Simulated network conditions: absent, slow and lying clients, and lossy or narrow links."""
