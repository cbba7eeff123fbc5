"""The losses of a node's clients on one module."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedgtv.arrays import Array
from fedgtv.data.rows import Rows
from fedgtv.errors import unknown
from fedgtv.models import class_shares
from fedgtv.models.base import Shard
from fedgtv.models.pytorch import scheduling
from fedgtv.models.pytorch.batches import Batches, parts, take
from fedgtv.models.pytorch.device import OnDevice
from fedgtv.models.pytorch.layout import Clients, Table
from fedgtv.models.pytorch.modules import layer_of
from fedgtv.models.pytorch.network import Network
from fedgtv.models.pytorch.optimizers import USUAL_STEP
from fedgtv.models.pytorch.private import PASSES, STEP
from fedgtv.models.pytorch.stacking import Loaded, load
from fedgtv.models.pytorch.stepping import Pass, norms, sharpness, spread
from fedgtv.models.user_code import SteppedLosses, diverged

LARGEST_PARAMETER = 1e12


class TorchLosses(SteppedLosses):
    """`offsets` is None, or the (clients, classes) logs of class shares that are added to the outputs."""

    def __init__(self, network: Network, shard: Shard, shares: class_shares.ClassShares) -> None:
        self.network, self.settings, self.shard = network, network.settings, shard
        self.private = np.tile(network.private.initial(), (shard.rows.n_clients, 1))
        self.offsets = class_shares.offsets(shard.rows, network.schema.n_classes, shares) if shares else None

    @property
    def private(self) -> Array:
        return self._private

    @private.setter
    def private(self, rows: Array) -> None:
        self._private = self.network.private.current(rows)

    @property
    def accelerator(self) -> torch.device | None:
        """The device on which a solver may keep its vectors and `private`, as `OnDevice` arrays."""
        return None if self.network.device.type == "cpu" else self.network.device

    def export(self, W: Array) -> list[bytes] | None:
        return None if self.offsets is None else class_shares.to_bytes(self.offsets)

    def evaluate(self, W: Array, rows: Rows) -> tuple[Array, Array]:
        objective, result = self.network.objective, np.zeros((len(W), 2))

        def measure(outputs: Tensor, y: Tensor) -> Tensor:
            scores = objective.scores(outputs)
            if scores.ndim == 1:
                return torch.stack([objective.loss(outputs, y), ((scores - y) ** 2).mean()])
            right = (scores.argmax(dim=1) == y).to(outputs.dtype)
            return torch.stack(
                [objective.loss(outputs, y.clamp(min=0)), right.mean()]
            )  # -1 is an unseen label

        def work(loaded: Loaded) -> None:
            means = [
                share * loaded.apply(measure, *take(self.network, rows, chosen))
                for share, chosen in parts(self.network, rows, loaded.clients)
            ]
            result[loaded.clients] = torch.stack(means).sum(dim=0).numpy(force=True)

        self._over_rows(work, W, rows)
        return result[:, 0].copy(), result[:, 1].copy()

    def outputs(self, W: Array, rows: Rows) -> Array:
        """Each row's value, or its class scores, under its client's model."""
        objective, n_classes = self.network.objective, self.network.schema.n_classes
        return self._by_row(
            lambda outputs, _: objective.scores(outputs), W, rows, (n_classes,) if n_classes else ()
        )

    def row_losses(self, W: Array) -> Array:
        """Each training row's loss under its client's model."""
        return self._by_row(self.network.objective.row_losses, W, self.shard.rows, ())

    def gradient(self, W: Table) -> Table:
        """Of the loss as `evaluate` takes it: without dropout, and with the running batch statistics."""
        network, rows = self.network, self.shard.rows
        on_device = isinstance(W, OnDevice)
        result = OnDevice(torch.zeros_like(W.tensor)) if on_device else np.zeros(W.shape, network.numpy_dtype)
        names = list(network.coupled.columns)

        def work(loaded: Loaded) -> None:
            total = {name: torch.zeros_like(loaded.trained[name]) for name in names}
            for share, chosen in parts(network, rows, loaded.clients):
                for name, slope in loaded.gradients(names, *take(network, rows, chosen))[1].items():
                    total[name].add_(slope, alpha=share)
            weights = spread(loaded, self.shard.weights[loaded.clients], total)
            network.coupled.write(
                result, loaded.clients, {name: total[name].mul_(weights[name]) for name in names}
            )

        self._over_rows(work, W, rows)
        return result

    def reach(self) -> Array:
        weights = np.where(self.shard.rows.counts > 0, self.shard.weights, 0)
        steps = Batches(self.network, self.shard, 0).steps * self._private[:, STEP].astype(float)
        return np.divide(steps, weights, out=np.full(len(steps), np.inf), where=weights * steps > 0)

    def travel(self, round_number: int) -> Array:
        """(clients,): `reach` at that round's decayed rate. It is known after a client's first pass."""
        return self.reach() * self._decay(round_number)

    def proximal(self, anchor: Array, strength: Array, at: Array, round_number: int) -> Array:
        return self.train(at, round_number, anchor=anchor, strength=strength)

    def proximal_in_place(self, anchor: Array, strength: Array, at: Array, round_number: int) -> Array:
        batches = Batches(self.network, self.shard, round_number)
        return self._train(anchor, strength, at, batches, self._names(None), None)

    def train(
        self,
        at: Array,
        round_number: int,
        *,
        anchor: Array | None = None,
        strength: Array | None = None,
        trained: Collection[str] | None = None,
        correction: Array | None = None,
        row_weights: Array | None = None,
        steps: int | None = None,
        epochs: int | None = None,
    ) -> Array:
        """One local pass from `at` on L_i(w) + correction_i'w + strength_i / 2 ||w - anchor_i||^2.

        Parameters
        ----------
        at, anchor, correction : array of shape (clients, size)
        round_number : int
            Decides the batches, the dropout and the decay of the learning rate.
        strength : array of shape (clients,)
        trained : collection of str, optional
            Names from the learner's `blocks`. The others stay as they are. Personal layers always train.
        row_weights : array of shape (rows,), optional
            A factor for each training row's loss.
        steps, epochs : int, optional
            The length of this pass, in place of the model's.

        Returns
        -------
        array of shape (clients, size)
        """
        W = (at if anchor is None else anchor).astype(self.network.numpy_dtype)
        batches = Batches(
            self.network, self.shard, round_number, steps=steps, epochs=epochs, row_weights=row_weights
        )
        if correction is not None:
            correction = correction / np.where(self.shard.weights > 0, self.shard.weights, 1)[:, None]
        strength = np.zeros(len(W)) if strength is None else strength
        return self._train(W, strength, at, batches, self._names(trained), correction)

    def _train(
        self, W: Table, strength: Array, at: Table, batches: Batches, names: list[str], tilts: Array | None
    ) -> Table:
        """`W` holds the anchors, and then the result."""
        network, shard, private, recipe = self.network, self.shard, self._private, self.network.recipe
        idle = (shard.rows.counts == 0) & (strength == 0)
        W[idle] = at[idle]
        pull = strength / np.where(shard.weights > 0, shard.weights, 1)
        decay, largest, loader = self._decay(batches.number), np.zeros(len(W)), self._loader(at)

        def work(clients: Clients) -> None:
            resumed = bool(private[clients, PASSES].all())
            step = private[clients, STEP] if resumed else self._first_step(loader, clients, batches)
            loaded = loader(clients)
            anchors = network.coupled.read(W, clients) if pull[clients].any() else {}
            local = Pass(
                loaded,
                names,
                anchors,
                pull[clients],
                {} if tilts is None else network.coupled.read(tilts, clients),
            )
            if recipe is None:
                local.descend(batches.of(clients), step * decay[clients])
            else:
                state = network.private.optimizer_state.read(private, clients) if resumed else {}
                state = local.optimize(batches.of(clients), recipe, state, decay[clients])
                network.private.optimizer_state.write(private, clients, state)
            loaded.store(W, private)
            largest[clients] = norms(loaded, loaded.trained)
            private[clients, STEP] = step
            private[clients, PASSES] += 1

        keys = batches.kinds, (private[:, PASSES] if recipe else private[:, PASSES] > 0)
        job = scheduling.Job(
            work, loader, lambda some: next(batches.of(some)), batches.sizes, keys, batches.number
        )
        scheduling.run(network, shard, job)
        for client in np.flatnonzero(~(largest < LARGEST_PARAMETER))[:1]:
            raise diverged(shard.ids[client], batches.number, "lower the model's learning_rate")
        return W

    def _names(self, blocks: Collection[str] | None) -> list[str]:
        coupled = self.network.coupled.columns
        layers = dict.fromkeys(map(layer_of, coupled))
        for block in set(blocks or ()) - layers.keys():
            raise unknown("block", block, layers)
        chosen = [name for name in coupled if blocks is None or layer_of(name) in blocks]
        return [*chosen, *self.network.private.personal.columns]

    def _first_step(self, loader: Callable[[Clients], Loaded], clients: Clients, batches: Batches) -> Array:
        recipe, dtype = self.network.recipe, self.network.numpy_dtype
        if step := recipe.step if recipe else self.settings.learning_rate:
            return np.full(np.shape(clients), step, dtype)
        return (1 / np.fmax(sharpness(loader(clients), next(batches.of(clients))), 1 / USUAL_STEP)).astype(
            dtype
        )

    def _decay(self, round_number: int) -> Array:
        return 1 / (1 + round_number / self.settings.halving_rounds(self.shard.rows.counts))

    def _loader(self, W: Table) -> Callable[[Clients], Loaded]:
        return partial(load, self.network, W=W, private=self._private, offsets=self.offsets)

    def _by_row(self, function: Callable[..., Tensor], W: Array, rows: Rows, shape: tuple[int, ...]) -> Array:
        result = np.zeros((len(rows.y), *shape))

        def work(loaded: Loaded) -> None:
            for _, chosen in parts(self.network, rows, loaded.clients):
                result[chosen] = loaded.apply(function, *take(self.network, rows, chosen)).numpy(force=True)

        self._over_rows(work, W, rows)
        return result

    @torch.no_grad()
    def _over_rows(self, work: Callable[[Loaded], Any], W: Array, rows: Rows) -> None:
        network, loader = self.network, self._loader(W)

        def sample(clients: Array) -> list[Tensor]:
            X, y = take(network, rows, next(parts(network, rows, clients))[1])
            return [X, y.clamp(min=0) if network.schema.n_classes else y]

        job = scheduling.Job(lambda clients: work(loader(clients)), loader, sample, rows.counts)
        scheduling.run(network, self.shard, job)
