"""One local pass, written once for a single client and for a stack of them."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedgtv.arrays import Array
from fedgtv.data.randomness import borrowed_generators
from fedgtv.models.pytorch.layout import Tensors
from fedgtv.models.pytorch.optimizers import Recipe
from fedgtv.models.pytorch.stacking import Loaded

POWER_ITERATIONS = 5
PROBE_LENGTH = 0.05  # long enough to average over the kinks of ReLUs


class Pass:
    """Steps on mean loss + tilts'w + pull / 2 ||w - anchors||^2, for the parameters in `names`."""

    def __init__(
        self, loaded: Loaded, names: list[str], anchors: Tensors, pull: Array, tilts: Tensors
    ) -> None:
        self.loaded, self.names, self.anchors, self.pull, self.tilts = loaded, names, anchors, pull, tilts

    @torch.no_grad()
    def descend(self, batches: Iterable[list[Tensor]], rate: Array) -> None:
        """Plain SGD, implicit in the pull and so stable however strong that is."""
        loaded, anchors = self.loaded, self.anchors
        damping = 1 / (1 + rate * self.pull)
        rates = spread(loaded, -rate) | spread(loaded, -rate * damping, anchors)
        shares = spread(loaded, 1 - damping, anchors)
        for batch in batches:
            for name, slope in self._gradients(batch)[1].items():
                tensor = loaded.trained[name]
                if name in anchors:
                    tensor.lerp_(anchors[name], shares[name])
                if loaded.lead:
                    tensor.addcmul_(slope, rates[name])
                else:
                    tensor.add_(slope, alpha=rates[name])

    @torch.no_grad()
    def optimize(
        self, batches: Iterable[list[Tensor]], recipe: Recipe, state: Tensors, decay: Array
    ) -> Tensors:
        """The optimiser sees the whole gradient, so its fixed points are right, damped as in `descend`.

        Returns the optimiser's new state.
        """
        loaded, anchors = self.loaded, self.anchors
        optimizer = recipe.resume(loaded.trained, state, float(np.max(decay)))
        damping = 1 / (1 + recipe.step * decay * self.pull)
        dampings = spread(loaded, damping if recipe.elementwise else np.ones(loaded.lead), anchors)
        pulls = spread(loaded, self.pull, anchors)

        @torch.no_grad()
        def objective(batch: list[Tensor]) -> Tensor:
            value, slopes = self._gradients(batch)
            for name, slope in slopes.items():
                tensor = loaded.trained[name]
                if name in anchors:
                    gap = tensor - anchors[name]
                    slope = (slope + pulls[name] * gap) * dampings[name]
                    if not recipe.elementwise:  # only a line search reads the value
                        value = value + pulls[name] / 2 * gap.square().sum()
                if name in self.tilts and not recipe.elementwise:
                    value = value + (self.tilts[name] * tensor).sum()
                tensor.grad = slope.contiguous()
            return value

        try:
            for batch in batches:
                optimizer.step(partial(objective, batch))  # type: ignore[arg-type]
        finally:
            optimizer.zero_grad()
        return recipe.suspend(optimizer, loaded.trained, loaded.lead)

    def _gradients(self, batch: list[Tensor]) -> tuple[Tensor, Tensors]:
        value, slopes = self.loaded.gradients(self.names, *batch)
        return value, slopes | {
            name: slopes[name] + self.tilts[name] for name in slopes.keys() & self.tilts.keys()
        }


@torch.no_grad()
def sharpness(loaded: Loaded, batch: list[Tensor]) -> Array:
    """The largest curvature on a batch, by power iteration on differences of gradients.

    It leaves `loaded` at other values.
    """
    names = list(loaded.trained)
    start = {name: tensor.clone() for name, tensor in (loaded.trained | loaded.buffers()).items()}

    def slopes_at(moves: Tensors) -> Tensors:
        for name, tensor in (loaded.trained | loaded.buffers()).items():
            tensor.copy_(start[name] + moves[name] if name in moves else start[name])
        with borrowed_generators(loaded.network.device):  # the same dropout every time
            return loaded.gradients(names, *(tensor.clone() for tensor in batch))[1]

    base = direction = slopes_at({})
    for _ in range(POWER_ITERATIONS):
        scales = spread(loaded, PROBE_LENGTH / np.maximum(norms(loaded, direction), 1e-30))
        moved = slopes_at({name: scales[name] * direction[name] for name in names})
        direction = {name: moved[name] - base[name] for name in names}
    return norms(loaded, direction) / PROBE_LENGTH


def norms(loaded: Loaded, tensors: Tensors) -> Array:
    """Each client's norm over all the tensors."""
    each = [torch.linalg.vector_norm(t.detach().reshape(*loaded.lead, -1), dim=-1) for t in tensors.values()]
    return np.linalg.norm(torch.stack(each).to(loaded.network.dtype).numpy(force=True).astype(float), axis=0)


def spread(loaded: Loaded, values: Array, names: Tensors | None = None) -> dict[str, Any]:
    """A number per client, in the shape that multiplies each named tensor."""
    tensors = loaded.trained if names is None else names
    if not loaded.lead:
        return dict.fromkeys(tensors, float(values))
    column = torch.tensor(values)
    return {name: column.to(t).reshape(-1, *[1] * (t.ndim - 1)) for name, t in tensors.items()}
