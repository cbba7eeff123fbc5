"""How a module's outputs become a loss and scores."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedgtv.arrays import Array
from fedgtv.errors import InputError
from fedgtv.models.base import Schema

ROW_LOSSES: dict[str, Callable[..., Tensor]] = {
    # Under vmap, PyTorch's own cross_entropy and nll_loss go through slow Python code. With few classes,
    # softmax is also several times faster when the rows are the last axis.
    "cross_entropy": lambda outputs, y: -outputs.T.log_softmax(dim=0).gather(0, y[None]),
    "binary_cross_entropy": partial(functional.binary_cross_entropy_with_logits, reduction="none"),
    "nll": lambda outputs, y: -outputs.gather(1, y[:, None]),
    "mse": partial(functional.mse_loss, reduction="none"),
    "mae": partial(functional.l1_loss, reduction="none"),
    "huber": partial(functional.huber_loss, reduction="none"),
}


def shifted(outputs: Tensor, offsets: Tensor, normalise: bool) -> Tensor:
    """Log probabilities must be normalised again; logits need not."""
    return (outputs + offsets).log_softmax(dim=1) if normalise else outputs + offsets


class Objective:
    def __init__(self, loss: str | Callable[..., Tensor] | None, schema: Schema, width: int) -> None:
        self.schema, self.width, self.single = schema, width, width == 1
        self._check_width(loss)
        loss = loss or ("mse" if schema.task == "regression" else "cross_entropy")
        self._by_row = isinstance(loss, str)
        self._loss = ROW_LOSSES[loss] if isinstance(loss, str) else loss
        name = loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
        self.takes_log_probabilities = name in ("nll", "nll_loss", "NLLLoss")

    def loss(self, outputs: Tensor, y: Tensor, row_weights: Tensor | None = None) -> Tensor:
        if row_weights is not None:
            return (row_weights * self.row_losses(outputs, y)).mean()
        loss = self._apply(outputs, y)
        return loss.mean() if loss.ndim else loss

    def row_losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        if self._by_row:
            return self._apply(outputs, y).flatten()
        return torch.stack([self.loss(*row) for row in zip(outputs.split(1), y.split(1), strict=True)])

    def scores(self, outputs: Tensor) -> Tensor:
        """Values (rows,), or a score for each class of the data."""
        if self.schema.task == "regression":
            return outputs.flatten()
        if self.single:
            outputs = torch.stack([torch.zeros_like(outputs.flatten()), outputs.flatten()], dim=1)
        return outputs[:, : self.schema.n_classes]

    def output_offsets(self, by_class: Array) -> Array:
        """Offsets for each output, from those for each class."""
        padding = [(0, 0)] * (by_class.ndim - 1) + [(0, max(self.width, 2) - by_class.shape[-1])]
        padded = np.pad(by_class, padding)
        return np.diff(padded) if self.single else padded

    def _apply(self, outputs: Tensor, y: Tensor) -> Tensor:
        # Targets take the shape of a single output, or the loss would broadcast one against the other.
        return self._loss(outputs, y.reshape(outputs.shape) if self.single else y)

    def _check_width(self, loss: object) -> None:
        width, n_classes = self.width, self.schema.n_classes
        if self.schema.task == "regression":
            if not self.single:
                raise InputError(f"the module has {width} outputs, but a regression needs 1")
        elif loss == "binary_cross_entropy":
            if not self.single or n_classes > 2:
                raise InputError(f"{loss} needs 1 output and 2 classes, not {width} and {n_classes}")
        elif width < max(n_classes, 2) and not (callable(loss) and n_classes <= 2):
            raise InputError(
                f"the module has {width} outputs for {n_classes} classes; give it one a class, "
                "or for a regression set loss='mse' or the data's task"
            )
