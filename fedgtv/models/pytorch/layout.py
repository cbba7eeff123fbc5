"""Named tensors as consecutive columns of a table with a row per client."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedgtv.arrays import Array
from fedgtv.models.pytorch.device import OnDevice

Tensors = dict[Any, Tensor]
Table = Any
"""A NumPy array, or an `OnDevice`."""
Clients = Array | int
"""An array of clients gives tensors a leading axis; a single client gives the module's own shapes."""


class Layout:
    """Tensors named in `as_bits` are stored 16 bits to a column, which any float holds exactly."""

    def __init__(self, examples: Mapping[Any, Tensor], start: int = 0, as_bits: Collection[Any] = ()) -> None:
        self.examples = {name: tensor.detach().clone() for name, tensor in examples.items()}
        self.as_bits = set(as_bits)
        self.columns = {}
        for name, tensor in examples.items():
            width = tensor.nbytes // 2 if name in self.as_bits else tensor.numel()
            self.columns[name] = slice(start, start := start + width)
        self.end = start

    def read(self, table: Table, clients: Clients) -> Tensors:
        """Tensors with the examples' types and devices. A single client's may be views of the table."""
        tensors = {}
        for name, example in self.examples.items():
            if isinstance(table, OnDevice):
                values = table.tensor[clients, self.columns[name]]
            else:
                values = torch.from_numpy(np.require(table[clients, self.columns[name]], requirements="W"))
            if name in self.as_bits:
                values = values.to(torch.int16).view(example.dtype)
            tensors[name] = values.reshape(values.shape[:-1] + example.shape).to(example)
        return tensors

    def write(self, table: Table, clients: Clients, tensors: Mapping[Any, Tensor]) -> None:
        """Store those of the `tensors` that have columns here."""
        for name in self.columns.keys() & tensors.keys():
            values = tensors[name].detach().reshape(*np.shape(clients), self.examples[name].numel())
            if name in self.as_bits:
                values = values.to(self.examples[name].dtype).contiguous().view(torch.int16)
            if isinstance(table, OnDevice):
                table.tensor[clients, self.columns[name]] = values.to(table.tensor)
            else:  # NumPy has no bfloat16
                values = values.float() if values.dtype == torch.bfloat16 else values
                table[clients, self.columns[name]] = values.numpy(force=True)


def inexact(tensors: Mapping[Any, Tensor], dtype: torch.dtype) -> set[Any]:
    """The names of the tensors whose values a finite float of `dtype` might not hold."""

    def fits(name: Any, tensor: Tensor) -> bool:
        if tensor.is_floating_point():
            return tensor.itemsize <= dtype.itemsize and bool(tensor.isfinite().all())
        return tensor.itemsize <= 2 or str(name).endswith("num_batches_tracked")

    return {name for name, tensor in tensors.items() if not fits(name, tensor)}
