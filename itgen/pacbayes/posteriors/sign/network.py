"""A Gaussian posterior and prior over a linear classifier or a network of sign units."""

import copy
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from itgen.core.streams import stream
from itgen.data.overlap import Sketch
from itgen.errors import InputError, check_choice, check_integer, check_number
from itgen.pacbayes.config import POSTERIORS, check_widths
from itgen.pacbayes.posteriors.sign.aggregation import mean_sign, standardize

# Only breaks ties between units: a larger first layer is noise that the posterior pays to undo.
_FIRST_LAYER_SCALE = 0.05
_CHUNK_VALUES = 1 << 18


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


class SignNetwork(nn.Module):
    """The posterior N(θ, I) over sgn(W_L·sgn(… sgn(W_1·φ(x)))), with its prior N(θ_0, I).

    With more than two classes the largest output wins. A bias is a Gaussian weight on a constant
    input, so it counts in the KL and in the noise. θ starts at θ_0, which is 0 for a linear model
    and random otherwise. No argument may depend on the rows that will be certified.

    Args:
        features: the number of values in φ(x).
        hidden: the widths of the sign layers; none makes a linear classifier.
        classes: their number, for the labels 0, 1, …; or the labels, such as (-1, 1).
        posterior: with two or more hidden layers, `shared` is the ordinary network, and `tree`
            gives each unit private copies of all below it (Letarte et al., 2019).
        feature_map: φ, which must treat each row on its own; a frozen copy is kept. If it was
            trained, tell `exclude` on which rows.
        input_scale: multiplies φ(x). The bias adds the noise of one input of size 1.
        weight_scale: the deviation of θ_0's entries after the first layer.

    Attributes:
        seen: the ids of the rows that shaped the prior or φ, which can't be certified.
        fitted: the ids of the rows that trained the posterior.
        sketches: of the seen rows, by which they are known after an edit has changed their ids.
    """

    def __init__(
        self,
        features: int,
        hidden: Sequence[int] = (),
        *,
        classes: int | Sequence[Any] = 2,
        posterior: str = "shared",
        feature_map: nn.Module | None = None,
        bias: bool = True,
        input_scale: float = 5.0,
        weight_scale: float = 10.0,
        seed: int = 0,
    ) -> None:
        super().__init__()
        check_widths("hidden", hidden)
        check_choice("posterior", posterior, POSTERIORS)
        check_number("weight_scale", weight_scale, above=0)
        self.features = check_integer("features", features)
        self.hidden = tuple(map(int, hidden))
        self.classes = _class_labels(classes)
        self.posterior, self.bias = posterior, bool(bias)
        self.input_scale = check_number("input_scale", input_scale, above=0)
        if not isinstance(feature_map, nn.Module | None):
            raise InputError("feature_map must be a torch.nn.Module; or map the rows beforehand")
        feature_map = nn.Identity() if feature_map is None else copy.deepcopy(feature_map)
        self.feature_map = feature_map.requires_grad_(False)
        self._freeze_map()
        self.seen = self.fitted = np.empty(0, np.int64)
        self.fitted_without_ids = self.sharpened = False
        self.sketches: list[Sketch] = []

        outputs = 1 if len(self.classes) == 2 else len(self.classes)
        layers = []
        for k, (width, units) in enumerate(itertools.pairwise((features, *hidden, outputs))):
            scale = weight_scale if k else _FIRST_LAYER_SCALE * bool(hidden)
            prior = np.zeros((units, width + self.bias), np.float32)
            prior[:, :width] = scale * stream(seed, "prior", k).standard_normal((units, width))
            layers.append(GaussianLayer(torch.from_numpy(prior), bias=self.bias))
        self.stack = nn.ModuleList(layers)

    @property
    def layers(self) -> list[GaussianLayer]:
        return [layer for layer in self.stack if isinstance(layer, GaussianLayer)]

    @property
    def device(self) -> torch.device:
        return self.layers[0].mean.device

    @property
    def binary(self) -> bool:
        return len(self.classes) == 2

    @property
    def _shares_signs(self) -> bool:
        """Whether the signs of a later hidden layer depend on each other."""
        return self.posterior == "shared" and len(self.hidden) > 1

    @property
    def sampled(self) -> bool:
        """Whether the Gibbs error has to be sampled."""
        return self._shares_signs or (bool(self.hidden) and not self.binary)

    def describe(self) -> str:
        """The posterior in words."""
        if not self.hidden:
            return "Gaussian posterior over a linear classifier"
        widths = "-".join(map(str, self.hidden))
        kind = self.posterior if len(self.hidden) > 1 else "shared"
        return f"{kind} Gaussian posterior over a sign network of width {widths}"

    def settings(self) -> dict[str, Any]:
        """The arguments that, with the state and the feature map, rebuild this model."""
        return {
            "features": self.features,
            "hidden": list(self.hidden),
            "classes": list(self.classes),
            "posterior": self.posterior,
            "bias": self.bias,
            "input_scale": self.input_scale,
        }

    def _copies(self) -> list[float]:
        """How often each layer occurs: in a tree, once for each path from it to the output.

        Several outputs read the same signs, so they count as one.
        """
        tree = self.posterior == "tree"
        paths = (math.prod(self.hidden[k + 1 :]) for k in range(len(self.stack)))
        return [float(count) if tree else 1.0 for count in paths]

    def kl(self, dtype: torch.dtype = torch.float64) -> Tensor:
        """KL(Q‖P) = ½·Σ_k copies_k·‖θ_k − θ_0,k‖²."""
        terms = [
            (layer.mean.to(dtype) - layer.prior.to(dtype)).square().sum() * copies
            for layer, copies in zip(self.layers, self._copies(), strict=True)
        ]
        return torch.stack(terms).sum() / 2

    def exclude(self, ids: Any) -> None:
        """Record that the prior or the feature map saw the rows with these ids."""
        self.seen = np.union1d(self.seen, as_ids(ids))

    @torch.no_grad()
    def embed(self, inputs: Any) -> Tensor:
        """φ(x), shaped (rows, features), on the model's device."""
        inputs = as_inputs(inputs)
        identity = isinstance(self.feature_map, nn.Identity)
        dtype = self.layers[0].mean.dtype
        if dtype not in (torch.float32, torch.float64):
            raise InputError(f"a SignNetwork needs float32 or float64 weights; got {dtype}")
        size = max(1, _CHUNK_VALUES // max(1, math.prod(inputs.shape[1:])))
        self._freeze_map()
        with torch.autocast(self.device.type, enabled=False):
            if identity:
                mapped = inputs.to(self.device, dtype).flatten(1)
            else:
                chunks = (chunk.to(self.device, dtype) for chunk in inputs.split(size))
                mapped = torch.cat([self.feature_map(chunk).flatten(1) for chunk in chunks])
        if mapped.shape != (len(inputs), self.features):
            raise InputError(
                f"the model reads {self.features} features, but rows shaped "
                f"{tuple(inputs.shape[1:])} give {mapped.shape[1]}"
            )
        if not (mapped.norm(dim=1) * self.input_scale).square().isfinite().all():
            raise InputError("the features hold NaN, infinite or huge values: impute or scale them")
        return mapped

    def _margins(self, features: Tensor) -> Tensor:
        """The first layer's mean outputs over their deviation, in the dtype of `features`."""
        weight, bias = self.layers[0].weight_and_bias(features.dtype)
        if bias is None:
            largest = features.abs().amax(1, keepdim=True)  # so that tiny rows keep their direction
            features = features / largest.where(largest > 0, 1)
            return features @ weight.T / features.norm(dim=1, keepdim=True).clamp(min=1)
        variance = (self.input_scale * features.norm(dim=1, keepdim=True)).square() + 1
        return (self.input_scale * (features @ weight.T) + bias) * variance.rsqrt()

    def _silent(self, features: Tensor) -> Tensor:
        """The rows on which every output of the first layer is exactly 0."""
        if self.bias:
            return torch.zeros(len(features), dtype=torch.bool, device=features.device)
        return (features == 0).all(1)

    def _first_means(self, features: Tensor) -> Tensor:
        """The means of the first layer's signs, where sgn(0) = −1."""
        means = mean_sign(self._margins(features))
        return means if self.bias else means.masked_fill(self._silent(features)[:, None], -1)

    def train(self, mode: bool = True) -> "SignNetwork":
        super().train(mode)
        self._freeze_map()
        return self

    def _freeze_map(self) -> None:
        # Lightning warns of any module in evaluation mode, so the identity stays out of it.
        self.feature_map.train(isinstance(self.feature_map, nn.Identity))

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        names = [name.removeprefix(prefix) for name in state_dict if name.startswith(prefix)]
        if names and "_extra_state" not in names:
            if not all(name.startswith("stack.") and name.endswith(".mean") for name in names):
                raise InputError(
                    "this state holds a prior or a feature map, but not the record of the rows "
                    "that they saw: load the whole state_dict"
                )
            self.fitted_without_ids = True
        super()._load_from_state_dict(state_dict, prefix, *args)

    def get_extra_state(self) -> dict[str, Any]:
        return {
            "seen": torch.from_numpy(self.seen),
            "fitted": torch.from_numpy(self.fitted),
            "fitted_without_ids": self.fitted_without_ids,
            "sharpened": self.sharpened,
            "sketches": [sketch.to_state() for sketch in self.sketches],
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        # A union: a feature map without weights of its own is not replaced by loading.
        self.exclude(state["seen"])
        self.fitted = as_ids(state["fitted"])
        self.fitted_without_ids = bool(state["fitted_without_ids"])
        self.sharpened = bool(state["sharpened"])
        self.sketches = list(map(Sketch.from_state, state.get("sketches", ()))) or self.sketches


def as_ids(ids: Any) -> np.ndarray:
    array = np.asarray(ids.cpu() if isinstance(ids, Tensor) else ids)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise InputError("ids must be a list of whole numbers, one for each row")
    return array.astype(np.int64)


def as_inputs(inputs: Any) -> Tensor:
    if not isinstance(inputs, Tensor):
        try:
            array = np.asarray(inputs)
            dtype = np.float32 if array.dtype == np.float32 else np.float64
            inputs = torch.from_numpy(np.require(array, dtype, ["C", "W"]))
        except (TypeError, ValueError):
            raise InputError("inputs must be an array of numbers, one row an example") from None
    if inputs.ndim < 2:
        raise InputError(f"inputs must be shaped (rows, features); got {tuple(inputs.shape)}")
    return inputs.detach()


def _class_labels(classes: Any) -> tuple[Any, ...]:
    if np.ndim(classes) == 0:
        return tuple(range(check_integer("classes", classes, at_least=2)))
    labels = tuple(label.item() if hasattr(label, "item") else label for label in classes)
    if len(set(labels)) != len(labels) or len(labels) < 2:
        raise InputError(f"classes must list two or more different labels; got {labels!r}")
    return labels
