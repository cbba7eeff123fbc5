"""The settings of PyTorch models. PyTorch itself is imported only when one is prepared for a run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

from fedgtv.errors import InputError, unknown
from fedgtv.models.base import Learner, Schema
from fedgtv.models.training import Training
from fedgtv.support import checks


@dataclass(frozen=True, kw_only=True)
class Neural(Training):
    """A model that makes a PyTorch module."""

    def _learner(self, make_module: Callable[[], Any], schema: Schema) -> Learner:
        from fedgtv.models.pytorch.learner import TorchLearner

        return TorchLearner(make_module, self, schema)


@dataclass(frozen=True, init=False)
class Torch(Neural):
    """Any `torch.nn.Module` as every client's model.

    Parameters
    ----------
    make_module : callable
        Returns the module. It is called under the run's seed, and all clients start from its weights.
    loss : str or callable, default="cross_entropy"
        Or "binary_cross_entropy", "nll", "mse", "mae", "huber", or a function ``(outputs, targets)``.
    optimizer : str, class or callable, default="sgd"
        A class of `torch.optim`, its name, or a function from the parameters to an optimiser.
    learning_rate : float, optional
        By default the optimiser's. For "sgd" that is 0.1, or one over the starting curvature if that is less.
    decay_rounds : int, optional
        Divides the learning rate by ``1 + round / decay_rounds``. It is 200 where "sgd" runs at its default
        rate on mini-batches; otherwise the rate is constant by default.
    batch_size : int, default=32
    local_steps, local_epochs : int, optional
        The length of a round, in steps or in passes over a client's rows. The default is 10 steps.
    personal, frozen : str or list of str
        Names of the layers or parameters that each client trains for itself, or that nobody trains.
    class_shares : bool or list of float, optional
        Whether each client adds the logs of its own class shares to the outputs. By default the method
        decides. A list gives the pseudo-counts that smooth the shares.
    device : str, default="cpu"
    vectorize : bool, optional
        Whether to train a node's clients together with `torch.func.vmap`; by default where it pays.

    Examples
    --------
    >>> from torch import nn
    >>> model = Torch(lambda: nn.Linear(64, 10), optimizer="adam", local_epochs=1)
    """

    make_module: Callable[[], Any]

    def __init__(self, make_module: Callable[[], Any], loss: Any = "cross_entropy", **settings: Any) -> None:
        if hasattr(type(make_module), "named_parameters") or not callable(make_module):
            raise InputError(
                "Torch takes a function that makes the module, such as `lambda: nn.Linear(4, 2)`"
            )
        for name in settings.keys() - (known := {setting.name for setting in fields(Neural)}):
            raise unknown("Torch setting", name, sorted(known))
        super().__init__(loss=loss, **settings)
        object.__setattr__(self, "make_module", make_module)

    def prepare(self, schema: Schema) -> Learner:
        return self._learner(self.make_module, schema)


@dataclass(frozen=True)
class MLP(Neural):
    """Dense ReLU layers of the `hidden` widths, named "body", and a linear "head".

    Parameters
    ----------
    hidden : list of int, default=(32,)
    **settings
        Those of `Torch`. The loss follows from the target.

    Examples
    --------
    >>> model = MLP(hidden=[64, 32], personal="head")
    """

    hidden: Sequence[int] = (32,)

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_widths("hidden", self.hidden)

    def prepare(self, schema: Schema) -> Learner:
        from fedgtv.models.pytorch.networks import mlp

        return self._learner(lambda: mlp(schema, self.hidden, self.loss), schema)


@dataclass(frozen=True)
class CNN(Neural):
    """A 3 x 3 convolution, pooling and ReLU for each of `channels` ("body"), and a linear "head".

    Parameters
    ----------
    channels : list of int, default=(8, 16)
    batch_norm : bool, default=False
    **settings
        Those of `Torch`. The loss follows from the target.

    Examples
    --------
    >>> model = CNN(channels=[16, 32], batch_norm=True)
    """

    channels: Sequence[int] = (8, 16)
    batch_norm: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_widths("channels", self.channels)
        checks.flag("batch_norm", self.batch_norm)

    def prepare(self, schema: Schema) -> Learner:
        from fedgtv.models.pytorch.networks import cnn

        return self._learner(lambda: cnn(schema, self.channels, self.batch_norm, self.loss), schema)


def _check_widths(name: str, widths: Any) -> None:
    if not isinstance(widths, list | tuple):
        raise InputError(f"{name} must be a list of widths, such as [32, 16], not {widths!r}")
    for width in widths:
        checks.whole(f"each width in {name}", width)
