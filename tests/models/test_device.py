"""The path for accelerators, with the CPU standing in for one."""

import networkx as nx
import numpy as np
import pytest
import torch
from torch import nn

import fedgtv
from fedgtv.models import Torch
from fedgtv.models.pytorch import device
from fedgtv.models.pytorch.losses import TorchLosses

DATA = fedgtv.datasets.rotated_digits(8, 2, 6, n_test=2, n_groups=0)
MODEL = Torch(
    lambda: nn.Sequential(nn.Linear(64, 4), nn.Linear(4, 10)).double(),
    optimizer="adam",
    local_steps=1,
    personal="1",
)
pytestmark = pytest.mark.filterwarnings("ignore:GTVMin did not converge")


def train(**options):
    options = {"graph": nx.cycle_graph(8), "alpha": 0.5, "n_clusters": None, "max_rounds": 11, **options}
    return fedgtv.simulate(DATA, model=MODEL, **options)


def pretend_an_accelerator(monkeypatch):
    monkeypatch.setattr(TorchLosses, "accelerator", torch.device("cpu"))


@pytest.mark.parametrize(
    "options", [{"nodes": 2, "penalty_weights": np.linspace(0.1, 2, 260)}, {"evaluate_every": 5}]
)
def test_rounds_on_the_device_give_the_same_run(options, monkeypatch):
    expected = train(**options)
    pretend_an_accelerator(monkeypatch)
    found = train(**options)
    assert found.parameters == pytest.approx(expected.parameters, abs=1e-9)
    assert found.summary["residual"] == pytest.approx(expected.summary["residual"], rel=1e-6)
    torch.testing.assert_close(found.module(3).state_dict(), expected.module(3).state_dict())


def test_a_checkpoint_of_the_devices_state_resumes(tmp_path, monkeypatch):
    pretend_an_accelerator(monkeypatch)
    train(max_rounds=4, out=tmp_path)
    assert np.array_equal(
        train(max_rounds=6, out=tmp_path, resume=True).parameters, train(max_rounds=6).parameters
    )


def test_parameters_and_optimiser_state_do_not_come_back_between_rounds(monkeypatch):
    pretend_an_accelerator(monkeypatch)
    sizes, to_host = [], device.to_host
    monkeypatch.setattr(device, "to_host", lambda tensor: sizes.append(tensor.numel()) or to_host(tensor))

    def large_downloads(rounds):
        sizes.clear()
        train(max_rounds=rounds)
        return sum(size for size in sizes if size > DATA.n_clients)

    assert large_downloads(11) == large_downloads(3) > 0
