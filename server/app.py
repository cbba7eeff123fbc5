"""The `ServerApp` that `flwr run` starts from this repository."""

from pathlib import Path

from fedgtv.apps import server_app_in

app = server_app_in(Path(__file__).parents[1])
