"""A run with every default on three real SuperNodes, each with a third of a table, and in one process.

python -m simulations.benchmarks.deployment --data FOLDER

The folder holds hsb82/data.csv: the data set Hsb82 of R's mlmRev, with its column `school` named `client`.
"""

import argparse
import signal
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import tomli_w

import fedgtv
from fedgtv.api.simulation import run_scenario
from fedgtv.config.scenario import Scenario
from server.launch import copy_app
from server.loopback import loopback
from simulations.tables import print_table

NODES = 3
COLUMNS = {
    "client": "client",
    "target": "mAch",
    "features": ["minrty", "sx", "ses"],
    "group": "sector",
    "test_share": 0.2,
}


def split(table: Path, folder: Path) -> list[Path]:
    """One file for each node, with whole clients."""
    frame = pd.read_csv(table, dtype=str)
    folder.mkdir()
    files = [folder / f"{node}.csv" for node in range(NODES)]
    for file, clients in zip(files, np.array_split(frame.client.unique(), NODES), strict=True):
        frame[frame.client.isin(clients)].to_csv(file, index=False)
    return files


def deploy(scenario: Path, files: list[Path], out: Path) -> int:
    """Returns the round trips, as the first SuperNode's log counts them."""
    with loopback() as flower:
        flower.start_superlink()
        nodes = [
            flower.start_supernode({"partition-id": at, "data": str(own)}) for at, own in enumerate(files)
        ]
        flower.run(
            copy_app(flower.home / "app"), {"scenario": str(scenario), "out": str(out), "nodes": NODES}
        )
        return nodes[0].output().count("Received successfully")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    table = parser.parse_args().data / "hsb82" / "data.csv"
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the SuperNodes end too
    with TemporaryDirectory() as name:
        folder, scenario = Path(name), Path(name) / "scenario.toml"
        files = split(table, folder / "tables")
        scenario.write_text(tomli_w.dumps({"data": COLUMNS}))
        began = time.perf_counter()
        here = run_scenario(Scenario.read(scenario, ["data.path=tables"]), folder / "here")
        between = time.perf_counter()
        trips = deploy(scenario, files, folder / "deployed")
        seconds = time.perf_counter() - between
        deployed = fedgtv.load_run(folder / "deployed")
    print_table(
        [
            {
                "runtime": runtime,
                "rounds of training": run.total_rounds,
                "round trips in all": count or "",
                "seconds from start to report": taken,
                "seconds a trip": taken / count if count else "",
                "test MSE": f"{run.summary['methods']['gtvmin']['score']:.8g}",
                "largest difference in a parameter": float(np.abs(run.parameters - here.parameters).max()),
                "same clusters": np.array_equal(run.clusters, here.clusters),
            }
            for runtime, run, count, taken in (
                ("in-process", here, 0, between - began),
                (f"{NODES} SuperNodes", deployed, trips, seconds),
            )
        ]
    )


if __name__ == "__main__":
    main()
