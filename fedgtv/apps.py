"""The Flower apps of every runtime, and how they find a scenario and its data under `flwr run`."""

from pathlib import Path
from typing import Any

import numpy as np

from fedgtv.checkpoints import Checkpoints
from fedgtv.conducting import conduct
from fedgtv.federation.apps import Config, make_client_app, make_server_app
from fedgtv.federation.coordinator import Federation
from fedgtv.federation.ledger import Ledger
from fedgtv.federation.node import Node
from fedgtv.options import Options, Plan
from fedgtv.scenario import Scenario


def _load_node(run_config: Config, node_config: Config) -> Node:
    scenario = Scenario.read(run_config["scenario"])
    with scenario.importing():
        plan = Plan(Options.of(scenario.options))
    data, index = scenario.load_data(), int(node_config["partition-id"])
    return Node(
        plan,
        data,
        index,
        np.array_split(np.arange(data.n_clients), int(node_config["num-partitions"]))[index],
    )


def _run_scenario(grid: Any, run_config: Config) -> None:
    scenario = Scenario.read(run_config["scenario"])
    with scenario.importing():
        plan = Plan(Options.of(scenario.options))
        federation = Federation(grid, Ledger(Checkpoints()), plan.options.timeout)
        fingerprint = federation.discover(int(run_config["nodes"]))
        conduct(
            federation, plan, lambda: fingerprint, scenario, Path(run_config["out"]), run_config["resume"]
        )


client_app = make_client_app(_load_node)
server_app = make_server_app(_run_scenario)
