"""The time of one GTVMin round on networks, against a plain PyTorch loop over the clients.

python -m simulations.benchmarks.torch_rounds [mlp | cnn]

Both sides take the same SGD steps and combine each client's weights with its neighbours'. Ours is a whole
round trip through the Flower apps. The loop keeps a module and an optimiser per client, whose weights are
views of one array, so that it mixes them by one sparse product. It gets the faster of one thread and all.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import networkx as nx
import numpy as np
import torch
from scipy import sparse
from torch import nn

from fedgtv.api.simulation import in_process
from fedgtv.config.options import Options, Plan
from fedgtv.data import FederatedData
from fedgtv.federation.coordinator import Federation
from fedgtv.federation.setup import set_up
from fedgtv.models import Torch
from simulations.tables import print_table

RATE, DEGREE, CLASSES, LOOP_ROUNDS = 0.005, 10, 10, 3


@dataclass(frozen=True)
class Case:
    name: str
    make_module: Callable[[], nn.Module]
    shape: tuple[int, ...]
    clients: int = 500
    rows: int = 50
    batch: int = 32
    steps: int = 5


def mlp(width: int, hidden: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, CLASSES))


def cnn() -> nn.Module:
    """Two convolutions and two dense layers, the size that PFLlib uses on Fashion-MNIST."""
    convolutions = [
        layer for sizes in ((1, 32), (32, 64)) for layer in (nn.Conv2d(*sizes, 5), nn.ReLU(), nn.MaxPool2d(2))
    ]
    return nn.Sequential(*convolutions, nn.Flatten(), mlp(1024, 512))


CASES = {
    "mlp": [
        Case(f"MLP {width}-{hidden}-{CLASSES}", partial(mlp, width, hidden), (width,))
        for width, hidden in [(20, 16), (64, 32), (784, 32), (784, 200)]
    ],
    "cnn": [Case("CNN, batches of 10", cnn, (1, 28, 28), clients=12, rows=200, batch=10, steps=20)],
}


def plain_loop(case: Case, data: FederatedData, graph: sparse.csr_array, threads: int) -> tuple[float, float]:
    """The seconds of a round, and of its local training alone."""
    torch.set_num_threads(threads)
    modules = [case.make_module() for _ in range(case.clients)]
    weights = nn.utils.parameters_to_vector(modules[0].parameters()).detach().repeat(case.clients, 1)
    for module, row in zip(modules, weights, strict=True):
        nn.utils.vector_to_parameters(row, module.parameters())
    optimizers = [torch.optim.SGD(module.parameters(), lr=RATE) for module in modules]
    Xs, ys = (torch.from_numpy(array).split(case.rows) for array in (data.train.X, data.train.y))
    mixing = ((graph + DEGREE * sparse.eye_array(case.clients)) / (2 * DEGREE)).astype(np.float32).tocsr()
    whole, training = [], []
    for _ in range(LOOP_ROUNDS):
        start = time.perf_counter()
        for module, optimizer, X, y in zip(modules, optimizers, Xs, ys, strict=True):
            order = torch.randperm(case.rows).repeat(case.steps)[: case.steps * case.batch]
            for batch in order.split(case.batch):
                nn.functional.cross_entropy(module(X[batch]), y[batch]).backward()
                optimizer.step()
                optimizer.zero_grad()
        training.append(time.perf_counter() - start)
        weights.copy_(torch.from_numpy(mixing @ weights.numpy()))
        whole.append(time.perf_counter() - start)
    return statistics.median(whole), statistics.median(training)


def ours(case: Case, data: FederatedData, graph: sparse.csr_array) -> float:
    """The mean seconds of rounds 3 to 12, which hold one check of the residual."""
    model = Torch(case.make_module, learning_rate=RATE, batch_size=case.batch, local_steps=case.steps)
    plan, stamps = Plan(Options(model=model)), []

    def job(federation: Federation) -> None:
        clients = set_up(federation, plan)
        clients.solve(clients.new_models(), graph, 1.0, tol=0, max_rounds=12)

    in_process(data, plan, job, lambda *_: stamps.append(time.perf_counter()))
    return (stamps[11] - stamps[1]) / 10


def compare(case: Case, threads: int) -> dict[str, Any]:
    random, n = np.random.default_rng(0), case.clients
    graph = nx.to_scipy_sparse_array(nx.random_regular_graph(DEGREE, n, seed=0), dtype=float)
    X, y = (
        random.random((n, case.rows, *case.shape), np.float32),
        random.integers(CLASSES, size=(n, case.rows)),
    )
    data = FederatedData.from_arrays(X, y, task="classification")
    loop, training = min(plain_loop(case, data, graph, count) for count in sorted({1, threads}))
    seconds = ours(case, data, graph)
    return {
        "network": case.name,
        "fedgtv, s": seconds,
        "loop, s": loop,
        "of which training, s": training,
        "times faster": loop / seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="?", choices=CASES, default="mlp")
    cases, threads = CASES[parser.parse_args().networks], torch.get_num_threads()
    print_table([compare(case, threads) for case in cases])


if __name__ == "__main__":
    main()
