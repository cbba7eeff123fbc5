"""One local pass, written once for a single client and for a stack of them."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from fedgtv.arrays import Array, keyed_uniform
from fedgtv.models.base import Shard
from fedgtv.models.neural import Neural
from fedgtv.models.pytorch.layout import Clients, Tensors
from fedgtv.models.pytorch.optimizers import Recipe
from fedgtv.models.pytorch.stacking import over_clients, take
from fedgtv.models.user_code import alike

if TYPE_CHECKING:
    from fedgtv.models.pytorch.learner import TorchLearner

POWER_ITERATIONS = 5
PROBE_LENGTH = 0.05  # long enough to average over the kinks of ReLUs


def gradients(
    learner: "TorchLearner", clients: Clients, trained: Tensors, others: Tensors, X: Tensor, y: Tensor
) -> tuple[Tensor, Tensors]:
    """The clients' summed loss and its gradients for `trained`. Updates to buffers go into `others`."""

    def loss_of(tensors: Tensors, X: Tensor, y: Tensor) -> tuple[Tensor, Tensors]:
        loss = learner.loss(learner.forward(tensors, X), y)
        return loss, {name: tensors[name] for name in others}

    leaves = [tensor.requires_grad_() for tensor in trained.values()]
    with torch.enable_grad():
        losses, updated = over_clients(loss_of, clients)(trained | others, X, y)
        total = losses.sum() if losses.ndim else losses
        slopes = torch.autograd.grad(total, leaves, materialize_grads=True)
    others.update({name: tensor.detach() for name, tensor in updated.items()})
    return total.detach(), dict(zip(trained, slopes, strict=True))


class Batches:
    """Each client goes round its rows in an order that depends only on the seed, the client and the round."""

    def __init__(
        self, data: tuple[Tensor, Tensor], shard: Shard, settings: Neural, seed: int, number: int
    ) -> None:
        self.data, self.rows, self.n_steps = data, shard.rows, settings.local_steps
        self.sizes = np.minimum(self.rows.counts, settings.batch_size)
        self.order = np.arange(len(self.rows.y))
        for group in alike(np.flatnonzero(self.rows.counts > self.sizes), self.rows.counts):
            ranks, starts = np.arange(self.rows.counts[group[0]]), self.rows.offsets[group, None]
            draws = keyed_uniform(seed, "batch", shard.positions[group, None], number, ranks)
            self.order[starts + ranks] = starts + draws.argsort(axis=1)

    def of(self, clients: Clients) -> Callable[[int], list[Tensor]]:
        """The rows of each step, for clients with the same batch size."""
        size = np.max(self.sizes[clients])
        starts, counts = self.rows.offsets[clients, None], self.rows.counts[clients, None]
        return lambda step: take(self.data, self.order[starts + (step * size + np.arange(size)) % counts])


class Pass:
    """Steps on mean loss + pull / 2 ||w - anchor||^2, on copies of the clients' tensors until `finish`."""

    def __init__(
        self,
        learner: "TorchLearner",
        clients: Clients,
        at: Array,
        private: Array,
        batch: Callable[[int], list[Tensor]],
    ) -> None:
        self.learner, self.clients, self.private, self.batch = learner, clients, private, batch
        self.trained = learner.coupled.read(at, clients) | learner.personal.read(private, clients)
        self.buffers = learner.buffers.read(private, clients)
        self.optimizer_state: Tensors = {}
        self.lead = np.shape(clients)

    @torch.no_grad()
    def descend(self, anchors: Tensors, pull: Array, rate: Array) -> None:
        """Plain SGD, implicit in the pull and so stable however strong that is."""
        damping = 1 / (1 + rate * pull)
        rates = self._spread(-rate) | (self._spread(-rate * damping, anchors))
        shares = self._spread(1 - damping, anchors)
        for step in range(self.learner.settings.local_steps):
            _, slopes = gradients(self.learner, self.clients, self.trained, self.buffers, *self.batch(step))
            for name, tensor in self.trained.items():
                if name in anchors:
                    tensor.lerp_(anchors[name], shares[name])
                if self.lead:
                    tensor.addcmul_(slopes[name], rates[name])
                else:
                    tensor.add_(slopes[name], alpha=rates[name])

    @torch.no_grad()
    def optimize(self, recipe: Recipe, anchors: Tensors, pull: Array, decay: float, resumed: bool) -> None:
        """The optimiser sees the whole gradient, so its fixed points are right, damped as in `descend`."""
        state = self.learner.optimizer_state.read(self.private, self.clients) if resumed else {}
        optimizer = recipe.resume(self.trained, state, decay)
        damping = 1 / (1 + recipe.step * decay * pull)
        dampings = self._spread(damping if recipe.elementwise else np.ones(self.lead), anchors)
        pulls = self._spread(pull, anchors)

        def objective(X: Tensor, y: Tensor) -> Tensor:
            value, slopes = gradients(self.learner, self.clients, self.trained, self.buffers, X, y)
            for name, tensor in self.trained.items():
                if name in anchors:
                    gap = tensor.detach() - anchors[name]
                    slopes[name] = (slopes[name] + pulls[name] * gap) * dampings[name]
                    if not recipe.elementwise:  # only a line search reads the value
                        value = value + pulls[name] / 2 * gap.square().sum()
                tensor.grad = slopes[name].contiguous()
            return value

        for step in range(self.learner.settings.local_steps):
            optimizer.step(partial(objective, *self.batch(step)))  # type: ignore[arg-type]
        self.optimizer_state = recipe.suspend(optimizer, self.trained, self.lead)

    @torch.no_grad()
    def sharpness(self) -> Array:
        """The largest curvature on the first batch, by power iteration on differences of gradients."""
        X, y = self.batch(0)

        def slopes_at(tensors: Tensors) -> Tensors:
            with self.learner.own_randomness():  # the same dropout every time
                buffers = {name: tensor.clone() for name, tensor in self.buffers.items()}
                return gradients(self.learner, self.clients, tensors, buffers, X, y)[1]

        base = direction = slopes_at(self.trained)
        for _ in range(POWER_ITERATIONS):
            scales = self._spread(PROBE_LENGTH / np.maximum(self._norm(direction), 1e-30))
            moved = slopes_at({name: self.trained[name] + scales[name] * direction[name] for name in base})
            direction = {name: moved[name] - base[name] for name in base}
        return self._norm(direction) / PROBE_LENGTH

    def finish(self, W: Array) -> Array:
        """Store the result, and return the norm of each client's parameters."""
        learner, clients = self.learner, self.clients
        learner.coupled.write(W, clients, self.trained)
        learner.personal.write(self.private, clients, self.trained)
        learner.buffers.write(self.private, clients, self.buffers)
        learner.optimizer_state.write(self.private, clients, self.optimizer_state)
        return self._norm(self.trained)

    def _norm(self, tensors: Tensors) -> Array:
        norms = [
            torch.linalg.vector_norm(t.detach().reshape(*self.lead, -1), dim=-1) for t in tensors.values()
        ]
        return np.linalg.norm([norm.numpy(force=True).astype(float) for norm in norms], axis=0)

    def _spread(self, values: Array, names: Tensors | None = None) -> dict[str, Any]:
        """A number per client, in the shape that multiplies each named tensor."""
        tensors = self.trained if names is None else names
        if not self.lead:
            return dict.fromkeys(tensors, float(values))
        column = torch.tensor(values)
        return {name: column.to(t).reshape(-1, *[1] * (t.ndim - 1)) for name, t in tensors.items()}
