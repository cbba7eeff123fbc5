"""fluke's side of `against_fluke`. It runs in fluke's environment, and prints seconds a round as JSON."""

import json
import sys
import time
from importlib import import_module
from typing import Any

import numpy as np
import torch
from fluke import DDict, FlukeENV
from fluke.data import DataSplitter, DummyDataContainer, FastDataLoader
from fluke.evaluation import ClassificationEval
from fluke.nets import EncoderHeadNet

from simulations import paper_networks

ALGORITHMS: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {  # class, client's and server's settings
    "fedavg": ("FedAVG", {}, {"weighted": True}),
    "fedprox": ("FedProx", {"mu": 0.1}, {"weighted": True}),
    "fedper": ("FedPer", {}, {"weighted": True}),
    "fedrep": ("FedRep", {"tau": 1}, {}),
    "pfedme": ("PFedMe", {"k": 1}, {"beta": 1.0}),
    "fedamp": ("FedAMP", {"lam": 0.1}, {"sigma": 10.0, "alpha": 0.5}),
    "ditto": ("Ditto", {"tau": 1, "lam": 0.1}, {"weighted": True}),
}


def seconds_a_round(name: str, case: dict[str, Any]) -> float:
    with np.load(case["file"]) as stored:
        pairs = zip(torch.tensor(stored["X"]), torch.tensor(stored["y"]), strict=True)
        loaders = [
            FastDataLoader(X, y, num_labels=10, batch_size=case["batch"], shuffle=True) for X, y in pairs
        ]
    splitter = DataSplitter(DummyDataContainer(loaders, [None] * len(loaders), None, 10))
    layers = getattr(paper_networks, case["network"])()
    network = EncoderHeadNet(layers[:-1], layers[-1]) if name in ("fedper", "fedrep") else layers
    kind, client, server = ALGORITHMS[name]
    optimizer = DDict(lr=case["rate"], **({"lamda": 1.0} if name == "pfedme" else {}))
    client = client | {"batch_size": case["batch"], "local_epochs": 1, "loss": "CrossEntropyLoss"}
    if name not in ("fedavg", "fedprox", "pfedme"):
        client["model"] = network
    settings = DDict(
        client=DDict(**client, optimizer=optimizer, scheduler=DDict(gamma=1, step_size=1)),
        server=DDict(**server),
        model=layers[:-1] if name in ("fedper", "fedrep") else layers,
    )
    algorithm = getattr(import_module(f"fluke.algorithms.{name}"), kind)(len(loaders), splitter, settings)
    times = []
    for rounds in (1, 1, 1 + case["rounds"]):  # the first warms up
        began = time.process_time()
        algorithm.run(rounds, 1.0)
        times.append(time.process_time() - began)
    return (times[2] - times[1]) / case["rounds"]


if __name__ == "__main__":
    torch.set_num_threads(1)
    FlukeENV().set_device("cpu")
    FlukeENV().set_inmemory(True)
    FlukeENV().set_evaluator(ClassificationEval(eval_every=10**6, n_classes=10))
    FlukeENV().set_eval_cfg(pre_fit=False, post_fit=False, locals=False, server=False)
    cases = json.loads(sys.argv[1])
    print("\n" + json.dumps([{name: seconds_a_round(name, case) for name in ALGORITHMS} for case in cases]))
