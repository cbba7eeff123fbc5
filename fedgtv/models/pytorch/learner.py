"""A module sized for the data: which tensors go where, and how its outputs and loss are read."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional

from fedgtv.arrays import Array
from fedgtv.errors import InputError, unknown
from fedgtv.models import class_shares
from fedgtv.models.base import Learner, Losses, Schema, Shard
from fedgtv.models.neural import Neural
from fedgtv.models.pytorch.layout import OFFSETS, Clients, Layout, Tensors
from fedgtv.models.pytorch.losses import MOST_ROWS, TorchLosses
from fedgtv.models.pytorch.optimizers import Recipe

LOSSES: dict[str, Callable[..., Tensor]] = {
    # Under vmap, PyTorch's own cross_entropy and nll_loss go through slow Python code. With few classes,
    # softmax is also several times faster when the rows are the last axis.
    "cross_entropy": lambda outputs, y: -outputs.T.log_softmax(dim=0).gather(0, y[None]),
    "binary_cross_entropy": functional.binary_cross_entropy_with_logits,
    "nll": lambda outputs, y: -outputs.gather(1, y[:, None]),
    "mse": functional.mse_loss,
    "mae": functional.l1_loss,
    "huber": functional.huber_loss,
}
BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d
TRIAL_ROWS = 3


class TorchLearner(Learner):
    """A private row holds personal parameters, buffers, optimiser state, the step size and a pass count."""

    offers = frozenset({"gradient", "reach"})

    def __init__(self, make_module: Callable[[], Any], settings: Neural, schema: Schema) -> None:
        self.settings, self.schema, self.device = settings, schema, _device(settings.device)
        class_shares.check_classes(settings.class_shares, schema.n_classes)
        self.has_personal_layers = bool(settings.personal)
        loss = settings.loss or ("mse" if schema.task == "regression" else "cross_entropy")
        self._loss = LOSSES[loss] if isinstance(loss, str) else loss
        with self.own_randomness():
            torch.manual_seed(schema.seed)
            module = make_module()
            if not isinstance(module, nn.Module):
                raise InputError(f"make_module returned a {type(module).__name__}, not a torch.nn.Module")
            self.module = copy.deepcopy(module).to(self.device).eval()
            self.dtype = (
                torch.float64 if any(p.dtype == torch.float64 for p in module.parameters()) else torch.float32
            )
            self._try_module()
        self._lay_out()
        self._mode = [False, False]  # shared with copies, as the module is
        self.stackable = settings.vectorize is not False
        """Turns False for good once `vmap` has failed on the module."""

    def _try_module(self) -> None:
        """Learn the type of the inputs and the size of the activations; this also builds any lazy layers."""
        sizes: list[int] = []
        hooks = [
            layer.register_forward_hook(
                lambda _, __, out: sizes.append(out.numel() if isinstance(out, Tensor) else 0)
            )
            for layer in self.module.modules()
            if not isinstance(layer, torch.jit.ScriptModule) and not list(layer.children())
        ]
        errors = []
        for self.input_dtype in (self.dtype, torch.int64):  # noqa: B020  (tokens must stay integers)
            try:
                with torch.no_grad():
                    outputs = self.module(self.inputs(np.zeros((TRIAL_ROWS, *self.schema.feature_shape))))
                break
            except Exception as error:
                errors.append(error)
        else:
            shape, cause = self.schema.feature_shape, str(errors[0]).partition("\n")[0]
            raise InputError(
                f"the module failed on a trial batch with rows of shape {shape}: {cause}"
            ) from errors[0]
        for hook in hooks:
            hook.remove()
        self.numbers_per_row = sum(sizes) // TRIAL_ROWS
        self._check_outputs(outputs)

    def _check_outputs(self, outputs: Any) -> None:
        if not isinstance(outputs, Tensor) or outputs.ndim not in (1, 2) or len(outputs) != TRIAL_ROWS:
            found = (
                f"shape {tuple(outputs.shape)}"
                if isinstance(outputs, Tensor)
                else f"a {type(outputs).__name__}"
            )
            raise InputError(
                f"the module returned {found} for {TRIAL_ROWS} rows; it must return (rows, outputs)"
            )
        width, n_classes, loss = outputs[0].numel(), self.schema.n_classes, self.settings.loss
        self.width, self.single = width, width == 1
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

    def _lay_out(self) -> None:
        parameters: Tensors = dict(self.module.named_parameters())
        settings = self.settings
        frozen, personal = (
            _named("frozen", settings.frozen, parameters),
            _named("personal", settings.personal, parameters),
        )
        for name in frozen:
            parameters[name].requires_grad_(False)
        trained = {name: tensor for name, tensor in parameters.items() if tensor.requires_grad}
        self.coupled = Layout({name: tensor for name, tensor in trained.items() if name not in personal})
        if not self.coupled.end:
            raise InputError(
                "the module has no parameter left to couple; for purely local training set alpha=0"
            )
        plain = isinstance(settings.optimizer, str) and settings.optimizer.casefold() == "sgd"
        self.recipe = None if plain else Recipe(settings.optimizer, settings.learning_rate, trained)
        self.personal = Layout({name: tensor for name, tensor in trained.items() if name in personal})
        # A buffer with infinities is a constant mask. It stays in the module, since replies must be finite.
        buffers = {name: tensor for name, tensor in self.module.named_buffers() if tensor.isfinite().all()}
        self.buffers = Layout(buffers, self.personal.end)
        self.optimizer_state = Layout(self.recipe.state if self.recipe else {}, self.buffers.end)
        self.size = self.coupled.end
        self.blocks: dict[str, slice] = {}
        for name, columns in self.coupled.columns.items():
            layer = name.rpartition(".")[0] or name
            self.blocks[layer] = slice(self.blocks.get(layer, columns).start, columns.stop)
        self.numpy_dtype = np.float64 if self.dtype == torch.float64 else np.float32
        self._tied = len(parameters) < len(list(self.module.named_parameters(remove_duplicate=False)))

    def initial(self) -> Array:
        start = np.empty((1, self.size), self.numpy_dtype)
        self.coupled.write(start, 0, self.coupled.examples)
        return start[0]

    def initial_private(self) -> Array:
        private = np.zeros((1, self.optimizer_state.end + 2), self.numpy_dtype)
        for layout in (self.personal, self.buffers):
            layout.write(private, 0, layout.examples)
        return private[0]

    def with_class_shares(self, pseudo_counts: Sequence[float] | None = None) -> Learner:
        learner = copy.copy(self)
        if self.schema.n_classes:
            learner.settings = self.settings.with_class_shares(pseudo_counts)
        return learner

    def losses(self, shard: Shard) -> Losses:
        return TorchLosses(self, shard)

    def outputs(self, w: Array, private: Array, exported: bytes | None, X: Array) -> Array:
        self.set_mode(training=False)
        tensors = self.coupled.read(w[None], 0) | self.own_tensors(private[None], 0)
        if exported:
            tensors[OFFSETS] = self.output_offsets(class_shares.from_bytes(exported))
        with torch.no_grad(), self.own_randomness():
            torch.manual_seed(self.schema.seed)
            parts = [self.scores(self.forward(tensors, part)) for part in self.inputs(X).split(MOST_ROWS)]
        return torch.cat(parts).numpy(force=True).astype(float)

    def own_tensors(self, private: Array, clients: Clients) -> Tensors:
        return self.personal.read(private, clients) | self.buffers.read(private, clients)

    def inputs(self, X: Array) -> Tensor:
        return torch.from_numpy(np.require(X, requirements=["C", "W"])).to(self.device, self.input_dtype)

    def targets(self, y: Array) -> Tensor:
        return torch.tensor(y).to(self.device, self.dtype if self.single else torch.int64)

    def forward(self, tensors: Tensors, X: Tensor) -> Tensor:
        weights = {name: tensor for name, tensor in tensors.items() if name != OFFSETS}
        outputs = functional_call(self.module, weights, (X,), tie_weights=self._tied)
        if OFFSETS not in tensors:
            return outputs
        outputs = outputs + tensors[OFFSETS]
        loss = self.settings.loss
        normalised = (
            getattr(loss, "__name__", type(loss).__name__) in ("NLLLoss", "nll_loss") or loss == "nll"
        )
        return outputs.log_softmax(dim=1) if normalised else outputs

    def output_offsets(self, by_class: Array) -> Tensor:
        """Offsets for each output, from those for each class."""
        padding = [(0, 0)] * (by_class.ndim - 1) + [(0, max(self.width, 2) - by_class.shape[-1])]
        padded = np.pad(by_class, padding)
        return torch.tensor(np.diff(padded) if self.single else padded).to(self.device, self.dtype)

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        # Targets take the shape of a single output, or the loss would broadcast one against the other.
        loss = self._loss(outputs, y.reshape(outputs.shape) if self.single else y)
        return loss.mean() if loss.ndim else loss

    def scores(self, outputs: Tensor) -> Tensor:
        """Values (rows,), or a score for each class of the data."""
        if self.schema.task == "regression":
            return outputs.flatten()
        if self.single:
            outputs = torch.stack([torch.zeros_like(outputs.flatten()), outputs.flatten()], dim=1)
        return outputs[:, : self.schema.n_classes]

    def set_mode(self, training: bool, one_row: bool = False) -> None:
        """A single row has no batch statistics, so BatchNorm then uses its running ones."""
        if self._mode != [training, one_row]:
            self._mode[:] = training, one_row
            self.module.train(training)
            for layer in self.module.modules() if one_row else ():
                if isinstance(layer, BATCH_NORMS):
                    layer.eval()

    @contextmanager
    def own_randomness(self) -> Iterator[None]:
        """Leave the caller's random state as it was."""
        others = [] if self.device.type == "cpu" else [self.device]
        with torch.random.fork_rng(others, device_type=self.device.type):
            yield


def _device(name: str) -> torch.device:
    try:
        return torch.zeros(1, device=name).device
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"cannot use the device {name!r}: {cause}") from error


def _named(option: str, wanted: str | Sequence[str], parameters: Tensors) -> set[str]:
    """The parameters that have one of the names, or lie in a layer that has."""
    found = set()
    for name in [wanted] if isinstance(wanted, str) else wanted:
        if not (members := {full for full in parameters if f"{full}.".startswith(f"{name}.")}):
            layers = dict.fromkeys(full.rpartition(".")[0] or full for full in parameters)
            raise unknown(f"{option} layer", name, layers)
        found |= members
    return found
