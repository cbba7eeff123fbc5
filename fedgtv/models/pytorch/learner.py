"""A module sized for the data."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from fedgtv.arrays import Array
from fedgtv.models import class_shares
from fedgtv.models.base import Learner, Losses, Schema, Shard
from fedgtv.models.pytorch import modules
from fedgtv.models.pytorch.losses import TorchLosses
from fedgtv.models.pytorch.network import Network
from fedgtv.models.pytorch.offsets import with_offsets
from fedgtv.models.pytorch.stacking import Single
from fedgtv.models.training import Training


class TorchLearner(Learner):
    """`blocks` gives each coupled layer's columns, in the module's order."""

    offers = frozenset({"gradient", "reach"})

    def __init__(
        self, make_module: Callable[[], Any], settings: Training, schema: Schema, every_name: bool = True
    ) -> None:
        class_shares.check_classes(settings.class_shares, schema.n_classes)
        self.settings, self.schema = settings, schema
        self.network = Network(make_module, settings, schema, every_name)
        self.size, self.has_personal_layers = self.network.coupled.end, bool(settings.personal)
        self.takes_tokens = self.network.trial.input_dtype == torch.int64
        self.blocks = {}
        for name, columns in self.network.coupled.columns.items():
            layer = modules.layer_of(name)
            self.blocks[layer] = slice(self.blocks.get(layer, columns).start, columns.stop)

    def initial(self) -> Array:
        coupled, start = self.network.coupled, np.empty((1, self.size), self.network.numpy_dtype)
        coupled.write(start, 0, coupled.examples)
        return start[0]

    def initial_private(self) -> Array:
        return self.network.private.initial()

    def with_class_shares(self, pseudo_counts: Sequence[float] | None = None) -> Learner:
        learner = copy.copy(self)
        if self.schema.n_classes:
            learner.settings = self.settings.with_class_shares(pseudo_counts)
        return learner

    def for_stored(self, size: int) -> Learner:
        """Version 0.1 left a tied weight coupled unless `personal` or `frozen` had its first name."""
        if size == self.size or not self.network.tied:
            return self
        return TorchLearner(self.network.make_module, self.settings, self.schema, every_name=False)

    def losses(self, shard: Shard) -> Losses:
        return TorchLosses(self.network, shard, self.settings.class_shares)

    def outputs(self, w: Array, private: Array, exported: bytes | None, X: Array) -> Array:
        network = self.network
        with torch.no_grad(), network.seeded():
            client = self._loaded(w, private, exported)
            scores = [
                client.apply(
                    network.objective.scores, network.inputs(X[first : first + network.most_rows]).clone()
                )
                for first in range(0, max(X.shape[0], 1), network.most_rows)
            ]
        return torch.cat(scores).numpy(force=True).astype(float)

    def module(self, w: Array, private: Array, exported: bytes | None) -> nn.Module:
        """One client's module, in evaluation mode. It shares nothing with other clients' modules."""
        network = self.network
        with network.seeded():
            self._loaded(w, private, None)
            module = modules.copy_of(network.module)
        modules.lay_out_kernels(module, torch.contiguous_format)
        if not exported:
            return module
        offsets = network.objective.output_offsets(class_shares.from_bytes(exported))
        return with_offsets(module, network.numbers(offsets), network.objective.takes_log_probabilities)

    def _loaded(self, w: Array, private: Array, exported: bytes | None) -> Single:
        self.network.set_mode(training=False)
        offsets = class_shares.from_bytes(exported)[None] if exported else None
        return Single(self.network, 0, w[None], self.network.private.current(private[None]), offsets)
