"""The feature map: fixed stages, then centring and whitening fitted on the reserved rows."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from itgen.errors import InputError
from itgen.models.backbones.backbone import Backbone, holds_text
from itgen.models.config import FeaturesConfig
from itgen.models.feature_cache import cached_block
from itgen.models.images import align, resize, scatter, signed_power

# Raise this when a stage changes what it computes: saved maps and cached blocks both carry it.
_FORMAT = 1

_WAVELET_KEYS = ("angles", "scales", "frequency", "grid")
_IMAGE_STAGES = (("align", False, "false"), ("kind", "none", "none"), ("image_size", None, "null"))

# Rows go through in blocks, and through the wavelets in smaller pieces that fit a CPU's cache.
_BLOCK_VALUES = 2**22
_PIECE_VALUES = 2**16
_FEWEST_CACHED_VALUES = 2**18
# With this few features a row's length is much of what it says, so it is squashed, not dropped.
_FEW_FEATURES = 8


class Features(nn.Module):
    """A fixed map from rows to a network's inputs. Make one with `fit_features`.

    It has no trainable parameters and treats each row on its own, so the mapped rows are as
    independent as the rows were. Call it on a batch, or give `transform` a whole data set.

    Args:
        config: the stages.
        input_shape: the shape of one row.
        mean: what to subtract after the fixed stages, if anything.
        projection: the whitening matrix, if there is one.
        backbone: the frozen encoder that `config` names, which `fit_features` loads.

    Attributes:
        config: the stages, with the revision of any backbone.
        input_shape: the shape of one row before the map.
        output_shape: its shape afterwards.

    Examples:
        >>> rows = np.random.default_rng(0).normal(size=(50, 12))
        >>> features = itgen.models.fit_features(itgen.models.FeaturesConfig(whiten=10), rows)
        >>> copy = itgen.models.Features.from_state(features.to_state())
        >>> copy.transform(rows).shape, copy(torch.randn(3, 12)).shape
        (torch.Size([50, 10]), torch.Size([3, 10]))
    """

    mean: Tensor | None
    projection: Tensor | None

    _reads_no_labels = True  # for the checks of a start

    def __init__(
        self,
        config: FeaturesConfig,
        input_shape: tuple[int, ...],
        mean: Tensor | None = None,
        projection: Tensor | None = None,
        *,
        backbone: Backbone | None = None,
    ) -> None:
        super().__init__()
        self.config, self.backbone = config, backbone
        self.input_shape = tuple(int(size) for size in input_shape)
        if (backbone is None) != (config.backbone is None):
            raise InputError("a map with features.backbone is made by fit_features")
        for key, off, word in _IMAGE_STAGES if len(self.input_shape) != 3 else ():
            if getattr(config, key) != off:
                raise InputError(
                    f"features.{key} needs images shaped (channels, height, width), but the rows "
                    f"are shaped {self.input_shape}; set it to {word}"
                )
        self._embedded_shape = self.input_shape if backbone is None else (backbone.width,)
        self.register_buffer("mean", mean)
        self.register_buffer("projection", projection)
        fixed = self._fixed(torch.zeros(1, *self._embedded_shape, dtype=torch.float32))
        self._fixed_shape = tuple(fixed.shape[1:])
        self.output_shape = self._fixed_shape if projection is None else (projection.shape[1],)

    def forward(self, inputs: Tensor) -> Tensor:
        """Map one batch. Calling the module does the same.

        Args:
            inputs: a tensor of rows, each shaped `input_shape`.

        Returns:
            Their features, each shaped `output_shape`.
        """
        self._check_shape(tuple(inputs.shape[1:]))
        if len(inputs) == 0:
            return inputs.new_empty(0, *self.output_shape)
        if self.backbone is not None:
            embedded = self.backbone.embed(inputs.detach().float().cpu().numpy())
            inputs = torch.from_numpy(embedded).to(inputs)
        return self._finished(self._fixed(inputs))

    @torch.no_grad()
    def transform(self, inputs: np.ndarray) -> Tensor:
        """Map a whole data set.

        Beside its result it holds one block of rows at a time. Wavelets and a backbone's embeddings
        are cached on disk.

        Args:
            inputs: an array of rows, each shaped `input_shape`.

        Returns:
            Their features, in float32 on the CPU.
        """
        self._check_shape(tuple(inputs.shape[1:]))
        if self.backbone is not None:
            inputs = self.backbone.embed(inputs)
        outputs = torch.empty(len(inputs), *self.output_shape, dtype=torch.float32)
        widest = max(math.prod(self._embedded_shape), math.prod(self._fixed_shape))
        size = max(1, _BLOCK_VALUES // widest)
        for start in range(0, len(inputs), size):
            rows = np.array(inputs[start : start + size], dtype=np.float32, order="C")
            block = self._finished(self._fixed_block(rows))
            finite = np.isfinite(block.numpy()).reshape(len(rows), -1).all(1)
            if not finite.all():
                raise InputError(
                    f"row {start + finite.argmin()} (counting from 0) has features that are not "
                    "finite; look in it for NaN, infinite or huge values"
                )
            outputs[start : start + size] = block
        return outputs

    def to_state(self) -> dict[str, Any]:
        """The map in a form that can be saved.

        Returns:
            Plain values and tensors, which `torch.load(weights_only=True)` accepts.
        """
        config = {
            key: value.item() if isinstance(value, np.generic) else value
            for key, value in dataclasses.asdict(self.config).items()
        }
        return {
            "format": _FORMAT,
            "config": config,
            "input_shape": list(self.input_shape),
            "mean": None if self.mean is None else self.mean.cpu().clone(),
            "projection": None if self.projection is None else self.projection.cpu().clone(),
            "backbone": self.backbone and self.backbone.to_state(),
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Features":
        """Rebuild a saved map.

        Args:
            state: what `to_state` returned.

        Returns:
            A map that gives the same features.
        """
        if state.get("format") != _FORMAT:
            raise InputError(
                f"these features were saved in format {state.get('format')!r}, and this version "
                f"of itgen reads format {_FORMAT}; use the version that saved them"
            )
        try:
            config, shape = FeaturesConfig(**state["config"]), tuple(state["input_shape"])
            backbone = None
            if config.backbone is not None:
                backbone = Backbone.from_state(config, shape, state["backbone"])
            return cls(config, shape, state["mean"], state["projection"], backbone=backbone)
        except (KeyError, TypeError) as error:
            raise InputError(
                f"the saved features are incomplete or from a newer itgen ({error}); "
                "use the version that saved them"
            ) from None

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        if shape != self.input_shape:
            raise InputError(
                f"the features were fitted on rows shaped {self.input_shape}; got rows shaped "
                f"{shape}. Give new rows the shape of the training rows"
            )

    def _fixed(self, rows: Tensor) -> Tensor:
        config = self.config
        if config.image_size is not None and self.backbone is None:
            rows = resize(rows, config.image_size)
        if config.power != 1:
            rows = signed_power(rows, config.power)
        if config.align:
            rows = align(rows)
        if config.kind == "wavelets":
            pieces = rows.split(max(1, _PIECE_VALUES // math.prod(rows.shape[1:])))
            wavelets = {name: getattr(config, name) for name in _WAVELET_KEYS}
            rows = torch.cat([scatter(piece, **wavelets) for piece in pieces])
        return rows

    def _fixed_block(self, rows: np.ndarray) -> Tensor:
        def compute(rows: np.ndarray) -> np.ndarray:
            return self._fixed(torch.from_numpy(rows)).numpy()

        config = self.config
        if config.kind != "wavelets" or rows.size < _FEWEST_CACHED_VALUES:
            return torch.from_numpy(compute(rows))
        keys = ("power", "align", *_WAVELET_KEYS)
        settings = [_FORMAT, *(float(getattr(config, key)) for key in keys)]
        settings += [config.image_size] if config.image_size else []
        shape = (len(rows), *self._fixed_shape)
        return torch.from_numpy(cached_block(compute, rows, settings=settings, shape=shape))

    def _finished(self, rows: Tensor) -> Tensor:
        if self.config.standardize:
            rows = F.layer_norm(rows, rows.shape[2 if rows.ndim == 4 else 1 :])
        if self.mean is not None:
            rows = rows - self.mean.to(rows)
        if self.projection is not None:
            rows = rows.flatten(1) @ self.projection.to(rows)
        if not self.config.unit_norm:
            return rows
        if rows.ndim == 2 and rows.shape[1] <= _FEW_FEATURES:
            return _unit_rows(F.pad(rows, (0, 1), value=1))[:, :-1]
        return _unit_rows(rows)


def fit_features(
    config: FeaturesConfig, reserved_inputs: np.ndarray, *, progress: bool = False
) -> Features:
    """The feature map of `config`, with its mean and whitening fitted on `reserved_inputs`.

    Args:
        config: the stages.
        reserved_inputs: (rows, features) or (rows, channels, height, width). A bound holds only if
            none of these rows is among the n that it counts. There may be no rows, if `config`
            neither centres nor whitens. For a text backbone, each row ends in its text.
        progress: show on standard error how far a backbone has got, here and in `transform`.

    Returns:
        The fitted map.

    Examples:
        >>> split = itgen.data.load_split(itgen.data.DataConfig(name="breast-cancer"), seed=0)
        >>> config = itgen.models.FeaturesConfig(whiten=10)
        >>> itgen.models.fit_features(config, split.reserved.inputs).output_shape
        (10,)
    """
    shape = tuple(reserved_inputs.shape[1:])
    if not shape or 0 in shape:
        raise InputError(
            "the inputs must be shaped (rows, features) or (rows, channels, height, width), with "
            f"at least one feature; got {tuple(reserved_inputs.shape)}"
        )
    backbone = None
    if config.backbone is not None:
        backbone = Backbone.fit(config, reserved_inputs, progress=progress)
        config = backbone.config
    elif holds_text(reserved_inputs):
        raise InputError(
            "the rows hold text (data.text), which needs an encoder: set features.backbone, for "
            "example to intfloat/e5-small-v2"
        )
    if not config.center and config.whiten is None:
        return Features(config, shape, backbone=backbone)
    if len(reserved_inputs) == 0:
        key, off = ("center", "false") if config.center else ("whiten", "null")
        raise InputError(
            f"features.{key} is fitted on reserved rows, and there are none; raise data.reserved, "
            f"or set features.{key} to {off}"
        )
    unfitted = Features(dataclasses.replace(config, unit_norm=False), shape, backbone=backbone)
    rows = unfitted.transform(reserved_inputs).double()
    mean = projection = None
    if config.center:
        mean = rows.mean(0).float()
        rows -= mean
    if config.whiten is not None:
        projection = _whitening(rows.flatten(1), config.whiten, config.damping).float()
    return Features(config, shape, mean, projection, backbone=backbone)


def _unit_rows(rows: Tensor) -> Tensor:
    flat = rows.flatten(1)
    # Dividing by the largest entry first keeps the squares from overflowing or vanishing.
    largest = flat.abs().amax(1, keepdim=True)
    flat = flat / largest.where(largest > 0, 1)
    return (flat / flat.norm(dim=1, keepdim=True).clamp(min=1)).reshape(rows.shape)


def _whitening(rows: Tensor, dimensions: int, damping: float) -> Tensor:
    """Columns u_j/√(λ_j + damping·mean λ), for the leading eigenpairs of the second moment."""
    count, width = rows.shape
    if dimensions > width:
        raise InputError(
            f"features.whiten is {dimensions}, but a row has only {width} features; lower it"
        )
    if dimensions >= count:
        raise InputError(
            f"features.whiten is {dimensions}, which needs more than the {count} reserved rows; "
            "lower it, or raise data.reserved"
        )
    wide = width > count
    variances, axes = torch.linalg.eigh((rows @ rows.T if wide else rows.T @ rows) / count)
    variances, axes = variances[-dimensions:].flip(0), axes[:, -dimensions:].flip(1)
    if variances[0] <= 0:
        raise InputError(
            "features.whiten found no variation in the reserved rows; raise data.reserved, or "
            "set features.whiten to null"
        )
    if wide:
        axes = F.normalize(rows.T @ axes, dim=0)
    # The sign of an eigenvector differs between machines, and with it the whole run would.
    axes = axes * axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()
    scales = (variances + damping * variances.mean()).rsqrt()
    # Along an axis with no variance there is only rounding error to magnify.
    return axes * scales.where(variances > 1e-12 * variances[0], 0)
