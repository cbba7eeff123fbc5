"""What an operation sees on a node: the clients that take part, and their models."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from fedgtv.arrays import Array
from fedgtv.config.options import Plan
from fedgtv.data import Rows
from fedgtv.errors import InputError
from fedgtv.models.base import Learner, Losses, Schema


@dataclass
class LocalClients:
    """The clients of one node that take part in an operation. Every array has a row for each of them.

    Attributes
    ----------
    losses : Losses
        Their local losses, with ``gradient(W)``, ``value(W)`` and ``proximal(anchor, strength, W, number)``.
    learner : Learner
        The model, sized for the data: ``size``, ``initial()``, ``convex`` and what it ``offers``.
    schema : Schema
        The task, the number of classes, the shape of a row and the run's seed.
    plan : Plan
        The run's options.
    round : int
        The round of `Clients.rounds`, from 1; outside such a loop, 0.
    rows : callable
        ``rows("train")``, ``rows("validation")`` or ``rows("test")`` gives their encoded rows.
    """

    losses: Losses
    learner: Learner
    schema: Schema
    plan: Plan
    round: int
    rows: Callable[[str], Rows]

    @property
    def counts(self) -> Array:
        """Each client's number of training rows."""
        return self.losses.shard.rows.counts

    @property
    def positions(self) -> Array:
        """Each client's position in the federation. Key random draws by it, never by the node."""
        return self.losses.shard.positions

    def reported_losses(self, W: Array) -> tuple[Array, Array]:
        """The losses and gradients at `W`, as the clients report them to the coordinator."""
        return self.losses.value(W), self.losses.gradient(W)


@dataclass
class LocalModels:
    """The models of the clients that take part in an operation. Changes stay on the node.

    Attributes
    ----------
    parameters : ndarray of shape (clients, size)
    personal : ndarray of shape (clients, personal size)
        Personal layers, buffers and optimiser state. The losses read and update it by themselves.
    state : dict of ndarray
        Whatever else the method keeps, each with a row for each client. A client that has not yet taken
        part holds zeros.
    """

    parameters: Array
    personal: Array
    state: dict[str, Array] = field(default_factory=dict)

    @classmethod
    def initial(cls, learner: Learner, n_clients: int) -> "LocalModels":
        starts = learner.initial(), learner.initial_private()
        return cls(np.tile(starts[0], (n_clients, 1)), np.tile(starts[1], (n_clients, 1)))

    def take(self, places: Array) -> "LocalModels":
        state = {name: array[places] for name, array in self.state.items()}
        return LocalModels(self.parameters[places], self.personal[places], state)

    def put(self, places: Array, part: "LocalModels") -> None:
        """Write back what `take` gave, after an operation has changed it."""
        self.parameters[places], self.personal[places] = part.parameters, part.personal
        for name, array in part.state.items():
            if name not in self.state:
                self.state[name] = np.zeros((len(self.parameters), *array.shape[1:]), array.dtype)
            self.state[name][places] = array

    def settle(self, shape: tuple[int, ...], operation: str) -> None:
        """Check what an operation has left, and make each array one of its own that can be written to."""
        if np.shape(self.parameters) != shape:
            raise InputError(f"{operation} left parameters of shape {np.shape(self.parameters)}, not {shape}")
        self.parameters = np.require(self.parameters, requirements="W")
        kept = [self.parameters]
        for name, array in self.state.items():
            if np.shape(array)[:1] != shape[:1]:
                raise InputError(f"{operation} left state[{name!r}] without a row for each client")
            shared = any(np.may_share_memory(array, other) for other in kept)
            self.state[name] = np.array(array) if shared else np.require(array, requirements="W")
            kept.append(self.state[name])
