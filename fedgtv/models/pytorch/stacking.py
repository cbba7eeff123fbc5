"""Clients' tensors put to work: one client in the module itself, or a stack of them under `vmap`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedgtv.arrays import Array
from fedgtv.models.pytorch.layout import Clients, Table, Tensors
from fedgtv.models.pytorch.modules import logits
from fedgtv.models.pytorch.network import Network
from fedgtv.models.pytorch.objective import shifted
from fedgtv.models.pytorch.trial import AGREEMENT, reshaped


class Loaded(ABC):
    """The tables stay as they are until `store`. `offsets` has a row for each client of the tables."""

    trained: Tensors

    def __init__(self, network: Network, clients: Clients, offsets: Array | None) -> None:
        self.network, self.clients, self.lead = network, clients, np.shape(clients)
        objective = network.objective
        self._offsets = (
            [] if offsets is None else [network.numbers(objective.output_offsets(offsets[clients]))]
        )

    @abstractmethod
    def buffers(self) -> Tensors:
        """Those that the clients keep."""

    @abstractmethod
    def apply(self, function: Callable[..., Tensor], X: Tensor, *arguments: Tensor) -> Tensor:
        """`function(outputs, *arguments)` for each client."""

    def gradients(self, names: list[str], *batch: Tensor) -> tuple[Tensor, Tensors]:
        """The clients' summed loss on a batch, and its gradients for the named parameters."""
        with torch.enable_grad():
            losses = self.apply(self.network.objective.loss, *batch)
            total = losses.sum() if losses.ndim else losses
            leaves = [self.trained[name] for name in names]
            slopes = (
                torch.autograd.grad(total, leaves, materialize_grads=True)
                if total.requires_grad
                else map(torch.zeros_like, leaves)
            )
        return total.detach(), dict(
            zip(names, (s.to_dense() if s.is_sparse else s for s in slopes), strict=True)
        )

    def store(self, W: Table, private: Table) -> None:
        network, buffers = self.network, self.buffers()
        network.coupled.write(W, self.clients, self.trained)
        network.private.personal.write(private, self.clients, self.trained)
        network.private.buffers.write(private, self.clients, buffers)

    def _read(self, W: Table, private: Table) -> tuple[Tensors, Tensors]:
        network, clients = self.network, self.clients
        trained = network.coupled.read(W, clients) | network.private.personal.read(private, clients)
        return trained, network.private.buffers.read(private, clients)

    def _outputs(self, returned: Any, offsets: list[Tensor]) -> Tensor:
        outputs = logits(returned).to(self.network.dtype)
        return (
            shifted(outputs, offsets[0], self.network.objective.takes_log_probabilities)
            if offsets
            else outputs
        )


class Single(Loaded):
    """The client's values are copied into the module, which then runs exactly as in a plain loop."""

    def __init__(
        self, network: Network, client: int, W: Table, private: Table, offsets: Array | None
    ) -> None:
        super().__init__(network, client, offsets)
        self.trained = network.trained
        with torch.no_grad():
            for tensors, values in zip((self.trained, self.buffers()), self._read(W, private), strict=True):
                for name, tensor in tensors.items():
                    tensor.copy_(values[name])

    def buffers(self) -> Tensors:
        examples = self.network.private.buffers.examples
        found = dict(self.network.module.named_buffers()) if examples else {}
        for name, example in examples.items():
            if found[name].shape != example.shape:
                raise reshaped(name)
        return {name: found[name] for name in examples}

    def apply(self, function: Callable[..., Tensor], X: Tensor, *arguments: Tensor) -> Tensor:
        # cuDNN refuses the gradient of a recurrent layer in evaluation mode.
        refused = self.network.recurrent and torch.is_grad_enabled() and not self.network.module.training
        with _without_cudnn() if refused else nullcontext():
            return function(self._outputs(self.network.module(X), self._offsets), *arguments)


class Stack(Loaded):
    def __init__(
        self, network: Network, clients: Array, W: Table, private: Table, offsets: Array | None
    ) -> None:
        super().__init__(network, clients, offsets)
        self.trained, self._buffers = self._read(W, private)
        for tensor in self.trained.values():
            tensor.requires_grad_()

    def buffers(self) -> Tensors:
        return self._buffers

    def apply(self, function: Callable[..., Tensor], X: Tensor, *arguments: Tensor) -> Tensor:
        network = self.network

        def of_client(
            tensors: Tensors, offsets: list[Tensor], X: Tensor, *own: Tensor
        ) -> tuple[Tensor, Tensors]:
            with StackedLayers():
                returned = functional_call(network.module, tensors, (X,), tie_weights=network.tied)
            return function(self._outputs(returned, offsets), *own), {
                name: tensors[name] for name in self._buffers
            }

        with _attributes_kept(network.layers):
            result, updated = vmap(of_client)(self.trained | self._buffers, self._offsets, X, *arguments)
        self._buffers = {name: tensor.detach() for name, tensor in updated.items()}
        return result


def load(network: Network, clients: Clients, W: Table, private: Table, offsets: Array | None) -> Loaded:
    if isinstance(clients, int):
        return Single(network, clients, W, private, offsets)
    return Stack(network, clients, W, private, offsets)


def agrees_with_loop(loader: Callable[[Clients], Loaded], clients: Array, batch: list[Tensor]) -> bool:
    """Whether a stack gives each of the clients the loss, gradients and buffers that it gets alone."""
    stack = loader(clients)
    names = list(stack.trained)
    total, slopes = stack.gradients(names, *(tensor.clone() for tensor in batch))
    found, losses = slopes | stack.buffers(), []
    for at, client in enumerate(clients.tolist()):
        single = loader(client)
        loss, expected = single.gradients(names, *(tensor[at].clone() for tensor in batch))
        losses.append(loss)
        # Some gradients are zero but for rounding, such as that of a bias before a normalisation.
        floor = AGREEMENT * max(float(slope.norm()) for slope in expected.values())
        if not all(
            _close(found[name][at], tensor, floor) for name, tensor in (expected | single.buffers()).items()
        ):
            return False
    return _close(total, torch.stack(losses).sum(), AGREEMENT)


def _close(found: Tensor, expected: Tensor, floor: float) -> bool:
    if torch.equal(found, expected) or not expected.is_floating_point():
        return torch.equal(found, expected)
    return bool((found - expected).norm() <= AGREEMENT * (expected.norm() + floor))


class StackedLayers(TorchFunctionMode):
    """Replaces the layers that `vmap` computes slowly or wrongly."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and len(args) == 3 and args[0].ndim == 2 and args[1].ndim == 2:
            # x W' yields W's gradient transposed, and adding that to W costs as much as the product.
            X, weight, bias = args
            return (weight @ X.T if bias is None else weight @ X.T + bias[:, None]).T
        return (_embedding if func is functional.embedding else func)(*args, **(kwargs or {}))


def _embedding(tokens: Tensor, weight: Tensor, padding_idx: int | None = None, **settings: Any) -> Tensor:
    """`vmap` joins the clients' tables into one, in which only the first client's padding row is spared."""
    if settings.get("max_norm") is not None or settings.get("scale_grad_by_freq"):
        raise NotImplementedError("an embedding with max_norm or scale_grad_by_freq cannot be stacked")
    vectors = functional.embedding(tokens, weight)
    if padding_idx is None:
        return vectors
    return torch.where((tokens == padding_idx % len(weight))[..., None], vectors.detach(), vectors)


@contextmanager
def _attributes_kept(layers: list[nn.Module]) -> Iterator[None]:
    """A tensor that a layer stores under `vmap`, as pruning does with its weight, is of no use outside it."""
    before = [dict(vars(layer)) for layer in layers]
    try:
        yield
    finally:
        for layer, kept in zip(layers, before, strict=True):
            attributes = vars(layer)
            if len(attributes) == len(kept) and all(map(is_, attributes.values(), kept.values())):
                continue
            if any(
                isinstance(value, Tensor) and value is not kept.get(key) for key, value in attributes.items()
            ):
                attributes.clear()
                attributes.update(kept)


@contextmanager
def _without_cudnn() -> Iterator[None]:
    before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before
