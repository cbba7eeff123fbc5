"""The two Flower apps that `flwr run` starts. Both read the scenario that pyproject.toml names."""

from pathlib import Path

from fedgtv.apps import client_app_in, server_app_in

client = client_app_in(Path(__file__).parent, mods=[])  # takes Flower's mods and your own
server = server_app_in(Path(__file__).parent)
