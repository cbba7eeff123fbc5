"""A client's class shares as part of a module that is handed to the user."""

from collections.abc import MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from fedgtv.models.pytorch.modules import logits
from fedgtv.models.pytorch.objective import shifted


def with_offsets(module: nn.Module, offsets: Tensor, normalise: bool) -> nn.Module:
    """The module with a buffer `class_offsets`, which a hook adds to its outputs."""
    if isinstance(module, torch.jit.ScriptModule):  # it takes neither new buffers nor hooks
        module = nn.Sequential(module).eval()
    module.register_buffer("class_offsets", offsets)
    module.register_forward_hook(_add_and_normalise if normalise else _add)
    return module


def _add(module: Any, inputs: Any, returned: Any, normalise: bool = False) -> Any:
    outputs = shifted(logits(returned), module.class_offsets, normalise)
    if isinstance(returned, MutableMapping):
        returned["logits"] = outputs
        return returned
    return outputs


def _add_and_normalise(module: Any, inputs: Any, returned: Any) -> Any:
    return _add(module, inputs, returned, normalise=True)
