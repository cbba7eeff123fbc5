"""How often all models cross to or from the coordinator in a default run, beside the first release.

python -m simulations.benchmarks.crossings --released FOLDER
"""

import argparse
import json
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

import fedgtv
from fedgtv.federation import messages
from fedgtv.federation.grid import InProcessGrid
from simulations.tables import print_table

CLIENTS = 40


def arrays_in(tree: Any) -> Iterator[np.ndarray]:
    if isinstance(tree, np.ndarray):
        yield tree
    elif isinstance(tree, dict | list):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from arrays_in(branch)


def count() -> dict[str, int]:
    """Any array with a model-sized row for every client counts, so representations of that size do too."""
    data = fedgtv.datasets.clustered_regression(n_clients=CLIENTS)
    shape, figures = (CLIENTS, data.train.X.shape[1] + 1), Counter[str]()
    push = InProcessGrid.push_messages

    def counting(grid: InProcessGrid, outgoing: Any) -> Any:
        ids = list(push(grid, outgoing))
        figures["round trips"] += 1
        for way, message in (("to the nodes", outgoing[0]), ("to the coordinator", grid._replies[ids[0]])):
            models = [array for array in arrays_in(messages.unpack(message.content)) if array.shape == shape]
            figures[way] += bool(models)
            figures["bytes of models"] += sum(array.nbytes for array in models)
            figures["bytes in all"] += messages.size(message.content)
        return ids

    with patch.object(InProcessGrid, "push_messages", counting):
        fedgtv.simulate(data)
    return dict(figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--released", type=Path, help="a checkout of commit e73e6a4")
    rows: list[dict[str, Any]] = [{"version": "this", **count()}]
    if released := parser.parse_args().released:
        code = f"import json, runpy; print(json.dumps(runpy.run_path({__file__!r})['count']()))"
        output = subprocess.check_output([sys.executable, "-c", code], cwd=released)
        rows.append({"version": "first release", **json.loads(output)})
    print_table(rows)


if __name__ == "__main__":
    main()
