"""Networks for 28 x 28 grey images, as a body and a head. This file needs only PyTorch."""

from torch import nn


def mlp() -> nn.Sequential:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 100), nn.ReLU(), nn.Linear(100, 10))


def cnn() -> nn.Sequential:
    """McMahan et al.'s, which PFLlib's table uses: 582,026 parameters."""
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(1024, 512), nn.ReLU()),
        nn.Linear(512, 10),
    )
