"""Whole clusterings of large inputs."""

import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import adjusted_rand_score

from fedgtv.clustering import FairSpectralClustering, metrics
from fedgtv.clustering.clients import cluster_clients
from fedgtv.clustering.generators import m_sbm
from fedgtv.datasets import clustered_regression
from simulations.tables import print_table

NODES, EDGES, CLUSTERS, GROUPS = 500_000, 5_000_000, 10, 2
ODDS = {"clear clusters": (40, 2, 20, 1), "clusters lost in noise": (10, 7, 4, 1)}


def large_graph(data: Path | None) -> None:
    """Each graph in a process of its own, for the peak memory, which includes generating it."""
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        print_table(list(pool.map(_cluster_large_graph, ODDS)))


def _cluster_large_graph(name: str) -> dict[str, Any]:
    shares = np.outer([1, GROUPS - 1], [1, CLUSTERS - 1]).ravel() / (GROUPS * CLUSTERS)
    density = 2 * EDGES / NODES**2 / (shares @ ODDS[name])
    graph = m_sbm(NODES, CLUSTERS, GROUPS, odds=ODDS[name], density=density)
    shuffled = np.random.default_rng(0).permutation(NODES)  # the generator's order would favour the cache
    weights, groups = graph.weights[shuffled][:, shuffled], graph.groups[shuffled]
    start = time.perf_counter()
    model = FairSpectralClustering(CLUSTERS).fit(weights, sensitive_features=groups)
    seconds = time.perf_counter() - start
    return {
        "m-SBM": name,
        "nodes": NODES,
        "edges": int(weights.nnz // 2),
        "s": seconds,
        "peak GB": _peak_bytes() / 1e9,
        "converged": model.converged_,
        "minimum balance": metrics.min_balance(model.labels_, groups),
        "ARI": adjusted_rand_score(np.asarray(graph.clusters)[shuffled], model.labels_),
    }


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def many_clients(data: Path | None) -> None:
    """Fair and plain clusters, and their count, from embeddings in 16 clusters of sizes 1 / rank."""
    rows = []
    for n in (1000, 10_000, 100_000, 300_000):
        clients = clustered_regression(
            n, 16, n_rows=1, n_test=0, spread=0.1, cluster_sizes="1/rank", n_groups=3
        )
        start = time.perf_counter()
        found = cluster_clients(np.asarray(clients.true_parameters), clients.groups, "auto")
        seconds = time.perf_counter() - start
        score = adjusted_rand_score(clients.true_clusters, found.labels)
        rows.append({"clients": n, "s": seconds, "clusters found": found.n_clusters, "ARI": score})
    print_table(rows)
