"""The Flower apps, for the `app.py` of a project that runs under `flwr run`."""

from fedgtv.api.flower_apps import client_app, client_app_in, server_app, server_app_in

__all__ = ["client_app", "client_app_in", "server_app", "server_app_in"]
