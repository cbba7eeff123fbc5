"""The time of one GTVMin round on 500 MLPs, against a plain PyTorch loop over the clients.

python -m simulations.benchmarks.torch_rounds

Both sides take the same SGD steps and combine each client's weights with its neighbours'. Ours is a whole
round trip through the Flower apps. The loop keeps a module and an optimiser per client, whose weights are
views of one array, so that it mixes them by one sparse product. It gets the faster of one thread and all.
"""

import argparse
import statistics
import time
from typing import Any

import networkx as nx
import numpy as np
import torch
from scipy import sparse
from torch import nn

from fedgtv.api.simulation import in_process
from fedgtv.config.options import Options, Plan
from fedgtv.data import FederatedData
from fedgtv.federation.clients import Trainer
from fedgtv.federation.coordinator import Federation
from fedgtv.models import MLP
from simulations.tables import print_table

ROWS, BATCH, STEPS, RATE, DEGREE, CLASSES = 50, 32, 5, 0.05, 10, 10
NETWORKS = [(20, 16), (64, 32), (784, 32), (784, 200)]


def plain_loop(
    data: FederatedData, graph: sparse.csr_array, hidden: int, threads: int
) -> tuple[float, float]:
    """The seconds of a round, and of its local training alone."""
    torch.set_num_threads(threads)
    n, width = data.n_clients, data.train.X.shape[1]
    modules = [
        nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, CLASSES)) for _ in range(n)
    ]
    weights = nn.utils.parameters_to_vector(modules[0].parameters()).detach().repeat(n, 1)
    for module, row in zip(modules, weights, strict=True):
        nn.utils.vector_to_parameters(row, module.parameters())
    optimizers = [torch.optim.SGD(module.parameters(), lr=RATE) for module in modules]
    Xs, ys = torch.from_numpy(data.train.X).split(ROWS), torch.from_numpy(data.train.y).split(ROWS)
    mixing = ((graph + DEGREE * sparse.eye_array(n)) / (2 * DEGREE)).astype(np.float32).tocsr()
    whole, training = [], []
    for _ in range(5):
        start = time.perf_counter()
        for module, optimizer, X, y in zip(modules, optimizers, Xs, ys, strict=True):
            for batch in torch.randperm(ROWS).repeat(STEPS)[: STEPS * BATCH].split(BATCH):
                nn.functional.cross_entropy(module(X[batch]), y[batch]).backward()
                optimizer.step()
                optimizer.zero_grad()
        training.append(time.perf_counter() - start)
        weights.copy_(torch.from_numpy(mixing @ weights.numpy()))
        whole.append(time.perf_counter() - start)
    return statistics.median(whole), statistics.median(training)


def ours(data: FederatedData, graph: sparse.csr_array, hidden: int) -> float:
    """The mean seconds of rounds 3 to 12, which hold one check of the residual."""
    model = MLP(hidden=[hidden], learning_rate=RATE, batch_size=BATCH, local_steps=STEPS)
    plan, stamps = Plan(Options(model=model)), []

    def job(federation: Federation) -> None:
        Trainer.set_up(federation, plan).solve(graph, 1.0, tol=0, max_rounds=12)

    in_process(data, plan, job, lambda *_: stamps.append(time.perf_counter()))
    return (stamps[11] - stamps[1]) / 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=500)
    n, threads = parser.parse_args().clients, torch.get_num_threads()
    graph = nx.to_scipy_sparse_array(nx.random_regular_graph(DEGREE, n, seed=0), dtype=float)
    random = np.random.default_rng(0)
    rows: list[dict[str, Any]] = []
    for width, hidden in NETWORKS:
        X, y = random.random((n, ROWS, width), np.float32), random.integers(CLASSES, size=(n, ROWS))
        data = FederatedData.from_arrays(X, y, task="classification")
        loop, training = min(plain_loop(data, graph, hidden, count) for count in (1, threads))
        seconds = ours(data, graph, hidden)
        rows.append(
            {
                "MLP": f"{width}-{hidden}-{CLASSES}",
                "fedgtv, s": seconds,
                "loop, s": loop,
                "of which training, s": training,
                "times faster": loop / seconds,
            }
        )
    print(f"{n} clients, {threads} threads\n")
    print_table(rows)


if __name__ == "__main__":
    main()
