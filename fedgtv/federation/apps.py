"""The one `ClientApp` and the one `ServerApp`, whatever the runtime."""

import traceback
from collections.abc import Callable
from functools import cache
from typing import Any

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from fedgtv.errors import InputError
from fedgtv.federation import operations, steps  # noqa: F401  (importing them registers the operations)
from fedgtv.federation.grid import LocalContext
from fedgtv.federation.messages import RECORD, Payload, pack, unpack
from fedgtv.federation.node import OPERATIONS, Node, Scope

Config = dict[str, Any]


def make_client_app(load_node: Callable[[Config, Config], Node]) -> ClientApp:
    """`load_node(run_config, node_config)` builds a node that lives outside the coordinator's process."""
    app = ClientApp()

    @cache
    def cached_node(run_id: int, run_config: tuple[Any, ...], node_config: tuple[Any, ...]) -> Node:
        return load_node(dict(run_config), dict(node_config))

    @app.train()
    def answer(message: Message, context: Context) -> Message:
        request = unpack(message.content)
        if isinstance(context, LocalContext):
            return Message(pack(_perform(context.resident, request)), reply_to=message)
        # Out here a node may wake in another process, so only `Context.state` lasts.
        try:
            node = cached_node(
                context.run_id, tuple(context.run_config.items()), tuple(context.node_config.items())
            )
            node.saved = unpack(context.state) if RECORD in context.state else {}
            node.saved["state"] = {name: array.copy() for name, array in node.saved.get("state", {}).items()}
            reply = _perform(node, request)
            context.state[RECORD] = pack(node.saved)[RECORD]
        except InputError as error:
            reply = {"refusal": str(error)}
        except Exception:
            reply = {"failure": traceback.format_exc()}
        return Message(pack(reply), reply_to=message)

    return app


def make_server_app(run_scenario: Callable[[Grid, Config], None]) -> ServerApp:
    """`run_scenario(grid, run_config)` coordinates a run that `flwr run` started."""
    app = ServerApp()

    @app.main()
    def coordinate(grid: Grid, context: Context) -> None:
        if isinstance(context, LocalContext):
            context.resident(grid)
        else:
            run_scenario(grid, dict(context.run_config))

    return app


def _perform(node: Node, request: Payload) -> Payload:
    name = request.pop("operation")
    if "scope" in request:
        request["scope"] = Scope(**request["scope"])
    return OPERATIONS[name](node, **request)
