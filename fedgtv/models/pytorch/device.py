"""Arrays that stay on an accelerator between rounds."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedgtv.arrays import Array


@dataclass(frozen=True, eq=False)
class OnDevice:
    """A tensor where the engine expects an array. Only what is read from it comes to the host."""

    tensor: Tensor

    @classmethod
    def of(cls, array: Any, device: torch.device) -> "OnDevice":
        return array if isinstance(array, cls) else cls(torch.tensor(array, device=device))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    def __len__(self) -> int:
        return len(self.tensor)

    def copy(self) -> "OnDevice":
        return OnDevice(self.tensor.clone())

    def __getitem__(self, index: Any) -> Array:
        return to_host(self.tensor[index])

    def __setitem__(self, index: Any, values: Any) -> None:
        self.tensor[index] = torch.tensor(values).to(self.tensor)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(to_host(self.tensor), dtype)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        """The engine's inner products run on the device, and anything else on a copy."""
        if function is np.einsum and all(isinstance(array, OnDevice) for array in arguments[1:]):
            return to_host(torch.einsum(arguments[0], *(array.tensor for array in arguments[1:])))
        return function(*map(_on_host, arguments), **keywords)


def to_host(tensor: Tensor) -> Array:
    return tensor.to("cpu", copy=True).numpy()


def _on_host(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_on_host, value))
    return np.asarray(value) if isinstance(value, OnDevice) else value
