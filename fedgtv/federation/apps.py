"""The one `ClientApp` and the one `ServerApp`, whatever the runtime."""

import traceback
from collections.abc import Callable
from functools import cache
from typing import Any

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid, ServerApp

from fedgtv.errors import InputError, RunError
from fedgtv.federation import operations, steps  # noqa: F401  (importing them registers the operations)
from fedgtv.federation.grid import LocalContext
from fedgtv.federation.messages import AFTER, BEFORE, RECORD, Payload, pack, unpack
from fedgtv.federation.node import OPERATIONS, Node, Scope

Config = dict[str, Any]


def make_client_app(load_node: Callable[[Config, Config], Node]) -> ClientApp:
    """`load_node(run_config, node_config)` builds a node that lives outside the coordinator's process."""
    app = ClientApp()

    @cache
    def cached_node(run_config: tuple[Any, ...], node_config: tuple[Any, ...], run: int) -> tuple[Node, str]:
        node = load_node(dict(run_config), dict(node_config))
        return node, node.source.fingerprint()

    def answer_afar(request: Payload, context: Context) -> Payload | Error:
        """Out here a node may wake in another process, so only `Context.state` lasts."""
        node, fingerprint = cached_node(
            tuple(context.run_config.items()), tuple(context.node_config.items()), context.run_id
        )
        if request["operation"] == "describe":
            node.saved = {}
        elif RECORD not in context.state:
            return Error(ErrorCode.NODE_UNAVAILABLE, "it was restarted, and has lost its state")
        elif (state := unpack(context.state, writable=True))["fingerprint"] != fingerprint:
            return Error(ErrorCode.NODE_UNAVAILABLE, "its data changed during the run")
        else:
            node.saved = state["saved"]
        reply = _perform(node, request)
        if request["operation"] == "describe":
            reply["peers"] = context.node_config.get("num-partitions", 0)
        context.state[RECORD] = pack({"fingerprint": fingerprint, "saved": node.saved})[RECORD]
        return reply

    @app.train()
    def answer(message: Message, context: Context) -> Message:
        request = unpack(message.content)
        if isinstance(context, LocalContext):
            return Message(pack(_perform(context.resident, request)), reply_to=message)
        # What would stop a run in one process stops it here too.
        try:
            reply = answer_afar(request, context)
        except InputError as error:
            reply = {"refusal": str(error)}
        except RunError as error:
            reply = {"failure": str(error)}
        except Exception:
            reply = {"failure": f"a node raised an exception:\n{traceback.format_exc()}"}
        return Message(reply if isinstance(reply, Error) else pack(reply), reply_to=message)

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
    for earlier in request.pop(BEFORE, ()):
        _perform(node, earlier)
    name, after = request.pop("operation"), request.pop(AFTER, ())
    if "scope" in request:
        request["scope"] = Scope(**request["scope"])
    reply = OPERATIONS[name](node, **request)
    return {**reply, AFTER: {later: OPERATIONS[later](node) for later in after}} if after else reply
