"""The one module that serves all of a node's clients, and where each of its tensors is kept."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from fedgtv.arrays import Array
from fedgtv.data.randomness import borrowed_generators, seed_generators
from fedgtv.errors import InputError, some
from fedgtv.models.base import Schema
from fedgtv.models.pytorch import modules
from fedgtv.models.pytorch.layout import Layout, Tensors
from fedgtv.models.pytorch.objective import Objective
from fedgtv.models.pytorch.optimizers import Recipe
from fedgtv.models.pytorch.private import Private
from fedgtv.models.pytorch.trial import (
    TRIAL_ROWS,
    Trial,
    changed_by_training,
    takes_channels_last,
    try_module,
)
from fedgtv.models.training import Training

BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d
MOST_ROWS, MOST_ACTIVATIONS = 1024, 2**23  # of one client, in one forward pass outside training


class Network:
    """Trained parameters are coupled or personal. Frozen ones and constant buffers exist only in `module`."""

    def __init__(
        self, make_module: Callable[[], Any], settings: Training, schema: Schema, every_name: bool = True
    ) -> None:
        self.make_module, self.settings, self.schema = make_module, settings, schema
        self.device, self._every_name = _device(settings.device), every_name
        self.stacks: dict[tuple[bool, bool], bool] = {}
        """For each mode that has been checked, whether stacked clients get what the loop gives them."""
        self._mode = False, False
        module, self.trial = self._build()
        self.dtype = _precision(module)
        self.numpy_dtype = np.float64 if self.dtype == torch.float64 else np.float32
        self.objective = Objective(settings.loss, schema, self.trial.width)
        fitting = MOST_ACTIVATIONS // max(self.trial.numbers_per_row, 1)
        self.most_rows = min(max(fitting, settings.batch_size), MOST_ROWS)
        self.tied = any(
            len(list(tensors())) < len(list(tensors(remove_duplicate=False)))
            for tensors in (module.named_parameters, module.named_buffers)
        )
        personal = modules.named("personal", settings.personal, module, every_name)
        trained: Tensors = {
            name: tensor for name, tensor in module.named_parameters() if tensor.requires_grad
        }
        self.coupled = Layout({name: tensor for name, tensor in trained.items() if name not in personal})
        if not self.coupled.end:
            raise InputError(
                "the module has no parameter left to couple; drop a layer from `personal` or `frozen`, "
                "and for purely local training set alpha=0"
            )
        plain = isinstance(settings.optimizer, str) and settings.optimizer.casefold() == "sgd"
        with self.seeded(), warnings.catch_warnings():  # an optimiser imports SymPy, which adds a filter
            self.recipe = None if plain else Recipe(settings.optimizer, settings.learning_rate, trained)
        buffers = dict(module.named_buffers())
        own = personal & buffers.keys() | self._changed_by_training(module)
        self._frozen_sums = modules.checksums(modules.frozen_parameters(module))
        # The coordinator never runs the module, so it should not hold large frozen weights.
        if not self._frozen_sums:
            self.module = self._laid_out(module)
        del module
        if constants := modules.checksums({name: buffers[name] for name in buffers.keys() - own}):
            # A buffer that comes out differently each time must travel, so that all nodes agree on it.
            own |= modules.differing(constants, modules.checksums(dict(self._build()[0].named_buffers())))
        self.constants = buffers.keys() - own
        personal_parameters: Tensors = {name: tensor for name, tensor in trained.items() if name in personal}
        self.private = Private(personal_parameters, buffers, own, self.recipe, self.dtype)

    @cached_property
    def module(self) -> nn.Module:
        module = self._build()[0]
        if names := modules.differing(
            self._frozen_sums, modules.checksums(modules.frozen_parameters(module))
        ):
            raise InputError(
                f"make_module gives other values of {some(sorted(names))} each time, but frozen weights are "
                "never sent; load them from a file, or draw them with PyTorch's own generator"
            )
        return self._laid_out(module)

    @cached_property
    def trained(self) -> Tensors:
        """The module's own trained parameters."""
        return {name: tensor for name, tensor in self.module.named_parameters() if tensor.requires_grad}

    @cached_property
    def layers(self) -> list[nn.Module]:
        return list(self.module.modules())

    @cached_property
    def recurrent(self) -> bool:
        return any(isinstance(layer, nn.RNNBase | torch.jit.ScriptModule) for layer in self.layers)

    def inputs(self, X: Any) -> Tensor:
        X = np.ascontiguousarray(X.toarray() if sparse.issparse(X) else X)
        return torch.from_numpy(X if X.flags.writeable else X.copy()).to(self.device, self.trial.input_dtype)

    def targets(self, y: Array) -> Tensor:
        return torch.from_numpy(y).to(self.device, self.dtype if self.objective.single else torch.int64)

    def numbers(self, values: Array) -> Tensor:
        return torch.tensor(values).to(self.device, self.dtype)

    def set_mode(self, training: bool, one_row: bool = False) -> None:
        """A single row has no batch statistics, so BatchNorm then uses its running ones."""
        if self._mode != (mode := (training, training and one_row)):
            self._mode = mode
            self.module.train(training)
            for layer in self.layers if one_row else ():
                if isinstance(layer, BATCH_NORMS):
                    layer.eval()

    @contextmanager
    def seeded(self) -> Iterator[None]:
        """Draw from the run's seed, and leave the caller's random state as it was."""
        with borrowed_generators(self.device):
            seed_generators(self.schema.seed, self.device)
            yield

    @contextmanager
    def watching_constants(self) -> Iterator[None]:
        def constants() -> Tensors:
            buffers = self.module.named_buffers() if self.constants else ()
            return {name: tensor for name, tensor in buffers if name in self.constants}

        held = constants()
        before = modules.versions(held)
        yield
        if names := modules.differing(before, modules.versions(constants())):
            raise InputError(
                f"training changed the buffer {some(sorted(names))}, which a trial batch left alone; "
                "name it in personal=, so that each client keeps its own"
            )

    def _build(self) -> tuple[nn.Module, Trial]:
        with self.seeded():
            made = modules.make(self.make_module)
            frozen = (
                modules.named("frozen", self.settings.frozen, made, self._every_name)
                | modules.frozen_parameters(made).keys()
            )
            module = modules.copy_of(made, frozen).to(self.device)
            module.eval()
            return module, try_module(module, self.schema.feature_shape, _precision(module), self.device)

    def _changed_by_training(self, module: nn.Module) -> set[str]:
        if not list(module.buffers()):
            return set()
        with self.seeded():
            return changed_by_training(module, self._random_rows())

    def _laid_out(self, module: nn.Module) -> nn.Module:
        """A CPU convolves and pools faster with channels last. A user's own optimiser may not expect that."""
        if self.device.type == "cpu" and isinstance(self.settings.optimizer, str) and modules.kernels(module):
            with self.seeded():
                if takes_channels_last(module, self._random_rows()):
                    modules.lay_out_kernels(module, torch.channels_last)
        return module

    def _random_rows(self) -> Tensor:
        return torch.rand(TRIAL_ROWS, *self.schema.feature_shape).to(self.device, self.trial.input_dtype)


def _precision(module: nn.Module) -> torch.dtype:
    return torch.float64 if any(p.dtype == torch.float64 for p in module.parameters()) else torch.float32


def _device(name: str) -> torch.device:
    try:
        return torch.zeros(1, device=name).device
    except Exception as error:
        raise InputError(f"cannot use the device {name!r}: {modules.first_line(error)}") from error
