"""Named tensors as consecutive columns of an array with a row per client."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedgtv.arrays import Array

Tensors = dict[Any, Tensor]
OFFSETS = ".offsets"  # no tensor of a module can have this name
Clients = Array | int
"""An array of clients gives tensors a leading axis; a single client gives the module's own shapes."""


class Layout:
    def __init__(self, examples: Mapping[Any, Tensor], start: int = 0) -> None:
        self.examples = {name: tensor.detach() for name, tensor in examples.items()}
        self.columns = {}
        for name, tensor in examples.items():
            self.columns[name] = slice(start, start := start + tensor.numel())
        self.end = start

    def read(self, array: Array, clients: Clients) -> Tensors:
        """Copies, with the examples' types and devices."""
        tensors = {}
        for name, example in self.examples.items():
            values = array[clients, self.columns[name]]
            values = values.copy() if isinstance(clients, int) else values
            tensors[name] = torch.from_numpy(values.reshape(values.shape[:-1] + example.shape)).to(example)
        return tensors

    def write(self, array: Array, clients: Clients, tensors: Mapping[Any, Tensor]) -> None:
        for name, columns in self.columns.items():
            shape = (*np.shape(clients), columns.stop - columns.start)
            array[clients, columns] = tensors[name].numpy(force=True).reshape(shape)
