"""Which clients run together: stacked under `vmap` where that is right and pays, and else one by one."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedgtv.arrays import Array, keyed_uniform
from fedgtv.data.randomness import borrowed_generators, seed_generators
from fedgtv.errors import InputError
from fedgtv.models.base import Shard
from fedgtv.models.pytorch.layout import Clients
from fedgtv.models.pytorch.network import Network
from fedgtv.models.pytorch.stacking import Loaded, agrees_with_loop
from fedgtv.models.user_code import alike, blame

STACKED_NUMBERS = 2**23  # parameters and activations of the clients in one stack; more would leave the cache
FEWEST_STACKED = 4
HEAVIEST_STACKED = 400_000  # numbers of one client; past this, a loop is as fast
FEWEST_THREADED = 2_000_000  # numbers; below this threads gain little, and on busy cores they stall
CHECKED_CLIENTS = 4


@dataclass(frozen=True)
class Job:
    """`work` for all clients that have rows. It must change nothing until it can no longer fail.

    sizes: each client's rows in one forward pass. keys: what else stacked clients must agree on.
    sample: a batch on which to check the stack against the loop. round_number: None outside training.
    """

    work: Callable[[Clients], None]
    load: Callable[[Clients], Loaded]
    sample: Callable[[Array], list[Tensor]]
    sizes: Array
    keys: tuple[Array, ...] = ()
    round_number: int | None = None


def run(network: Network, shard: Shard, job: Job) -> None:
    """Only clients with equal batch sizes are stacked, since padding would alter batch statistics."""
    sizes, per_row, size = job.sizes, network.trial.numbers_per_row, network.coupled.end
    seeds = 2**52 * keyed_uniform(network.schema.seed, "torch", shard.positions, job.round_number or 0)
    small = len(sizes) * size + per_row * sizes.sum() < FEWEST_THREADED
    threads = _threads(1 if small else torch.get_num_threads())
    with borrowed_generators(network.device), threads, network.watching_constants():
        network.set_mode(training=False)
        for group in alike(np.flatnonzero(sizes), sizes, *job.keys):
            numbers = size + per_row * min(int(sizes[group[0]]), network.most_rows)
            for stack in np.array_split(group, min(len(group), 1 + len(group) * numbers // STACKED_NUMBERS)):
                pays = len(stack) >= FEWEST_STACKED and numbers <= HEAVIEST_STACKED
                if (pays or network.settings.vectorize) and _stacked(network, job, stack):
                    continue
                for client in stack.tolist():
                    seed_generators(int(seeds[client]), network.device)
                    with blame(shard.ids[client], job.round_number):
                        job.work(client)


def _stacked(network: Network, job: Job, stack: Array) -> bool:
    """Try the work under vmap, which refuses dropout, recurrent layers and branches on the data."""
    demanded, training = network.settings.vectorize, job.round_number is not None
    mode = training, training and bool(job.sizes[stack[0]] == 1)
    if training and network.recipe and not network.recipe.elementwise:
        if demanded:
            raise InputError("this optimizer cannot serve several clients at once; leave vectorize out")
        return False
    if demanded is False or not (demanded or network.stacks.get(mode, True)):
        return False
    try:
        if not network.stacks.get(mode):
            _check(job, stack[:CHECKED_CLIENTS], may_be_slow=bool(demanded))
            if len(stack) > 1:
                network.stacks[mode] = True
        job.work(stack)
    except Exception as error:
        if demanded:
            error.add_note(
                "raised under torch.func.vmap; leave vectorize out to train the clients one by one"
            )
            raise
        network.stacks[mode] = False  # a fault of the user's own comes up again in the loop, with its client
        return False
    return True


def _check(job: Job, clients: Array, may_be_slow: bool) -> None:
    with warnings.catch_warnings():
        if not may_be_slow:  # vmap would loop over the clients itself
            warnings.filterwarnings("error", "There is a performance drop")
        if not agrees_with_loop(job.load, clients, job.sample(clients)):
            raise InputError("stacked clients get other gradients than in a plain loop; leave vectorize out")


@contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
