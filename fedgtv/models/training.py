"""How a PyTorch module is trained."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedgtv.arrays import Array
from fedgtv.errors import InputError, unknown
from fedgtv.models import class_shares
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
USUAL_STEPS, USUAL_DECAY_ROUNDS = 10, 200


@dataclass(frozen=True, kw_only=True)
class Training(class_shares.SkewAware):
    """The settings that `Torch` documents."""

    loss: str | Callable[..., Any] | None = None
    optimizer: str | Callable[..., Any] = "sgd"
    learning_rate: float | None = None
    decay_rounds: int | None = None
    batch_size: int = 32
    local_steps: int | None = field(default=None, metadata={"digested_as": 5})  # the default of version 0.1
    local_epochs: int | None = field(default=None, metadata={"digested_when_set": True})
    personal: str | Sequence[str] = ()
    frozen: str | Sequence[str] = ()
    device: str = "cpu"
    vectorize: bool | None = None

    def __post_init__(self) -> None:
        if not (self.loss is None or callable(self.loss) or self.loss in LOSS_TASKS):
            raise unknown("loss", self.loss, LOSS_TASKS)
        if isinstance(self.loss, type):
            raise InputError(f"loss is a class; pass an instance of it, as in {self.loss.__name__}()")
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
        for name in ("local_steps", "local_epochs"):
            if getattr(self, name) is not None:
                checks.whole(name, getattr(self, name))
        if self.local_steps and self.local_epochs:
            raise InputError("give local_steps or local_epochs, not both")

    @property
    def steps(self) -> int:
        """Steps in a round, unless `local_epochs` is set."""
        return self.local_steps or USUAL_STEPS

    def halving_rounds(self, counts: Array) -> Array:
        """For clients with these numbers of rows, the round by which the learning rate has halved."""
        if self.decay_rounds:
            return np.full(len(counts), float(self.decay_rounds))
        automatic = self.learning_rate is None and self.optimizer == "sgd"
        # Only the noise of mini-batches calls for a decay.
        return np.where(automatic & (counts > self.batch_size), USUAL_DECAY_ROUNDS, np.inf)

    @property
    def task(self) -> str | None:
        return LOSS_TASKS[self.loss] if isinstance(self.loss, str) else None

    @property
    def _has_logits(self) -> bool:
        if callable(self.loss):
            return getattr(self.loss, "__name__", type(self.loss).__name__) in LOGIT_LOSSES
        return self.task != "regression"
