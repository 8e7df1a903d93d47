"""What the methods that train the network of the `model` section share."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from itgen.config.limits import check_weights_fit
from itgen.config.schema import Config
from itgen.core.examples import like_of
from itgen.errors import InputError, warn
from itgen.methods.method import Method, Shape, Stored
from itgen.methods.probe import Probe, passes, take_probe
from itgen.models import ModelConfig, build_network
from itgen.tasks import Task

_ANOTHER_FUNCTION = (
    "with the stored weights, the network that model.factory builds gives other outputs than the "
    "certified one, so the certificate is not about it. If the factory's code has changed, restore "
    "it. If it draws or loads values that state_dict() leaves out, make them persistent buffers "
    "with register_buffer, and train again"
)
_CHANGED = (
    "this itgen builds a network that gives other outputs than the certified one; use the version "
    "that result.json names"
)
_UNCHECKED = (
    "This run holds no outputs by which to check that model.factory builds the certified network. "
    "If the factory's code has changed, or it draws values that state_dict() leaves out, the "
    "certificate is not about these predictions."
)


def weights_dtype(config: Config) -> torch.dtype:
    return torch.float64 if config.trainer.precision == 64 else torch.float32


def network_for(config: Config, task: Task, shape: Shape) -> nn.Module:
    inputs = shape[0] if config.model.kind == "cnn" else math.prod(shape)
    if hidden := config.model.hidden:
        check_weights_fit("model.hidden", [inputs, *hidden, task.outputs])
    return build_network(
        config.model,
        input_shape=shape,
        classes=task.outputs,
        seed=config.seed,
        regression=task.outputs == 1,
    )


def count_parameters(network: nn.Module) -> int:
    return sum(p.numel() for p in network.parameters() if p.requires_grad)


def check_rebuilt(network: nn.Module, probe: Probe, factory: str | None) -> None:
    if not passes(network, probe):
        raise InputError(_ANOTHER_FUNCTION if factory else _CHANGED)
    if factory and not probe:
        warn(_UNCHECKED)


class NetworkMethod(Method):
    """Its predictor is one ordinary network."""

    def _stored(self, network: nn.Module, shape: Shape) -> dict[str, Any]:
        """`network` is left on the CPU, in evaluation mode."""
        weights = dict(network.cpu().eval().state_dict())
        probe = take_probe(network, shape, self.config.seed)
        return {"config": dataclasses.asdict(self.config.model), "weights": weights, "probe": probe}

    @classmethod
    def stored_factory(cls, stored: Stored) -> str | None:
        return stored["config"]["factory"]

    @classmethod
    def load(
        cls, stored: Stored, task: Task, shape: Shape, *, seed: int, factory: str | None, vote: bool
    ) -> Callable[[Tensor], Tensor]:
        model = ModelConfig(**stored["config"] | {"factory": factory})
        network = network_for(Config(model=model, seed=seed), task, shape)
        try:
            network.load_state_dict(stored["weights"], assign=True)
        except RuntimeError:
            raise InputError(
                "the stored weights do not fit the network that model.factory builds"
            ) from None
        dtype = like_of(network.eval()).dtype
        check_rebuilt(network, stored.get("probe", ()), factory)
        return lambda features: task.decode(network(features.to(dtype)))
