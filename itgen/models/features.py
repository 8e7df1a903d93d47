"""The feature map: fixed stages, then centring and whitening fitted on the reserved rows."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from itgen.errors import InputError
from itgen.models.config import FeaturesConfig

_FORMAT = 1
_CHUNK_VALUES = 2**18


class Features(nn.Module):
    """A fixed map from rows to a network's inputs. Make one with `fit_features`.

    It has no trainable parameters and treats each row on its own, so the mapped rows are as
    independent as the rows were.

    Attributes:
        config: the stages.
        input_shape, output_shape: of one row, before and after.
    """

    mean: Tensor | None
    projection: Tensor | None

    def __init__(
        self,
        config: FeaturesConfig,
        input_shape: tuple[int, ...],
        mean: Tensor | None = None,
        projection: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.config = config
        self.input_shape = tuple(int(size) for size in input_shape)
        self.register_buffer("mean", mean)
        self.register_buffer("projection", projection)
        self.output_shape = tuple(self(torch.zeros(1, *self.input_shape)).shape[1:])

    def forward(self, inputs: Tensor) -> Tensor:
        return self._fitted(self._fixed(inputs))

    @torch.no_grad()
    def transform(self, inputs: np.ndarray) -> Tensor:
        """The features of all `inputs`, in float32, computed a chunk at a time."""
        if tuple(inputs.shape[1:]) != self.input_shape:
            raise InputError(
                f"the features were fitted on rows shaped {self.input_shape}; "
                f"got rows shaped {tuple(inputs.shape[1:])}"
            )
        return _map_chunks(self, inputs, self.output_shape)

    def to_state(self) -> dict[str, Any]:
        """Plain values and tensors, which `torch.load(weights_only=True)` accepts."""
        return {
            "format": _FORMAT,
            "config": dataclasses.asdict(self.config),
            "input_shape": list(self.input_shape),
            "mean": self.mean,
            "projection": self.projection,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Features":
        """The map that `to_state` described."""
        if state.get("format") != _FORMAT:
            raise InputError(
                f"these features were saved in format {state.get('format')!r}, and this version "
                f"of itgen reads format {_FORMAT}; use the version that saved them"
            )
        config = FeaturesConfig(**state["config"])
        return cls(config, tuple(state["input_shape"]), state["mean"], state["projection"])

    def _fixed(self, rows: Tensor) -> Tensor:
        if self.config.power != 1:
            rows = rows.sign() * rows.abs() ** self.config.power
        if self.config.standardize:
            rows = nn.functional.layer_norm(rows, rows.shape[2 if rows.ndim == 4 else 1 :])
        return rows

    def _fitted(self, rows: Tensor) -> Tensor:
        if self.mean is not None:
            rows = rows - self.mean
        if self.projection is not None:
            rows = rows.flatten(1) @ self.projection
        if self.config.unit_norm:
            rows = nn.functional.normalize(rows.flatten(1), dim=1).reshape(rows.shape)
        return rows


def fit_features(config: FeaturesConfig, reserved_inputs: np.ndarray) -> Features:
    """The feature map of `config`, with its mean and whitening fitted on `reserved_inputs`."""
    shape = tuple(reserved_inputs.shape[1:])
    if len(reserved_inputs) == 0 and (config.center or config.whiten):
        raise InputError(
            "features.center and features.whiten need reserved rows; set data.reserved"
        )
    fixed = Features(dataclasses.replace(config, unit_norm=False), shape)
    rows = fixed.transform(reserved_inputs).double()
    mean = rows.mean(0) if config.center else None
    projection = None
    if config.whiten:
        _, values, axes = torch.linalg.svd((rows - rows.mean(0)).flatten(1), full_matrices=False)
        variances = values[: config.whiten] ** 2 / len(rows)
        scales = (variances + config.damping * variances.mean()).rsqrt()
        projection = (axes[: config.whiten].T * scales).float()
    return Features(config, shape, None if mean is None else mean.float(), projection)


def _map_chunks(
    function: Callable[[Tensor], Tensor], inputs: np.ndarray, shape: tuple[int, ...]
) -> Tensor:
    outputs = torch.empty(len(inputs), *shape, dtype=torch.float32)
    size = max(1, _CHUNK_VALUES // math.prod(inputs.shape[1:]))
    for start in range(0, len(inputs), size):
        chunk = np.array(inputs[start : start + size], dtype=np.float32)
        outputs[start : start + size] = function(torch.from_numpy(chunk))
    return outputs
