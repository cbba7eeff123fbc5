"""What hostile and corrupted clients give out in place of their vectors."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedgtv.arrays import Array, keyed_normal
from fedgtv.config.conditions import Conditions
from fedgtv.models.base import Learner, Shard

FIT_PASSES = 5


@dataclass
class Attackers:
    """The hostile and corrupted among a node's clients. `n_clients` is the size of the federation."""

    conditions: Conditions
    seed: int
    n_clients: int
    learner: Learner
    shard: Shard

    def __post_init__(self) -> None:
        masks = self.conditions.liars(self.seed, self.n_clients)
        self.hostile, self.corrupted = (mask[self.shard.positions] for mask in masks)
        self.lying = self.hostile | self.corrupted

    def sent(self, W: Array, time: int) -> Array:
        """W as the others get it."""
        if not self.lying.any():
            return W
        told = W.copy()
        told[self.corrupted] += self._noise(
            self.shard.positions[self.corrupted], "corruption", time, W.shape[1]
        )
        lie = self._lie if W.shape[1] == self.learner.size else self._other_lie(W[self.hostile])
        told[self.hostile] = lie + (W[self.hostile] if self.conditions.attack == "drag" else 0)
        return told

    @cached_property
    def _lie(self) -> Array:
        clients, start = self.shard.positions[self.hostile], self.learner.initial()
        match self.conditions.attack:
            case "random":
                return start + self._noise(clients, "attack")
            case "collude":
                return start + self._noise(0 * clients, "attack")
            case "drag":
                return self._noise(0 * clients, "attack")
        return start - self.conditions.magnitude * (self._local_fits()[self.hostile] - start)

    def _other_lie(self, true: Array) -> Array:
        """For a vector that is no whole model: the same attacks, about the origin."""
        if self.conditions.attack == "flip":
            return -self.conditions.magnitude * true
        clients = self.shard.positions[self.hostile] * (self.conditions.attack == "random")
        return self._noise(clients, "attack", length=true.shape[1])

    def _local_fits(self) -> Array:
        losses = self.learner.losses(self.shard.where(self.hostile[self.shard.rows.owner]))
        W = np.tile(self.learner.initial(), (len(self.hostile), 1))
        for number in range(1, 1 + FIT_PASSES):
            W = losses.proximal(W, np.zeros(len(W)), W, number)
        return W

    def _noise(self, clients: Array, purpose: str, time: int = 0, length: int = 0) -> Array:
        """Vectors of length `magnitude` in random directions."""
        noise = keyed_normal(
            self.seed, purpose, clients[:, None], time, np.arange(length or self.learner.size)
        )
        return noise * (self.conditions.magnitude / np.linalg.norm(noise, axis=1, keepdims=True))
