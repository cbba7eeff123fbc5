"""`LocalTraining`'s coupling step for the squared penalty, on the device that trains the model."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedgtv.arrays import Array
from fedgtv.models.pytorch.device import OnDevice
from fedgtv.solvers.problem import Heard, Problem


def couple_on_device(
    problem: Problem, state: dict[str, Any], heard: Heard, sigma: float, strength: Array, checking: bool
) -> tuple[OnDevice, dict[str, float]]:
    """Update "force" and "w". Returns the next pass's anchor, and with `checking` the residual.

    The state moves to the device once. After that only the vectors of other nodes' clients do.
    """
    losses: Any = problem.losses
    V, last_force = (OnDevice.of(state[name], losses.accelerator).tensor for name in ("send", "force"))
    losses.private = OnDevice.of(losses.private, losses.accelerator)

    def beside(values: Any) -> Tensor:
        return torch.tensor(values).to(V)

    laplacian = problem.memo("laplacian on device", None, lambda: _laplacian(problem).to(V))
    sent = torch.cat([V, beside(heard.outsiders)]) if len(heard.outsiders) else V
    keep = beside(2 / (2 + sigma / (problem.metric.weights if problem.metric else np.ones(1))))
    force = (laplacian @ sent).mul_(sigma).add_(last_force).mul_(keep)
    step = beside(1 / np.where(strength > 0, strength, np.inf))[:, None]
    change = last_force - force
    W = torch.addcmul(V, change, step)
    state["w"], state["force"] = OnDevice(W), OnDevice(force)
    sums = {}
    if checking:
        stationarity = losses.gradient(state["w"]).tensor + force
        sums["residual"] = float(stationarity.square().sum() + change.square().sum())
    return OnDevice(torch.addcmul(W, force, step, value=-1)), sums


def _laplacian(problem: Problem) -> Tensor:
    """alpha (D - A): a row for each of the node's clients, and a column for each column of the coupling."""
    edges, own = problem.coupling.tocoo(), np.arange(problem.n_clients)
    places = torch.tensor(np.hstack([[edges.row, edges.col], [own, own]]))
    values = torch.tensor(np.concatenate([-edges.data, problem.degree]))
    return torch.sparse_coo_tensor(places, values, edges.shape, check_invariants=True).coalesce()
