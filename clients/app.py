"""The `ClientApp` that `flwr run` starts from this repository."""

from pathlib import Path

from fedgtv.apps import client_app_in

app = client_app_in(Path(__file__).parents[1])
