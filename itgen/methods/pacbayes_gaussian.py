"""The network of the `model` section under a Gaussian posterior: building it, and storing it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from itgen.config.schema import Config
from itgen.errors import InputError
from itgen.methods.method import Shape
from itgen.methods.network import check_rebuilt
from itgen.methods.probe import take_probe
from itgen.models import ModelConfig, build_network
from itgen.pacbayes.posteriors.gaussian.network import GaussianNetwork

# These only say how a prior is trained, so a later run may change them.
_TRAINING_KEYS = ("epochs", "shift")


def wrap(network: nn.Module, config: ModelConfig, **settings: Any) -> GaussianNetwork:
    """The posterior over a `network` that `config` has built."""
    model = GaussianNetwork(network, **settings)
    model.built_from, model.origin.users_start = config, config.factory is not None
    return model


def _probed(model: GaussianNetwork) -> nn.Module:
    """With noise, since a layer whose mean is 0 would hide all below it."""
    with torch.no_grad():
        fixed = {name: x.fixed() for name, x in model.gaussians().items()}
    return model.network_with(fixed).cpu().eval()


def blueprint(model: GaussianNetwork, config: Config, shape: Shape) -> dict[str, Any]:
    """What rebuilds the network, and shows that it is the same function."""
    probe = take_probe(_probed(model), shape, config.seed)
    described = dataclasses.asdict(config.model)
    return {"config": described, "shape": list(shape), "seed": config.seed, "probe": probe}


def rebuild(stored: Mapping[str, Any], factory: str | None) -> GaussianNetwork:
    """The stored model. Only the caller's `factory` is imported, never one that a run names."""
    plan, settings = stored["network"], stored["settings"]
    config = ModelConfig(**plan["config"] | {"factory": factory})
    shape, classes = tuple(plan["shape"]), len(settings["classes"])
    network = build_network(config, input_shape=shape, classes=classes, seed=plan["seed"])
    model = wrap(network, config, **settings).to(stored["state"]["shift"].dtype)
    try:
        model.load_state_dict(stored["state"])
    except RuntimeError:
        raise InputError(
            "the stored weights do not fit the network that model.factory builds"
        ) from None
    check_rebuilt(_probed(model), plan["probe"], factory)
    return model


def same_network(config: Config, stored: Mapping[str, Any], run: str) -> Config:
    """`config`, with the network of the earlier run. One that names another is refused."""
    theirs = ModelConfig(**stored["network"]["config"])
    theirs = dataclasses.replace(theirs, **{k: getattr(config.model, k) for k in _TRAINING_KEYS})
    unnamed = dataclasses.replace(config.model, epochs=None, shift=0) == ModelConfig()
    for key, value in vars(config.model).items() if theirs.factory or not unnamed else ():
        if value != (found := getattr(theirs, key)):
            raise InputError(
                f"model.{key} is {value!r}, but the run in {run} has {found!r}: use the same"
                + ", if you trust that function" * (key == "factory" and found is not None)
            )
    return dataclasses.replace(config, model=theirs)
