"""Keeping each certificate with the weights that it is about, whatever is saved or loaded."""

import dataclasses
import weakref
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from itgen.errors import warn
from itgen.lightning.certify.module import attached
from itgen.lightning.certify.outcome import marks
from itgen.lightning.metrics import has_weights
from itgen.models.copying import same_outputs
from itgen.theory import Report

_REPLACED = (
    "This checkpoint carries no certificate, since a hook has replaced or removed weights that "
    "were certified. Certify averages the weights itself, so leave them as they are. Keep the "
    "statistics of batch norm too, even in a frozen backbone, unless that stays in evaluation mode."
)
_OTHER_WEIGHTS = (
    "The module's weights have changed since training, as they do with ckpt_path='best'. This "
    "report is about predictor(), and no longer about the module."
)
_OTHER_OUTPUTS = (
    "The module predicts differently than at the end of training, as it does if a threshold or "
    "another attribute has been set. This report is about predictor(), and no longer about the "
    "module."
)
_MOVED = (
    "predictor(), losses= or a claim gives other results than at the end of training, so it reads "
    "something that has changed since, such as a global threshold. THE CERTIFICATE DOES NOT HOLD "
    "until that is put back."
)
_OF_CHECKPOINT = " The module has the weights of step {steps}, whose certificate is {risk:.4f}."


class Checkpoints:
    """Knows the certificates that were saved, and the module that a fit has left."""

    def __init__(self) -> None:
        self._saved: dict[tuple[int, ...], Mapping[str, Any]] = {}
        self._module: weakref.ref[nn.Module] | None = None
        self._compared: tuple[Callable[[nn.Module], list[Tensor]], nn.Module] | None = None
        self._certified: list[Tensor] | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A spawned process gets a module of its own.
        return vars(self) | {"_module": None, "_compared": None}

    def confirm(
        self, checkpoint: dict[str, Any], certified: nn.Module | None, trained: Container[str]
    ) -> None:
        """Take the certificate out, unless the file has the weights of `certified`."""
        if certified is not None and has_weights(
            checkpoint.get("state_dict", {}), certified, trained
        ):
            self._saved[tuple(marks(certified))] = checkpoint["certificate"]
        else:
            del checkpoint["certificate"]
            warn(_REPLACED)

    def watch(self, module: nn.Module) -> None:
        self._module, self._compared = weakref.ref(module), None

    def compare_with(self, frozen: nn.Module, probe: Callable[[nn.Module], list[Tensor]]) -> None:
        self._compared, self._certified = (probe, frozen), None
        with suppress(Exception):
            self._certified = probe(frozen)

    def _predictor_has_moved(self) -> bool:
        with suppress(Exception):  # The user's forward may fail in any way.
            if self._compared is not None and self._certified is not None:
                return not same_outputs(self._certified, self._compared[0](self._compared[1]))
        return False

    def predicts_otherwise(self, module: nn.Module) -> bool:
        """False also if the two cannot be compared, as on different devices."""
        if self._compared is None:
            return False
        probe, frozen = self._compared
        try:
            with attached(module, None):
                return not same_outputs(probe(frozen), probe(module))
        except Exception:  # The user's forward may fail in any way.
            return False

    def report(self, report: Report, left: list[int]) -> Report:
        """The fit's report, with a warning if the module is no longer as the fit `left` it."""
        if self._predictor_has_moved():
            report = dataclasses.replace(report, warnings=(*report.warnings, warn(_MOVED)))
        module = None if self._module is None else self._module()
        if module is None:
            return report
        if (now := marks(module)) != left:
            entry = self._saved.get(tuple(now), {})
            known = entry.get("risk") is not None
            message = _OTHER_WEIGHTS + (_OF_CHECKPOINT.format(**entry) if known else "")
        elif self.predicts_otherwise(module):
            message = _OTHER_OUTPUTS
        else:
            return report
        return dataclasses.replace(report, warnings=(*report.warnings, warn(message)))
