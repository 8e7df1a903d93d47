"""Noticing state outside the model that its predictions read, such as a global tensor."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from itgen.core import guards
from itgen.core.guards.probes import Reading
from itgen.sgld.precision import full_precision

_CHANGED = (
    "The model predicts otherwise than at first for the same weights and rows, so it reads "
    "something that has changed outside it, such as a global tensor, a closure or a transform. If "
    "that was learned or tuned on the training rows, THE CERTIFICATE DOES NOT HOLD: make it a "
    "parameter of the model, for the optimizer to train. A schedule of the step count is harmless."
)


class HiddenState:
    """The same weights and buffers must go on giving the same predictions.

    Args:
        probe: the outputs on some fixed rows.
        pristine: a block in which the model's own attributes are as they were at first.
    """

    def __init__(
        self,
        model: nn.Module,
        trained: Sequence[Tensor],
        probe: Callable[[], Any],
        pristine: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        self._model, self._trained, self._probe, self._pristine = model, trained, probe, pristine
        with self._trial():
            self._values = [tensor.detach().cpu().clone() for tensor in self._tensors()]
            self._first = self._last = Reading.of(probe())
            # Rows that a generator of the dataset's own augments differ at every reading.
            self._repeats = not self._first.differs(Reading.of(probe()))

    def warnings(self) -> list[str]:
        """As of the last `has_moved`."""
        return [_CHANGED] * self._first.differs(self._last)

    def has_moved(self) -> bool:
        """Whether the predictions have changed since this was last asked."""
        if not self._repeats:
            return False
        with self._trial():
            for tensor, value in zip(self._tensors(), self._values, strict=False):
                if tensor.shape == value.shape:
                    tensor.data.copy_(value)
            before, self._last = self._last, Reading.of(self._probe())
        return before.differs(self._last)

    def _tensors(self) -> list[Tensor]:
        return [*self._trained, *self._model.buffers()]

    @contextmanager
    def _trial(self) -> Iterator[None]:
        with (
            self._pristine(),
            torch.no_grad(),
            guards.trial_weights(self._model, self._trained),
            guards.evaluation_mode(self._model),
            full_precision(self._trained[0].device),
        ):
            yield
