"""Noticing autocast in training, since the user may then predict with it, and itgen does not."""

from collections.abc import Callable
from contextlib import ExitStack

import numpy as np
import torch
from torch import nn

from itgen.sgld.certifier.guards.usage import is_compiled

TRIED_ROWS = 1024
_STANDARD_ERRORS, _LEAST_RISE = 3.0, 0.005
_NOTE = (
    "Training used autocast to {}. The certificate is about predictions without it, and so not "
    "about a Trainer's test or predict under that precision."
)
_WORSE = (
    "The model errs clearly more under autocast, and THE CERTIFICATE DOES NOT HOLD for such "
    "predictions. Predict without autocast, as a Trainer with precision='32-true' does. Inputs "
    "that lie far from zero are the usual cause, so centre them."
)


class Autocast:
    """Its `dtype` is that of the autocast in the first batch, or None if there was none."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._hooks, self._watched = model, ExitStack(), False
        self.dtype: torch.dtype | None = None

    @property
    def _device(self) -> str:
        return next(self._model.parameters()).device.type

    def look(self) -> None:
        if torch.is_autocast_enabled(self._device):
            self.dtype = torch.get_autocast_dtype(self._device)

    def watch_once(self) -> None:
        """Until `stop`. A hook would make a compiled model compile again."""
        if not self._watched and not is_compiled(self._model):
            for module in self._model.modules():
                hook = module.register_forward_pre_hook(lambda *_: self.look())
                self._hooks.enter_context(hook)
        self._watched = True

    def stop(self) -> None:
        self._hooks.close()

    def notes(self) -> list[str]:
        return [] if self.dtype is None else [_NOTE.format(str(self.dtype).removeprefix("torch."))]

    def warnings(self, losses: Callable[[], np.ndarray]) -> list[str]:
        """`losses` are the predictor's, on the same rows and with the same draws in each call."""
        if self.dtype is None:
            return []
        exact = losses()
        try:
            with torch.autocast(self._device, self.dtype, cache_enabled=False):
                rise = losses() - exact
        except Exception:  # What cannot run under autocast is not used under it.
            return []
        clear = rise.sum() > _STANDARD_ERRORS * np.linalg.norm(rise)
        return [_WORSE] * bool(clear and rise.mean() > _LEAST_RISE)
