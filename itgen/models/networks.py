"""The built-in networks.

SGLD gives every weight the same rate, noise and clipping. So each network is scaled for rows of
norm 1, as the default features are, and hands its last layer a vector of norm about 1 too: the
settings that suit a linear model then suit all three kinds. Constant factors do this scaling, not
the initial weights, which must stay large beside the noise.
"""

import math

from torch import Tensor, nn

from itgen.core.torch_streams import seeded_globals
from itgen.errors import InputError, check_integer
from itgen.models.config import ModelConfig, hidden_widths
from itgen.models.factory import call_factory

_ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh}
# The constant that the last bias multiplies. At 1 it would be as large as all other inputs
# together, and take half of each gradient's squared norm.
_BIAS_INPUT = 0.25


def build_network(
    config: ModelConfig,
    *,
    input_shape: tuple[int, ...],
    classes: int,
    seed: int,
    regression: bool = False,
) -> nn.Module:
    """A network from a batch of rows to `classes` logits.

    The initial weights depend on the arguments alone, and a built-in network's last layer starts at
    zero. No built-in network has a buffer, or lets one example see another.

    Args:
        config: the kind of network, or the user's factory.
        input_shape: the shape of one row; (channels, height, width) for a cnn.
        classes: the number of logits, 2 for two classes.
        seed: the run's seed.
        regression: the outputs are numbers to predict, so that there may be a single one.

    Returns:
        The untrained network.

    Examples:
        >>> config = itgen.models.ModelConfig(kind="mlp", hidden=[16])
        >>> network = itgen.models.build_network(config, input_shape=(4,), classes=3, seed=0)
        >>> network(torch.randn(5, 4)).shape
        torch.Size([5, 3])
    """
    input_shape = tuple(check_integer("each size in input_shape", size) for size in input_shape)
    classes = check_integer("the number of classes", classes, at_least=1 if regression else 2)
    with seeded_globals(seed, "initial weights"):
        if config.factory is not None:
            return call_factory(config.factory, input_shape, classes)
        hidden = _convolutions if config.kind == "cnn" else _dense_layers
        layers, width = hidden(config, input_shape)
        last = nn.Linear(width, classes, bias=config.bias)
        for parameter in last.parameters():
            nn.init.zeros_(parameter)
        if config.bias:
            return nn.Sequential(*layers, Scale(1 / _BIAS_INPUT), last, Scale(_BIAS_INPUT))
        return nn.Sequential(*layers, last)


class Scale(nn.Module):
    """Multiplies by a constant."""

    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs * self.factor

    def extra_repr(self) -> str:
        return f"{self.factor:.4g}"


def _dense_layers(config: ModelConfig, shape: tuple[int, ...]) -> tuple[list[nn.Module], int]:
    layers: list[nn.Module] = [nn.Flatten()]
    width = math.prod(shape)
    for units in hidden_widths(config):
        linear = nn.Linear(width, units, bias=config.bias)
        nn.init.normal_(linear.weight, std=config.init_scale)
        if config.bias:
            nn.init.zeros_(linear.bias)
        layers += [linear, Scale(1 / config.init_scale), _ACTIVATIONS[config.activation]()]
        layers.append(Scale(math.sqrt(2 / units)))
        width = units
    return layers, width


def _convolutions(config: ModelConfig, shape: tuple[int, ...]) -> tuple[list[nn.Module], int]:
    if len(shape) != 3:
        raise InputError(
            "model.kind cnn needs images shaped (channels, height, width), but the rows are "
            f"shaped {shape}; use mlp or linear, or leave out features.whiten, which flattens them"
        )
    layers: list[nn.Module] = []
    channels, height, width = shape
    widths = hidden_widths(config)
    for units, pooled in zip(widths, config.max_pool or [False] * len(widths), strict=True):
        kernel = 3 if layers else config.kernel
        convolution = nn.Conv2d(
            channels, units, kernel, stride=1 if pooled else 2, padding=kernel // 2, bias=False
        )
        nn.init.normal_(convolution.weight, std=config.init_scale)
        layers += [convolution, nn.MaxPool2d(2, ceil_mode=True)] if pooled else [convolution]
        channels, height, width = units, (height + 1) // 2, (width + 1) // 2
        groups = channels if config.norm == "channel" else 1
        if channels * height * width == groups:
            raise InputError(
                f"model.hidden {widths} halves images of {shape[1]} by {shape[2]} to a single "
                "value, which can't be normalized; use fewer layers, or more channels and "
                "model.norm layer"
            )
        layers.append(nn.GroupNorm(groups, channels, eps=1e-8, affine=False))
        layers.append(_ACTIVATIONS[config.activation]())
    size = channels * height * width
    # The activations of relu share a large mean, which would use up each gradient's clipped norm.
    layers += [nn.GroupNorm(1, channels, affine=False), nn.Flatten(), Scale(1 / math.sqrt(size))]
    return layers, size
