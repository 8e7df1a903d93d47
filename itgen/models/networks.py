"""The built-in networks."""

import math

import torch
from torch import Tensor, nn

from itgen._torch_streams import seeded_torch
from itgen.errors import InputError, check_integer
from itgen.models.config import ModelConfig
from itgen.models.factory import call_factory

_ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU}


def build_network(
    config: ModelConfig, *, input_shape: tuple[int, ...], classes: int, seed: int
) -> nn.Module:
    """A network from a batch of rows shaped `input_shape` to `classes` logits."""
    input_shape = tuple(check_integer("each size in input_shape", size) for size in input_shape)
    classes = check_integer("the number of classes", classes, at_least=2)
    with seeded_torch(seed, "initial weights"):
        if config.factory is not None:
            return call_factory(config.factory, input_shape, classes)
        if config.kind == "cnn":
            return _cnn(config, input_shape, classes)
        return _dense(config, math.prod(input_shape), classes)


class Scale(nn.Module):
    """Multiplies by a constant."""

    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs * self.factor

    def extra_repr(self) -> str:
        return f"{self.factor:.4g}"


def _start(layer: nn.Linear | nn.Conv2d, std: float) -> nn.Module:
    with torch.no_grad():
        layer.weight.normal_(std=std) if std else layer.weight.zero_()
        if layer.bias is not None:
            layer.bias.zero_()
    return layer


def _dense(config: ModelConfig, width: int, classes: int) -> nn.Module:
    layers: list[nn.Module] = [nn.Flatten()]
    for units in [] if config.kind == "linear" else config.hidden or [128]:
        layers += [_start(nn.Linear(width, units, bias=config.bias), 5.0), Scale(0.2)]
        layers += [_ACTIVATIONS[config.activation](), Scale(1.5 / math.sqrt(units))]
        width = units
    return nn.Sequential(*layers, _start(nn.Linear(width, classes, bias=config.bias), 0))


def _cnn(config: ModelConfig, input_shape: tuple[int, ...], classes: int) -> nn.Module:
    if len(input_shape) != 3:
        raise InputError(
            f"model.kind cnn needs images shaped (channels, height, width), but the rows are "
            f"shaped {input_shape}; use mlp or linear, or leave out features.whiten, which flattens"
        )
    channels, height, width = input_shape
    layers: list[nn.Module] = []
    for units in config.hidden or [16, 32]:
        layers += [_start(nn.Conv2d(channels, units, 3, 2, 1, bias=False), 5.0)]
        layers += [nn.GroupNorm(1, units, affine=False), _ACTIVATIONS[config.activation]()]
        channels, height, width = units, (height + 1) // 2, (width + 1) // 2
    size = channels * height * width
    layers += [nn.Flatten(), Scale(1.5 / math.sqrt(size))]
    return nn.Sequential(*layers, _start(nn.Linear(size, classes, bias=config.bias), 0))
