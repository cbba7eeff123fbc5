"""Clustered Fashion-MNIST: 200 clients with 50 images each train an MLP 784-32-10.

python -m simulations.reproductions.fashion_mnist --data /usr/share/datasets/fashion-mnist

The baseline "oracle" is federated averaging within the true clusters.
"""

import argparse
import gzip
import time
from pathlib import Path
from typing import Any

import numpy as np

import fedgtv
from fedgtv.arrays import Array
from fedgtv.datasets import partition
from simulations.tables import print_table

SHIFTS: dict[str, dict[str, Any]] = {"rotations": {"n_rotations": 4}, "label shifts": {"n_label_shifts": 4}}


def read_images(folder: Path, part: str = "train") -> tuple[Array, Array]:
    def read(name: str, header: int) -> Array:
        return np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header)

    images = read(f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
    return images / np.float32(255), read(f"{part}-labels-idx1-ubyte.gz", 8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--shift", choices=SHIFTS, action="append", help="by default both")
    parser.add_argument("--graph", default="learned")
    parser.add_argument("--baselines", default="oracle", help="such as local,global,oracle")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    images, labels = read_images(arguments.data)
    rows = []
    for shift in arguments.shift or SHIFTS:
        start, seed = time.perf_counter(), arguments.seed
        data = partition(images, labels, 200, n_rows=50, n_test=100, seed=seed, **SHIFTS[shift])
        run = fedgtv.simulate(
            data, model="mlp", graph=arguments.graph, baselines=arguments.baselines, seed=seed
        )
        methods = run.summary["methods"]
        rows.append(
            {
                "test accuracy": f"4 {shift}",
                **{name: figures["score"] for name, figures in methods.items()},
                "ARI": methods["gtvmin"]["ari"],
                "alpha": run.alpha,
                "rounds, with tuning": run.total_rounds,
                "seconds": time.perf_counter() - start,
            }
        )
    print_table(rows)


if __name__ == "__main__":
    main()
