"""The published balance of fair spectral clustering on LastFM, and what balanced rounding makes of it."""

import time
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from fedgtv.clustering import FairSpectralClustering, metrics
from simulations.benchmarks.clustering_cases import Case, real_graph
from simulations.tables import print_table

PUBLISHED_MEAN_BALANCE = {2: 0.171, 5: 0.067, 10: 0.034}  # s-FSC on LastFM, by Wang et al. (2023)


def figures(case: Case, **options: Any) -> dict[str, Any]:
    model, start = FairSpectralClustering(case.k, **options), time.perf_counter()
    labels = model.fit_quietly(case.weights, case.groups).labels_
    seconds = time.perf_counter() - start
    return {
        "mean balance": metrics.mean_balance(labels, case.groups),
        "minimum balance": metrics.min_balance(labels, case.groups),
        "population balance": metrics.population_balance(case.groups),
        "largest cluster": f"{metrics.cluster_sizes(labels).max() / len(labels):.0%}",
        "normalised cut": metrics.normalized_cut(case.weights, labels),
        "s": seconds,
    }


def with_isolated_nodes(case: Case, count: int) -> Case:
    weights = sparse.block_diag([case.weights, sparse.csr_array((count, count))])
    return case._replace(weights=weights, groups=np.append(case.groups, case.groups[:count]))


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    data = parser.parse_args().data
    lastfm = real_graph(data, "lastfm", 5)
    print_table(
        [
            {"k": k, "published mean balance": published}
            | figures(lastfm._replace(k=k), assign_labels="kmeans")
            for k, published in PUBLISHED_MEAN_BALANCE.items()
        ]
    )
    print(f"The first balanced fit, which imports POT, took {figures(lastfm, slack=0)['s']:.1f} s.\n")
    runs = [(lastfm, 0), (lastfm, 0.2), (lastfm, 0.5), (lastfm._replace(k=10), 0)]
    runs += [(real_graph(data, name, 5), 0) for name in ("german", "facebooknet", "credit")]
    print_table([{"graph": c.name, "k": c.k, "slack": slack} | figures(c, slack=slack) for c, slack in runs])
    strays = with_isolated_nodes(real_graph(data, "german", 5), 5)
    print_table([{"min_size": size or "none"} | figures(strays, min_size=size) for size in (None, 50)])


if __name__ == "__main__":
    main()
