"""Any `torch.optim` optimiser, with each client's state kept as numbers between rounds."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, optim

from fedgtv.errors import InputError, unknown
from fedgtv.models.pytorch.layout import Tensors

USUAL_STEP = 0.1  # plain SGD's default, and about what adaptive optimisers amount to
NAMED = {
    name.casefold(): kind
    for name, kind in vars(optim).items()
    if isinstance(kind, type) and optim.Optimizer in kind.__mro__[1:]
}
# These treat every number alone, so one instance can serve the stacked tensors of many clients.
ELEMENTWISE = {
    "sgd",
    "adam",
    "adamw",
    "adamax",
    "nadam",
    "radam",
    "adagrad",
    "adadelta",
    "rmsprop",
    "rprop",
    "asgd",
}


class Recipe:
    """`state` has an example of each tensor that the optimiser keeps, by (parameter, key).

    An optimiser that keeps anything but tensors, as L-BFGS does, starts afresh in every round.
    """

    def __init__(
        self, spec: str | Callable[..., Any], learning_rate: float | None, parameters: Tensors
    ) -> None:
        if isinstance(spec, str) and spec.casefold() not in NAMED:
            raise unknown("optimizer", spec, NAMED)
        make = NAMED[spec.casefold()] if isinstance(spec, str) else spec
        if learning_rate is not None and not isinstance(make, type | partial):
            raise InputError(
                "set the learning rate inside the optimizer function, and leave learning_rate out"
            )
        self._make = make if learning_rate is None else partial(make, lr=learning_rate)
        trial = {name: tensor.detach().clone().requires_grad_() for name, tensor in parameters.items()}
        optimizer = self._make(list(trial.values()))
        if not isinstance(optimizer, optim.Optimizer):
            raise InputError(
                f"the optimizer function returned a {type(optimizer).__name__}, not an optimiser"
            )
        for tensor in trial.values():
            tensor.grad = torch.ones_like(tensor)
        optimizer.step(lambda: 0.0)
        state = {(name, key): value for name in trial for key, value in optimizer.state[trial[name]].items()}
        self.state = state if all(isinstance(value, Tensor) for value in state.values()) else {}
        self.elementwise = type(optimizer) in {NAMED[name] for name in ELEMENTWISE}
        self._shared_keys = {key for key in ("step", "mu_product", "eta", "mu") if self.elementwise}
        group = optimizer.param_groups[0]
        is_sgd = isinstance(optimizer, optim.SGD)
        self.step = float(group["lr"]) / max(1 - group["momentum"], 0.01) if is_sgd else USUAL_STEP
        """About how far a unit gradient moves a parameter in one step."""

    def resume(self, parameters: Tensors, state: Tensors, decay: float) -> optim.Optimizer:
        optimizer = self._make(list(parameters.values()))
        for group in optimizer.param_groups:
            group["lr"] = group["lr"] * decay
        for (name, key), value in state.items():
            # Stacked clients have taken equally many steps, so they agree on the counters.
            optimizer.state[parameters[name]][key] = value.flatten()[0] if key in self._shared_keys else value
        return optimizer

    def suspend(self, optimizer: optim.Optimizer, parameters: Tensors, lead: tuple[int, ...]) -> Tensors:
        return {
            (name, key): optimizer.state[parameters[name]][key].expand(lead + example.shape)
            for (name, key), example in self.state.items()
        }
