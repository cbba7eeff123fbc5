"""The modules of the ready MLP and CNN."""

import math
from collections import OrderedDict
from collections.abc import Sequence

from torch import Tensor, nn

from fedgtv.errors import InputError
from fedgtv.models.base import Schema


class ChannelsFirst(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        if images.ndim == 3:
            return images.unsqueeze(1)
        return images if images.shape[1] <= images.shape[3] else images.movedim(3, 1)


def mlp(schema: Schema, hidden: Sequence[int], loss: object) -> nn.Module:
    width = math.prod(schema.feature_shape)
    layers: list[nn.Module] = [nn.Flatten()]
    for next_width in hidden:
        layers += [nn.Linear(width, next_width), nn.ReLU()]
        width = next_width
    return _with_head(layers, width, schema, loss)


def cnn(schema: Schema, channels: Sequence[int], batch_norm: bool, loss: object) -> nn.Module:
    shape = schema.feature_shape
    if len(shape) not in (2, 3):
        raise InputError(
            f"the CNN needs images, (height, width) with any channels first or last, not rows of {shape}"
        )
    depth, *sides = (1, *shape) if len(shape) == 2 else shape if shape[0] <= shape[2] else shape[::-1]
    layers: list[nn.Module] = [ChannelsFirst()]
    for next_depth in channels:
        convolution = nn.Conv2d(depth, next_depth, 3, padding=1, bias=not batch_norm)
        nn.init.kaiming_normal_(convolution.weight)  # from PyTorch's smaller default, SGD starts on a plateau
        layers += [convolution, nn.BatchNorm2d(next_depth)] if batch_norm else [convolution]
        layers += [nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()]
        depth, sides = next_depth, [math.ceil(side / 2) for side in sides]
    return _with_head([*layers, nn.Flatten()], depth * math.prod(sides), schema, loss)


def _with_head(layers: list[nn.Module], width: int, schema: Schema, loss: object) -> nn.Module:
    single = schema.task == "regression" or loss == "binary_cross_entropy"
    head = nn.Linear(width, 1 if single else max(schema.n_classes, 2))
    parts: OrderedDict[str, nn.Module] = OrderedDict(body=nn.Sequential(*layers), head=head)
    if loss == "nll":
        parts["log_softmax"] = nn.LogSoftmax(dim=1)
    return nn.Sequential(parts)
