"""The predictor: an average of the iterates, with batch-norm statistics from reserved rows."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from itgen.core.guards import evaluation_mode
from itgen.core.torch_streams import seeded_globals
from itgen.sgld.certifier.evaluation import EvaluatedView
from itgen.sgld.certifier.guards.buffers import norm_layers


class Average:
    """The average of the iterates that weights step t by t^power; with None, the last iterate."""

    def __init__(self, parameters: Sequence[Tensor], power: float | None) -> None:
        self._power, self._mass = power, 0.0
        self._means = {} if power is None else {p: p.detach().clone() for p in parameters}

    @property
    def values(self) -> dict[Tensor, Tensor]:
        return self._means if self._mass else {}

    @torch.no_grad()
    def update(self, step: int) -> None:
        if self._power is not None:
            self._mass += (weight := float(step) ** self._power)
            for parameter, mean in self._means.items():
                mean.lerp_(parameter, weight / self._mass)

    def state_dict(self) -> dict[str, Any]:
        return {"mass": self._mass, "means": [mean.clone() for mean in self._means.values()]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._mass = state["mass"]
        for mean, saved in zip(self._means.values(), state["means"], strict=True):
            mean.copy_(saved)


class NormStatistics:
    """Running statistics that read only reserved rows. A layer that stays frozen keeps its own.

    Attributes:
        trained: the positions, among the model's normalizations, of those ever in training mode.
    """

    def __init__(
        self, model: nn.Module, view: EvaluatedView, reserved: np.ndarray, batch_size: int
    ) -> None:
        self._model, self._view, self.layers = model, view, norm_layers(model)
        self._batches = np.array_split(reserved, max(1, len(reserved) // max(2, batch_size)))
        self.trained: set[int] = set()
        self._measured: tuple[int, list[Tensor]] = (-1, [])

    def follow(self, step: int, modes: Mapping[nn.Module, bool]) -> list[nn.Module]:
        """Update the layers that are training on one reserved batch, as a batch of theirs would."""
        active = [layer for layer in self.layers if modes.get(layer)]
        self.trained.update(map(self.layers.index, active))
        if active:
            with self._measuring(active, step):
                self._view.outputs(self._batches[step % len(self._batches)])
        return list(active)

    def measure(self, step: int) -> None:
        """Give the layers the statistics of all reserved rows, under the present weights."""
        layers = [self.layers[number] for number in sorted(self.trained)]
        buffers = [buffer for layer in layers for buffer in layer.buffers(recurse=False)]
        if self._measured[0] == step:
            for buffer, value in zip(buffers, self._measured[1], strict=True):
                buffer.data.copy_(value)
            return
        momenta = {layer: layer.momentum for layer in layers}
        try:
            with self._measuring(layers, step):
                for count, rows in enumerate(self._batches if layers else (), 1):
                    for layer in layers:
                        layer.momentum = 1 / count
                    self._view.outputs(rows)
        finally:
            for layer, momentum in momenta.items():
                layer.momentum = momentum
        self._measured = (step, [buffer.clone() for buffer in buffers])

    @contextmanager
    def _measuring(self, layers: Sequence[nn.Module], step: int) -> Iterator[None]:
        device = next(self._model.parameters()).device
        with (
            torch.no_grad(),
            evaluation_mode(self._model),
            seeded_globals(0, "reserved rows", step, device=device),
        ):
            for layer in layers:
                layer.training = True
            yield
