"""PFLlib's Fashion-MNIST table: 20 clients, 70,000 images, a quarter held out, its CNN, SGD at 0.005.

python -m simulations.reproductions.pfllib --data /usr/share/datasets/fashion-mnist --rounds 20

PFLlib gives the best test accuracy of 2,000 rounds, and this script that of the last round.
The splits are of PFLlib's two kinds, but not its own draws. No setting is tuned.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np

import fedgtv
from fedgtv.datasets import partition
from simulations.paper_networks import cnn
from simulations.reproductions.fashion_mnist import read_images
from simulations.tables import print_table

SPLITS: dict[str, dict[str, Any]] = {"classes": {"classes_per_client": 2}, "dirichlet": {"dirichlet": 0.1}}
PUBLISHED = {  # in the order of SPLITS
    "fedavg": (80.41, 85.85),
    "pfedme": (99.35, 97.25),
    "fedamp": (99.42, 97.20),
    "ditto": (99.44, 97.47),
    "fedper": (99.47, 97.44),
    "fedrep": (99.56, 97.56),
}
SETTINGS: dict[str, dict[str, Any]] = {
    "pfedme": {"lam": 1.0},
    "fedamp": {"lam": 0.1, "sigma": 10.0},
    "ditto": {"strength": 0.1},
    "fedrep": {"tau": 1},
}


def method(name: str, rounds: int) -> Any:
    """One epoch a round. Ditto's personal models take theirs after the global model's."""
    passes = rounds if name == "ditto" else 1
    return name if name == "gtvmin" else {"name": name, "passes": passes, **SETTINGS.get(name, {})}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--split", choices=SPLITS, action="append", help="by default both")
    parser.add_argument("--method", choices=[*PUBLISHED, "gtvmin"], action="append", help="by default all")
    arguments = parser.parse_args()
    parts = [read_images(arguments.data, part) for part in ("train", "t10k")]
    images, labels = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    model = fedgtv.models.Torch(cnn, learning_rate=0.005, batch_size=10, local_epochs=1)
    for split in arguments.split or SPLITS:
        data, rows = partition(2 * images[:, None] - 1, labels, 20, **SPLITS[split]).hold_out(0.25), []
        for name in arguments.method or [*PUBLISHED, "gtvmin"]:
            options: dict[str, Any] = {"max_rounds": arguments.rounds, "n_clusters": None}
            began = time.process_time()
            run = fedgtv.simulate(data, model=model, method=method(name, arguments.rounds), **options)
            row = {
                "split": split,
                "method": name,
                "accuracy": f"{100 * run.summary['methods'][name]['score']:.2f}",
            }
            if name in PUBLISHED:
                row["PFLlib"] = f"{PUBLISHED[name][list(SPLITS).index(split)]:.2f}"
            rows.append(row | {"CPU s": round(time.process_time() - began)})
        print_table(rows)


if __name__ == "__main__":
    main()
