"""A node's clients on one module: stacked under `vmap` where that works and pays, and else one by one."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from fedgtv.arrays import Array, keyed_uniform
from fedgtv.data.rows import Rows
from fedgtv.errors import InputError
from fedgtv.models import class_shares
from fedgtv.models.base import Shard
from fedgtv.models.pytorch.layout import OFFSETS, Clients, Tensors
from fedgtv.models.pytorch.optimizers import USUAL_STEP
from fedgtv.models.pytorch.stacking import over_clients, take
from fedgtv.models.pytorch.stepping import Batches, Pass, gradients
from fedgtv.models.user_code import SteppedLosses, alike, blame, diverged

if TYPE_CHECKING:
    from fedgtv.models.pytorch.learner import TorchLearner

MOST_ROWS = 1024  # of one client, in one forward pass outside training
STACKED_NUMBERS = 2**22  # parameters and activations of the clients in one stack; more would leave the cache
FEWEST_STACKED = 4
HEAVIEST_STACKED = 400_000  # numbers of one client; past this, a loop is as fast
FEWEST_THREADED = 2_000_000  # numbers; below this threads gain little, and on busy cores they stall
LARGEST_PARAMETER = 1e12
STEP, PASSES = -2, -1  # columns of `private`


class TorchLosses(SteppedLosses):
    def __init__(self, learner: "TorchLearner", shard: Shard) -> None:
        super().__init__(shard)
        self.learner, self.settings = learner, learner.settings
        self.private = np.tile(learner.initial_private(), (shard.rows.n_clients, 1))
        self.train_rows = learner.inputs(shard.rows.X), learner.targets(shard.rows.y)
        self.offsets = None
        if shares := self.settings.class_shares:
            self.offsets = class_shares.offsets(shard.rows, learner.schema.n_classes, shares)

    def export(self, W: Array) -> list[bytes] | None:
        return None if self.offsets is None else class_shares.to_bytes(self.offsets)

    def _shares(self, clients: Clients) -> Tensors:
        return {} if self.offsets is None else {OFFSETS: self.learner.output_offsets(self.offsets[clients])}

    def evaluate(self, W: Array, rows: Rows) -> tuple[Array, Array]:
        learner, result = self.learner, np.zeros((2, len(W)))
        data = (
            self.train_rows if rows is self.shard.rows else (learner.inputs(rows.X), learner.targets(rows.y))
        )

        def measure(tensors: Tensors, X: Tensor, y: Tensor) -> Tensor:
            outputs = learner.forward(tensors, X)
            scores = learner.scores(outputs)
            if scores.ndim == 1:
                return torch.stack([learner.loss(outputs, y), ((scores - y) ** 2).mean()])
            right = (scores.argmax(dim=1) == y).to(outputs.dtype)
            return torch.stack([learner.loss(outputs, y.clamp(min=0)), right.mean()])  # -1 is an unseen label

        def work(clients: Clients) -> None:
            tensors = learner.coupled.read(W, clients) | learner.own_tensors(self.private, clients)
            tensors |= self._shares(clients)
            apply = over_clients(measure, clients)
            parts = [share * apply(tensors, *part) for share, part in _in_parts(data, rows, clients)]
            result.T[clients] = torch.stack(parts).sum(dim=0).numpy(force=True)

        with torch.no_grad():
            self._run(work, rows.counts)
        return result[0], result[1]

    def gradient(self, W: Array) -> Array:
        """Of the loss as `evaluate` takes it: without dropout, and with the running batch statistics."""
        learner, result = self.learner, np.zeros(W.shape, self.learner.numpy_dtype)

        def work(clients: Clients) -> None:
            coupled, own = learner.coupled.read(W, clients), learner.own_tensors(self.private, clients)
            own |= self._shares(clients)
            total = {name: torch.zeros_like(tensor) for name, tensor in coupled.items()}
            for share, part in _in_parts(self.train_rows, self.shard.rows, clients):
                for name, gradient in gradients(learner, clients, coupled, own, *part)[1].items():
                    total[name].add_(gradient, alpha=share)
            learner.coupled.write(result, clients, total)

        self._run(work, self.shard.rows.counts)
        result *= self.shard.weights.astype(result.dtype)[:, None]
        return result

    def reach(self) -> Array:
        weights = np.where(self.shard.rows.counts > 0, self.shard.weights, 0)
        steps = self.settings.local_steps * self.private[:, STEP].astype(float)
        return np.divide(steps, weights, out=np.full(len(steps), np.inf), where=weights * steps > 0)

    def proximal(self, anchor: Array, strength: Array, at: Array, round_number: int) -> Array:
        return self.proximal_in_place(anchor.astype(self.learner.numpy_dtype), strength, at, round_number)

    def proximal_in_place(self, anchor: Array, strength: Array, at: Array, round_number: int) -> Array:
        learner, shard, settings, private, W = self.learner, self.shard, self.settings, self.private, anchor
        idle = (shard.rows.counts == 0) & (strength == 0)
        W[idle] = at[idle]
        batches = Batches(self.train_rows, shard, settings, learner.schema.seed, round_number)
        pull = strength / np.where(shard.weights > 0, shard.weights, 1)
        decay = 1 / (1 + round_number / settings.decay_rounds) if settings.decay_rounds else 1.0
        largest = np.zeros(len(W))

        def work(clients: Clients) -> None:
            local = Pass(learner, clients, at, private, batches.of(clients))
            local.buffers |= self._shares(clients)
            step = private[clients, STEP] if private[clients, PASSES].all() else self._first_step(local)
            anchors = learner.coupled.read(anchor, clients) if pull[clients].any() else {}
            if learner.recipe is None:
                local.descend(anchors, pull[clients], step * decay)
            else:
                resumed = bool(private[clients, PASSES].all())
                local.optimize(learner.recipe, anchors, pull[clients], decay, resumed)
            largest[clients] = local.finish(W)
            private[clients, STEP] = step
            private[clients, PASSES] += 1

        self._run(work, batches.sizes, round_number)
        for client in np.flatnonzero(~(largest < LARGEST_PARAMETER))[:1]:
            raise diverged(shard.ids[client], round_number, "lower the model's learning_rate")
        return W

    def _first_step(self, local: Pass) -> Array:
        recipe, rate = self.learner.recipe, self.settings.learning_rate
        if step := recipe.step if recipe else rate:
            return np.full(np.shape(local.clients), step, self.private.dtype)
        return (1 / np.fmax(local.sharpness(), 1 / USUAL_STEP)).astype(self.private.dtype)

    def _run(self, work: Callable[[Clients], None], sizes: Array, round_number: int | None = None) -> None:
        """Do `work` for all clients that have rows. It must change nothing until it can no longer fail.

        Only clients with equal batch sizes are stacked, since padding would alter batch statistics.
        """
        learner, training = self.learner, round_number is not None
        passes = self.private[:, PASSES] * training
        keys = sizes, (passes if learner.recipe else passes > 0)
        seeds = 2**52 * keyed_uniform(learner.schema.seed, "torch", self.shard.positions, round_number or 0)
        seed = torch.default_generator.manual_seed if learner.device.type == "cpu" else torch.manual_seed
        small = len(sizes) * learner.size + learner.numbers_per_row * sizes.sum() < FEWEST_THREADED
        with learner.own_randomness(), _threads(1 if small else torch.get_num_threads()):
            for group in alike(np.flatnonzero(sizes), *keys):
                learner.set_mode(training, one_row=sizes[group[0]] == 1)
                numbers = learner.size + learner.numbers_per_row * min(int(sizes[group[0]]), MOST_ROWS)
                for stack in np.array_split(
                    group, min(len(group), 1 + len(group) * numbers // STACKED_NUMBERS)
                ):
                    pays = len(stack) >= FEWEST_STACKED and numbers <= HEAVIEST_STACKED
                    if (pays or self.settings.vectorize) and self._stacked(work, stack, training):
                        continue
                    for client in stack.tolist():
                        seed(int(seeds[client]))
                        with blame(self.shard.ids[client], round_number):
                            work(client)

    def _stacked(self, work: Callable[[Clients], None], stack: Array, training: bool) -> bool:
        """Try `work` under vmap, which refuses dropout, recurrent layers and branches on the data."""
        learner, demanded = self.learner, self.settings.vectorize
        if training and learner.recipe and not learner.recipe.elementwise:
            if demanded:
                raise InputError("this optimizer cannot serve several clients at once; leave vectorize out")
            return False
        if not learner.stackable:
            return False
        try:
            with warnings.catch_warnings():
                if not demanded:  # vmap would loop over the clients itself
                    warnings.filterwarnings("error", "There is a performance drop")
                work(stack)
        except Exception as error:
            if demanded:
                error.add_note(
                    "raised under torch.func.vmap; leave vectorize out to train the clients one by one"
                )
                raise
            learner.stackable = False  # a fault of the user's own comes up again in the loop, with its client
        return learner.stackable


def _in_parts(
    data: tuple[Tensor, Tensor], rows: Rows, clients: Clients
) -> Iterator[tuple[float, list[Tensor]]]:
    """The rows of clients of equal size, a few at a time, with each part's share."""
    count = int(np.max(rows.counts[clients]))
    for first in range(0, count, MOST_ROWS):
        ranks = np.arange(first, min(first + MOST_ROWS, count))
        yield len(ranks) / count, take(data, np.add.outer(rows.offsets[clients], ranks))


@contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
