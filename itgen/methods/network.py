"""What the methods that train the network of the `model` section share."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from itgen.config.schema import Config
from itgen.errors import InputError
from itgen.methods.method import Method, Shape, Stored
from itgen.models import ModelConfig, build_network
from itgen.tasks import Task


def weights_dtype(config: Config) -> torch.dtype:
    return torch.float64 if config.trainer.precision == 64 else torch.float32


def network_for(config: Config, task: Task, shape: Shape) -> nn.Module:
    return build_network(config.model, input_shape=shape, classes=task.outputs, seed=config.seed)


def count_parameters(network: nn.Module) -> int:
    return sum(p.numel() for p in network.parameters() if p.requires_grad)


class NetworkMethod(Method):
    """Its predictor is one ordinary network."""

    def _stored(self, network: nn.Module) -> dict[str, Any]:
        weights = {name: tensor.cpu() for name, tensor in network.state_dict().items()}
        return {"config": dataclasses.asdict(self.config.model), "weights": weights}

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
        dtype = next(network.eval().parameters()).dtype
        return lambda features: task.decode(network(features.to(dtype)))
