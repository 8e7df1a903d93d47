"""Whether a run uses the compiled passes. They give the plain results, up to rounding."""

import functools
import importlib.util
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from itgen.errors import check_choice, warn

if TYPE_CHECKING:
    from itgen.sgld.fused.passes import Passes

_SWITCH = "ITGEN_FAST"
# Loading takes about a second, which so many weights times steps win back.
_FEWEST_WEIGHTS, _LEAST_WORK = 2**16, 2**26


def is_allowed() -> bool:
    return _setting() != "0" and _is_installed()


def choose(parameters: Sequence[Tensor], steps: int) -> "Passes | None":
    """For a run of at least `steps` steps. No clock has a say, so that a run repeats itself."""
    weights = sum(map(Tensor.numel, parameters))
    pays = weights >= _FEWEST_WEIGHTS and weights * steps >= _LEAST_WORK
    if not ((pays or _setting() == "1") and is_allowed()):
        return None
    return _load() if all(p.is_cpu and p.dtype == torch.float32 for p in parameters) else None


def _setting() -> str:
    check_choice(_SWITCH, setting := os.environ.get(_SWITCH) or "auto", ("auto", "0", "1"))
    return setting


@functools.cache
def _is_installed() -> bool:
    return importlib.util.find_spec("numba") is not None


@functools.cache
def _load() -> "Passes | None":
    try:
        from itgen.sgld.fused.passes import Passes

        return Passes()
    except Exception as error:  # Numba may be there for another package, in any version or state.
        cause = str(error).strip().partition("\n")[0]
        warn(
            f"The compiled step cannot be used ({type(error).__name__}: {cause}), so itgen takes "
            f"the plain one. Run pip install -U 'itgen[fast]', or set {_SWITCH}=0."
        )
        return None
