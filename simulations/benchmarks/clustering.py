"""Benchmarks of fair spectral clustering. Without --data, the real graphs are left out."""

import time
from argparse import ArgumentParser
from pathlib import Path

from simulations.benchmarks.clustering_scale import large_graph, many_clients
from simulations.benchmarks.clustering_solvers import curves, speed, surrogate_gap, surrogate_speed

# The large graph is first: on Linux a child process inherits its parent's peak memory.
PARTS = {
    "large": large_graph,
    "speed": speed,
    "curves": curves,
    "admm": surrogate_gap,
    "admm-speed": surrogate_speed,
    "clients": many_clients,
}


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the folder that holds lastfm, credit, thyroid and others")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    for name in filter(arguments.parts.__contains__, PARTS):
        print(f"## {name}\n", flush=True)
        start = time.perf_counter()
        PARTS[name](arguments.data)
        print(f"This part took {time.perf_counter() - start:.0f} s.\n")


if __name__ == "__main__":
    main()
