"""What the models that run the user's code have in common."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from fedgtv.arrays import Array
from fedgtv.errors import RunError
from fedgtv.models.base import Losses


class SteppedLosses(Losses):
    """Losses whose local pass takes a few steps. Their learner offers "reach"."""

    @property
    def accelerator(self) -> Any:
        """The PyTorch device that trains the model, unless that is the CPU."""
        return None

    @abstractmethod
    def reach(self) -> Array:
        """(clients,): about how far a unit gradient moves w in one pass; infinite without rows."""

    def proximal_in_place(self, anchor: Array, strength: Array, at: Array, round_number: int) -> Array:
        """`proximal`, free to reuse the memory of `anchor`."""
        return self.proximal(anchor, strength, at, round_number)


@contextmanager
def blame(client: object, round_number: int | None = None, others: int = 0) -> Iterator[None]:
    """Let an exception through with its own type and traceback, and a note that says whose it is."""
    try:
        yield
    except Exception as error:
        when = "" if round_number is None else f" in round {round_number}"
        batch = f", or one of the {others} batched with it" if others else ""
        error.add_note(f"raised{when} by the model of client {str(client)!r}{batch}")
        raise


def diverged(client: object, round_number: int, remedy: str) -> RunError:
    return RunError(f"client {str(client)!r} diverged in round {round_number}; {remedy}")


def alike(clients: Array, *keys: Array) -> list[Array]:
    """Split `clients` into those that agree on every key. A key has an entry for each client of the shard."""
    if not len(clients):
        return []
    table = np.stack([key[clients] for key in keys])
    order = np.lexsort(table)
    return np.split(clients[order], 1 + np.flatnonzero(np.diff(table[:, order]).any(axis=0)))
