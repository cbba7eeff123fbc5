"""The one `ClientApp` and the one `ServerApp`, whatever the runtime."""

import traceback
from collections.abc import Callable
from typing import Any

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid, ServerApp

from fedgtv.errors import InputError, RunError
from fedgtv.federation.grid import CoordinatorContext, NodeContext
from fedgtv.federation.messages import AFTER, BEFORE, RECORD, Payload, pack, unpack
from fedgtv.federation.node import Node, Request

Config = dict[str, Any]
NodeLoader = Callable[[Config, Config], tuple[Node, str]]
"""From the run config and the node config to a node in another process, and its data's fingerprint."""


def make_client_app(load_node: NodeLoader) -> ClientApp:
    """The Ray engine pickles the app with every message, so neither it nor `load_node` may hold a cache."""
    app = ClientApp()

    @app.train()
    def answer(message: Message, context: Context) -> Message:
        return _answer(message, context, load_node)

    return app


def make_server_app(run_scenario: Callable[[Grid, Config], None]) -> ServerApp:
    """`run_scenario(grid, run_config)` coordinates a run that `flwr run` started."""
    app = ServerApp()

    @app.main()
    def coordinate(grid: Grid, context: Context) -> None:
        if isinstance(context, CoordinatorContext):
            context.main(grid)
        else:
            run_scenario(grid, dict(context.run_config))

    return app


def _answer(message: Message, context: Context, load_node: NodeLoader) -> Message:
    request = unpack(message.content)
    if isinstance(context, NodeContext):
        return Message(pack(_perform(context.node, request)), reply_to=message)
    # What would stop a run in one process stops it here too.
    try:
        reply = _perform_afar(*load_node(context.run_config, context.node_config), request, context)
    except InputError as error:
        reply = {"refusal": str(error)}
    except RunError as error:
        reply = {"failure": str(error)}
    except Exception:
        reply = {"failure": f"a node raised an exception:\n{traceback.format_exc()}"}
    return Message(reply if isinstance(reply, Error) else pack(reply), reply_to=message)


def _perform_afar(node: Node, fingerprint: str, request: Payload, context: Context) -> Payload | Error:
    """Out here a node may wake in another process, so only `Context.state` lasts."""
    first = request["operation"] == "describe"
    if RECORD not in context.state:
        if not first:
            return Error(ErrorCode.NODE_UNAVAILABLE, "it was restarted, and has lost its state")
        node.saved = {}
    elif (state := unpack(context.state, writable=True))["fingerprint"] != fingerprint:
        return Error(ErrorCode.NODE_UNAVAILABLE, "its data changed during the run")
    else:
        node.saved = state["saved"]
    reply = _perform(node, request)
    context.state[RECORD] = pack({"fingerprint": fingerprint, "saved": node.saved})[RECORD]
    return reply | {"peers": context.node_config.get("num-partitions", 0)} if first else reply


def _perform(node: Node, payload: Payload) -> Payload:
    for earlier in payload.pop(BEFORE, ()):
        _perform(node, earlier)
    after = payload.pop(AFTER, {})
    reply = node.perform(Request.from_payload(payload))
    return (
        {**reply, AFTER: {name: _perform(node, later) for name, later in after.items()}} if after else reply
    )
