"""One function on a single client, or under `vmap` on a stack of them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedgtv.arrays import Array
from fedgtv.models.pytorch.layout import Clients


class WeightFirst(TorchFunctionMode):
    """Computes a linear layer as (W x')'.

    Under vmap, x W' yields W's gradient transposed, and adding that to W costs as much as the product.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not functional.linear or len(args) != 3 or args[0].ndim != 2 or args[1].ndim != 2:
            return func(*args, **(kwargs or {}))
        X, weight, bias = args
        return (weight @ X.T if bias is None else weight @ X.T + bias[:, None]).T


def over_clients(function: Callable[..., Any], clients: Clients) -> Callable[..., Any]:
    def in_stack(*arguments: Any) -> Any:
        with WeightFirst():
            return function(*arguments)

    return function if isinstance(clients, int) else torch.func.vmap(in_stack)


def take(data: tuple[Tensor, Tensor], chosen: Array) -> list[Tensor]:
    """The features and targets of the `chosen` rows, which may have a leading axis of clients."""
    index = torch.from_numpy(chosen.ravel()).to(data[0].device)
    return [tensor.index_select(0, index).unflatten(0, chosen.shape) for tensor in data]
