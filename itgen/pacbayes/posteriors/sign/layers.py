"""The layers of a sign network, as training and evaluation read them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from itgen.pacbayes.posteriors.sign.aggregation import mean_sign, standardize


class GaussianLayer(nn.Module):
    """Units whose weights are N(mean, I), with the prior N(prior, I). A bias is the last column."""

    prior: Tensor

    def __init__(self, prior: Tensor, *, bias: bool) -> None:
        super().__init__()
        self.has_bias = bias
        self.mean = nn.Parameter(prior.clone())
        self.register_buffer("prior", prior.clone())

    def weight_and_bias(self, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        mean = self.mean.to(dtype)
        return (mean[:, :-1], mean[:, -1]) if self.has_bias else (mean, None)

    def standardized(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """(u, v) of `standardize`, for a layer that reads signs."""
        return standardize(*self.weight_and_bias(dtype))


class Signs:
    """With `shares_signs`, the signs of a later hidden layer depend on each other."""

    def __init__(
        self, layers: list[GaussianLayer], hidden: Sequence[int], posterior: str, scale: float
    ) -> None:
        self.layers, self.hidden, self.input_scale = layers, hidden, scale
        self.bias, self.binary = layers[0].has_bias, len(layers[-1].mean) == 1
        self.shares_signs = posterior == "shared" and len(hidden) > 1
        self.sampled = self.shares_signs or (bool(hidden) and not self.binary)
        self.classes = max(2, len(layers[-1].mean))

    def margins(self, features: Tensor) -> Tensor:
        """The first layer's mean outputs over their deviation, in the dtype of `features`."""
        weight, bias = self.layers[0].weight_and_bias(features.dtype)
        if bias is None:
            largest = features.abs().amax(1, keepdim=True)  # so that tiny rows keep their direction
            features = features / largest.where(largest > 0, 1)
            return features @ weight.T / features.norm(dim=1, keepdim=True).clamp(min=1)
        variance = (self.input_scale * features.norm(dim=1, keepdim=True)).square() + 1
        return (self.input_scale * (features @ weight.T) + bias) * variance.rsqrt()

    def silent(self, features: Tensor) -> Tensor:
        """The rows on which every output of the first layer is exactly 0."""
        if self.bias:
            return torch.zeros(len(features), dtype=torch.bool, device=features.device)
        return (features == 0).all(1)

    def first_means(self, features: Tensor) -> Tensor:
        """The means of the first layer's signs, where sgn(0) = −1."""
        means = mean_sign(self.margins(features))
        return means if self.bias else means.masked_fill(self.silent(features)[:, None], -1)

    def hopeless(self, features: Tensor, targets: Tensor) -> Tensor:
        """The rows that count as errors whatever the weights."""
        return targets < 0 if self.hidden else (targets < 0) | self.silent(features)
