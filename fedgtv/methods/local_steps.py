"""Local training as the papers have it: a number of plain steps, on all of the model or on a part."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedgtv.arrays import Array
from fedgtv.evaluation.tuning import Candidates
from fedgtv.federation.clients import Clients
from fedgtv.federation.local import LocalClients, LocalModels
from fedgtv.federation.operation import Operation
from fedgtv.federation.replies import Each, Mean, Reduction
from fedgtv.methods.training import Baseline, stops, typical_curvature
from fedgtv.models.base import Learner, Losses
from fedgtv.models.neural import Neural


@dataclass(frozen=True, kw_only=True)
class Stepping(Baseline):
    """A method whose clients take `passes` passes a round.

    A network's pass is the model's own: its `local_steps` or `local_epochs`, at its own learning rate.
    Any other model's pass is one gradient step of size `learning_rate` on all the client's rows.
    """

    passes: int | None = None
    learning_rate: float | None = None

    def objection(self, clients: Clients) -> str | None:
        return step_objection(clients, self.learning_rate)

    def candidates(self, clients: Clients) -> dict[str, Candidates]:
        return step_candidates(clients, self.learning_rate) | super().candidates(clients)


@dataclass(frozen=True, kw_only=True)
class Proximal(Stepping):
    """A method whose clients solve a proximal problem, by any solver.

    Without a `learning_rate`, a convex model's pass is the minimiser, or a step that needs no step size.
    """

    def candidates(self, clients: Clients) -> dict[str, Candidates]:
        tuned = Baseline.candidates(self, clients) | {"rounds": stops(clients)}
        exact = clients.learner.quadratic and self.learning_rate is None
        passes = Candidates((1, 3), 1) if is_network(clients) else Candidates((1, 3, 10, 30), 3, patience=1)
        return tuned if exact else {"passes": passes} | tuned


@dataclass(frozen=True)
class Steps(Operation):
    """Train from the client's model with a pull of `strength` towards it, and send the result."""

    passes: int
    learning_rate: float | None
    strength: float = 0.0
    send: str | None = "mean"

    def run(self, node: LocalClients, models: LocalModels) -> dict[str, Reduction]:
        start, numbers = models.parameters, pass_numbers(node, self.passes)
        W = models.parameters = train(node.losses, start, numbers, self.learning_rate, start, self.strength)
        return {"parameters": Mean(W) if self.send == "mean" else Each(W)} if self.send else {}


def step_objection(clients: Clients, learning_rate: float | None) -> str | None:
    if "gradient" not in clients.learner.offers:
        return "needs a model with gradients; with an estimator, choose from local, fedavg, fedavg_ft, ditto"
    if learning_rate is not None and is_network(clients):
        return "takes a network's learning_rate from the model; set it there"
    return None


def step_candidates(clients: Clients, learning_rate: float | None) -> dict[str, Candidates]:
    if is_network(clients):
        return {"passes": Candidates((1, 3), 1), "rounds": stops(clients)}
    rates = {"learning_rate": around(0.3 / typical_curvature(clients))} if learning_rate is None else {}
    return rates | {"passes": Candidates((1, 5, 20), 5, patience=1), "rounds": stops(clients)}


def is_network(clients: Clients) -> bool:
    return isinstance(clients.base_model, Neural)


def around(middle: float) -> Candidates:
    """Values in steps of a factor of about 3, as far as 1,000 times `middle` either way."""
    return Candidates([float(f"{middle * 10 ** (level / 2):.2g}") for level in range(-6, 7)])


def pass_numbers(node: LocalClients, passes: int) -> range:
    """This round's passes. A pass's number sets its mini-batches and the learning rate's decay."""
    return range((node.round - 1) * passes + 1, node.round * passes + 1)


def train(
    losses: Losses, W: Array, numbers: range, learning_rate: float | None, anchor: Array, strength: float
) -> Array:
    """Passes on each client's mean loss + strength / 2 ||w - anchor||^2."""
    pull = strength * np.where(losses.shard.rows.counts > 0, losses.shard.weights, 1.0)
    for number in numbers:
        if learning_rate is None:
            W = losses.proximal(anchor, pull, W, number)
        else:
            with np.errstate(over="ignore", invalid="ignore"):  # the reply's check reports divergence
                W = W - learning_rate * (_of_mean_loss(losses, losses.gradient(W)) + strength * (W - anchor))
    return W


def train_columns(
    node: LocalClients, W: Array, numbers: range, learning_rate: float | None, columns: slice
) -> Array:
    """Passes that change only `columns` of the parameters. For a network they must be whole layers."""
    losses: Any = node.losses
    chosen = range(node.learner.size)[columns]
    layers = [name for name, at in _layers(node.learner).items() if at.start in chosen]
    for number in numbers:
        if learning_rate is None:
            W = losses.train(W, number, trained=layers)
        else:
            W = W.copy()
            with np.errstate(over="ignore", invalid="ignore"):
                W[:, columns] -= learning_rate * _of_mean_loss(losses, losses.gradient(W))[:, columns]
    return W


def train_weighted(
    losses: Any, W: Array, numbers: range, learning_rate: float | None, weights: Array
) -> Array:
    """Passes on the mean of each row's loss times its weight, for a network or a built-in linear model."""
    for number in numbers:
        if learning_rate is None:
            W = losses.train(W, number, row_weights=weights)
        else:
            with np.errstate(over="ignore", invalid="ignore"):
                W = W - learning_rate * _of_mean_loss(losses, _weighted(losses, weights).gradient(W))
    return W


def _weighted(losses: Any, weights: Array) -> Losses:
    """A built-in linear model's losses with a further weight on each row."""
    weighted, rows = copy.copy(losses), losses.shard.rows
    weighted.row_weights = [np.array(by_row) for by_row in losses.row_weights]
    for block, by_row in zip(losses.blocks, weighted.row_weights, strict=True):
        by_row[block.share > 0] *= weights[rows.indices_of(np.arange(rows.n_clients)[block.clients])]
    return weighted


def body_size(learner: Learner, head_layers: int) -> int:
    """How many parameters come before the last layers; 0 if the model has too few.

    A built-in linear model has two layers: its slopes and its intercepts.
    """
    starts = [at.start for at in _layers(learner).values()]
    if not head_layers:
        return learner.size
    return starts[-head_layers] if head_layers < len(starts) else 0


def head_objection(learner: Learner, head_layers: int) -> str | None:
    if body_size(learner, head_layers):
        return None
    return f"needs a model of over {head_layers} layer(s): a network, or a linear model with an intercept"


def random_starts(clients: Clients, count: int) -> Array:
    """(count, size) different initial models. Shuffling a tensor's numbers is as good as a new draw."""
    learner: Any = clients.learner
    rng = np.random.default_rng([clients.schema.seed, count])
    starts = np.tile(learner.initial(), (count, 1))
    if not is_network(clients):
        return starts + rng.normal(size=starts.shape) / np.sqrt(learner.size)
    for tensor in learner.coupled.columns.values():
        starts[1:, tensor] = rng.permuted(starts[1:, tensor], axis=1)
    return starts


def _layers(learner: Any) -> dict[str, slice]:
    if getattr(learner, "intercept", False):
        slopes = learner.size - learner.n_outputs
        return {"slopes": slice(0, slopes), "intercepts": slice(slopes, learner.size)}
    return getattr(learner, "blocks", None) or {}


def _of_mean_loss(losses: Losses, gradients: Array) -> Array:
    """`weight_by_rows` scales a client's loss, and must not scale its steps."""
    weights = losses.shard.weights
    return gradients / np.where(weights > 0, weights, 1)[:, None]
