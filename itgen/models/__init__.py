"""Ordinary networks, and feature maps that are fixed before training."""

from typing import TYPE_CHECKING

from itgen._lazy import lazy_exports

if TYPE_CHECKING:
    from itgen.models.config import FeaturesConfig, ModelConfig
    from itgen.models.features import Features, fit_features
    from itgen.models.networks import build_network

__all__ = ["Features", "FeaturesConfig", "ModelConfig", "build_network", "fit_features"]

__getattr__ = lazy_exports(
    __name__,
    {
        ".config": ["FeaturesConfig", "ModelConfig"],
        ".features": ["Features", "fit_features"],
        ".networks": ["build_network"],
    },
)
