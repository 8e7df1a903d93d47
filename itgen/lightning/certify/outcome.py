"""What is left of a fit once Lightning has torn it down, also in the process that spawned it."""

import os
import shutil
import tempfile
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from itgen.core import provenance
from itgen.core.checksums import checksums
from itgen.errors import InputError
from itgen.models.copying import independent_copy
from itgen.theory import Report


def marks(module: nn.Module) -> list[int]:
    return checksums([*module.parameters(), *module.buffers()], torch.device("cpu")).tolist()


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """The results of a finished fit.

    Attributes:
        frozen: the predictor, or why it could not be copied.
        state: for a further fit of the same weights.
        marks: of the module as the fit left it, with the predictor's weights.
        trained: the entries of its `state_dict` that the fit has changed.
    """

    report: Report
    frozen: nn.Module | str
    state: dict[str, Any]
    marks: list[int]
    trained: frozenset[str] = frozenset()

    def predictor(self) -> nn.Module:
        if isinstance(self.frozen, str):
            raise InputError(
                f"the module cannot be copied ({self.frozen}); use the module itself, which holds "
                "the predictor's weights after the fit, in evaluation mode"
            )
        frozen = independent_copy(self.frozen)
        provenance.mark_trained(frozen.parameters())
        return frozen


class Mailbox:
    """A private folder through which spawned processes hand their outcome to their parent."""

    def __init__(self) -> None:
        self._parent = os.getpid()
        self._file = Path(tempfile.mkdtemp(prefix="itgen-")) / "outcome.pt"
        weakref.finalize(self, _remove, self._file.parent, self._parent)

    def post(self, outcome: Outcome) -> None:
        if os.getpid() != self._parent and self._file.parent.is_dir():
            torch.save(outcome, self._file)

    def collect(self) -> Outcome | None:
        if not self._file.exists():
            return None
        return torch.load(self._file, map_location="cpu", weights_only=False)

    def empty(self) -> None:
        self._file.unlink(missing_ok=True)


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
