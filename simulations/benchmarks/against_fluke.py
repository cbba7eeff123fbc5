"""CPU time of a round, method by method, beside fluke's: the same network, rows, epochs and one thread.

python -m simulations.benchmarks.against_fluke --python VENV/bin/python

VENV needs `fluke-fl`, and should have this environment's version of PyTorch. Neither side evaluates.
"""

import argparse
import json
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits

import fedgtv
from simulations import paper_networks
from simulations.tables import print_table

CLIENTS, RATE = 10, 0.005
CASES: list[dict[str, Any]] = [
    {"network": "mlp", "rows": 320, "batch": 32, "rounds": 6},
    {"network": "cnn", "rows": 50, "batch": 10, "rounds": 2},
]
SETTINGS: dict[str, dict[str, Any]] = {
    "fedavg": {},
    "fedprox": {"mu": 0.1},
    "fedper": {},
    "fedrep": {"tau": 1},
    "pfedme": {"lam": 1.0},
    "fedamp": {"lam": 0.1, "sigma": 10.0, "alpha": 0.5},
    "ditto": {"strength": 0.1},
}


def seconds_a_round(name: str, case: dict[str, Any]) -> float:
    with np.load(case["file"]) as stored:
        data = fedgtv.FederatedData.from_arrays(stored["X"], stored["y"], task="classification")
    network = getattr(paper_networks, case["network"])
    model = fedgtv.models.Torch(network, learning_rate=RATE, batch_size=case["batch"], local_epochs=1)
    times = []
    for rounds in (1, 1, 1 + case["rounds"]):  # the first warms up
        method = {"name": name, "rounds": rounds, "passes": rounds if name == "ditto" else 1} | SETTINGS[name]
        began = time.process_time()
        fedgtv.simulate(data, model=model, method=method, n_clusters=None)
        times.append(time.process_time() - began)
    return (times[2] - times[1]) / case["rounds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True, help="the Python of an environment that has fluke-fl")
    python, rng = parser.parse_args().python, np.random.default_rng(0)
    torch.set_num_threads(1)
    with TemporaryDirectory() as folder, threadpool_limits(1):
        cases: list[dict[str, Any]] = [
            case | {"rate": RATE, "file": str(Path(folder, f"{case['network']}.npz"))} for case in CASES
        ]
        for case in cases:
            shape = CLIENTS, case["rows"]
            np.savez(
                case["file"], X=rng.random((*shape, 1, 28, 28), np.float32), y=rng.integers(10, size=shape)
            )
        command = [python, "-m", "simulations.benchmarks.fluke_side", json.dumps(cases)]
        printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        rows = []
        for case, theirs in zip(cases, json.loads(printed.splitlines()[-1]), strict=True):
            for name in SETTINGS:
                ours = seconds_a_round(name, case)
                times = {"ours, ms": 1000 * ours, "fluke, ms": 1000 * theirs[name]}
                rows.append(
                    {"network": case["network"], "method": name, **times, "ours / fluke": ours / theirs[name]}
                )
    print_table(rows)


if __name__ == "__main__":
    main()
