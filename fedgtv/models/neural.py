"""The settings of PyTorch models. PyTorch itself is imported only when one is prepared for a run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

from fedgtv.errors import InputError, unknown
from fedgtv.models import class_shares
from fedgtv.models.base import Learner, Schema
from fedgtv.support import checks

LOSS_TASKS = {
    "cross_entropy": "classification",
    "binary_cross_entropy": "classification",
    "nll": "classification",
    "mse": "regression",
    "mae": "regression",
    "huber": "regression",
}
# Any other function may take probabilities or margins, to which log shares cannot be added.
LOGIT_LOSSES = {
    *("CrossEntropyLoss", "cross_entropy", "NLLLoss", "nll_loss"),
    *("BCEWithLogitsLoss", "binary_cross_entropy_with_logits"),
}


@dataclass(frozen=True, kw_only=True)
class Neural(class_shares.SkewAware):
    """How a module is trained.

    loss: a name, or a function (outputs, targets) -> mean loss. None picks "cross_entropy" or "mse".
    optimizer: a class of `torch.optim`, its name, or a function from parameters to an optimiser.
    learning_rate: by default the optimiser's own. For "sgd" that is 0.1, or one over the curvature of the
        client's loss at the start if that is less.
    decay_rounds: divides the learning rate by 1 + round / decay_rounds.
    batch_size, local_steps: a round takes `local_steps` steps, each on at most `batch_size` rows.
    personal, frozen: names of layers or parameters that each client trains for itself, or that nobody trains.
    vectorize: whether to train a node's clients together with `torch.func.vmap`; by default where it pays.
    """

    loss: str | Callable[..., Any] | None = None
    optimizer: str | Callable[..., Any] = "sgd"
    learning_rate: float | None = None
    decay_rounds: int | None = None
    batch_size: int = 32
    local_steps: int = 5
    personal: str | Sequence[str] = ()
    frozen: str | Sequence[str] = ()
    device: str = "cpu"
    vectorize: bool | None = None

    def __post_init__(self) -> None:
        if not (self.loss is None or callable(self.loss) or self.loss in LOSS_TASKS):
            raise unknown("loss", self.loss, LOSS_TASKS)
        if not (isinstance(self.optimizer, str) or callable(self.optimizer)):
            raise InputError(
                "optimizer must be a name, a class, or a function from parameters to an optimiser"
            )
        if self.learning_rate is not None:
            checks.number("learning_rate", self.learning_rate, positive=True)
        if self.decay_rounds is not None:
            checks.whole("decay_rounds", self.decay_rounds)
        if self.vectorize is not None:
            checks.flag("vectorize", self.vectorize)
        class_shares.check(self.class_shares)
        checks.whole("batch_size", self.batch_size)
        checks.whole("local_steps", self.local_steps)

    @property
    def task(self) -> str | None:
        return LOSS_TASKS[self.loss] if isinstance(self.loss, str) else None

    @property
    def _has_logits(self) -> bool:
        if callable(self.loss):
            return getattr(self.loss, "__name__", type(self.loss).__name__) in LOGIT_LOSSES
        return self.task != "regression"

    def _learner(self, make_module: Callable[[], Any], schema: Schema) -> Learner:
        from fedgtv.models.pytorch.learner import TorchLearner

        return TorchLearner(make_module, self, schema)


@dataclass(frozen=True, init=False)
class Torch(Neural):
    """Any `torch.nn.Module`. `make_module()` is called under the run's seed, and all clients start from it.

    The keyword settings are those of `Neural`.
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
    """Dense ReLU layers of the `hidden` widths, named "body", and a linear "head"."""

    hidden: Sequence[int] = (32,)

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_widths("hidden", self.hidden)

    def prepare(self, schema: Schema) -> Learner:
        from fedgtv.models.pytorch.networks import mlp

        return self._learner(lambda: mlp(schema, self.hidden, self.loss), schema)


@dataclass(frozen=True)
class CNN(Neural):
    """A 3 x 3 convolution, pooling and ReLU for each of `channels` ("body"), and a linear "head"."""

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
