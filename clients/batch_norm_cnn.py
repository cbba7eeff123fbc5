"""A CNN with BatchNorm on rotated digits. Each client keeps its own running statistics.

python -m clients.batch_norm_cnn
"""

from torch import nn

import fedgtv
from fedgtv.datasets import rotated_digits
from fedgtv.models import Torch
from fedgtv.results.run import Run


def make_module() -> nn.Module:
    return nn.Sequential(
        nn.Unflatten(1, (1, 8, 8)),
        nn.Conv2d(1, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(8 * 6 * 6, 10),
    )


model = Torch(make_module, loss="cross_entropy", learning_rate=0.1, local_steps=5)


def main(n_clients: int = 40, rounds: int = 40) -> Run:
    data = rotated_digits(n_clients, n_rotations=2, n_groups=0)
    return fedgtv.simulate(data, model=model, graph="knn", alpha=0.1, max_rounds=rounds, baselines=["local"])


if __name__ == "__main__":
    for method, figures in main().summary["methods"].items():
        print(f"{method}: test accuracy {figures['score']:.3f}")
