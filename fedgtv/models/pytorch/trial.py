"""What a few made-up rows show about a module."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fedgtv.errors import InputError
from fedgtv.models.pytorch.modules import (
    checksums,
    copy_of,
    differing,
    first_line,
    frozen_parameters,
    lay_out_kernels,
    logits,
    versions,
)

TRIAL_ROWS = 3
AGREEMENT = 1e-3  # relative; rounding stays well below it, and a missing or extra term well above


@dataclass(frozen=True)
class Trial:
    input_dtype: torch.dtype
    width: int
    """Outputs a row."""
    numbers_per_row: int
    """Activations a row."""


def try_module(module: nn.Module, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Trial:
    """Run the module in evaluation mode. This also builds any lazy layers."""
    sizes: list[int] = []
    hooks = [
        layer.register_forward_hook(
            lambda _, __, out: sizes.append(out.numel() if isinstance(out, Tensor) else 0)
        )
        for layer in module.modules()
        if not isinstance(layer, torch.jit.ScriptModule) and not list(layer.children())
    ]
    halves = [tensor.dtype for tensor in module.parameters() if tensor.is_floating_point()][:1]
    errors = []
    for input_dtype in dict.fromkeys([dtype, *halves, torch.int64]):  # tokens must stay integers
        try:
            with torch.no_grad():
                outputs = logits(module(torch.zeros(TRIAL_ROWS, *shape, dtype=input_dtype, device=device)))
            break
        except Exception as error:
            errors.append(error)
    else:
        raise InputError(
            f"the module failed on a trial batch with rows of shape {shape}: {first_line(errors[0])}"
        ) from errors[0]
    for hook in hooks:
        hook.remove()
    _check_outputs(outputs)
    return Trial(input_dtype, outputs[0].numel(), sum(sizes) // TRIAL_ROWS)


def _check_outputs(outputs: Any) -> None:
    if not isinstance(outputs, Tensor):
        raise InputError(
            f"the module returned a {type(outputs).__name__}; make its forward return one tensor of "
            "(rows, outputs), or a dict with that tensor under 'logits'"
        )
    if outputs.ndim not in (1, 2) or len(outputs) != TRIAL_ROWS:
        raise InputError(
            f"the module returned shape {tuple(outputs.shape)} for {TRIAL_ROWS} rows; "
            "it must return (rows, outputs)"
        )


def changed_by_training(module: nn.Module, X: Tensor) -> set[str]:
    """The buffers that a forward pass in training mode writes to, tried on a copy."""
    module = copy_of(module, frozen_parameters(module))
    before = dict(module.named_buffers())
    stamps, sums = versions(before), checksums(before)
    try:
        with torch.no_grad():
            module.train()
            module(X)
    except Exception:
        return set(before)  # a fault of the user's own comes up again in training, with its client
    after = dict(module.named_buffers())
    for name, tensor in before.items():
        if name not in after or after[name].shape != tensor.shape:
            raise reshaped(name)
    return differing(stamps, versions(after)) | differing(sums, checksums(after))


def takes_channels_last(module: nn.Module, X: Tensor) -> bool:
    """Whether the module gets the same gradients with channels last in memory, which `view` may not allow."""

    @torch.enable_grad()
    def gradient(memory_format: torch.memory_format, training: bool) -> Tensor:
        copied = copy_of(module, frozen_parameters(module))
        lay_out_kernels(copied, memory_format)
        copied.train(training)
        trained = [tensor for tensor in copied.parameters() if tensor.requires_grad]
        slopes = torch.autograd.grad(
            logits(copied(X.clone())).square().sum(), trained, materialize_grads=True
        )
        return torch.cat([slope.flatten() for slope in slopes])

    try:
        gradient(torch.channels_last, training=True)
        found, expected = gradient(torch.channels_last, False), gradient(torch.contiguous_format, False)
    except Exception:
        return False
    return bool((found - expected).norm() <= AGREEMENT * expected.norm())


def reshaped(buffer: str) -> InputError:
    return InputError(
        f"training changes the shape of the buffer {buffer!r}; give it its final shape from the start"
    )
