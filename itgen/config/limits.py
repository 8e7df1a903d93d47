"""Sizes that no run could mean, and the lack of memory that smaller ones can still meet."""

import errno
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from itgen.errors import InputError

# A run keeps a row of figures for every step, and looks at its whole schedule before the first.
MOST_STEPS = 10**7
_MOST_LAYERS = 1_000
# Other whole numbers must fit an array's index, and other numbers must survive being squared.
_ANY_INTEGER, _ANY_NUMBER = 10**18, 1e100
_LARGEST = {
    "sgld.steps": MOST_STEPS,
    "pacbayes.steps": MOST_STEPS,
    "pacbayes.prior_steps": MOST_STEPS,
    "pacbayes.extractor_epochs": 10**5,
    "pacbayes.extractor_shift": 10**3,
    "pacbayes.samples": 10**6,
    "pacbayes.draws": 10**7,
    "model.epochs": 10**5,
    "model.shift": 10**3,
    "model.kernel": 1_001,
    "features.angles": 360,
    "features.scales": 16,
    "features.grid": 10**3,
    "trainer.devices": 10**3,
    "trainer.num_nodes": 10**5,
    "gap.workers": 10**5,
    "sweep.workers": 10**5,
}
_WIDTHS = ("model.hidden", "pacbayes.hidden", "pacbayes.extractor")
# Labels, and numbers that size nothing. A grid's values are checked as those of their own keys.
_FREE = ("data.classes", "data.missing", "trainer.checkpoint_seconds", "sweep.grid")
_NO_MEMORY = re.compile(
    "allocate memory|out of memory|not enough memory|bad_alloc|size calculation overflow"
    "|array is too big|can't start new thread|failed to map segment",
    re.IGNORECASE,
)


def _numbers(value: Any) -> Iterator[float]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _numbers(item)
    elif isinstance(value, int | float):
        yield value


def check_size(key: str, value: Any) -> None:
    """Refuse a number in the setting `key` that would hang a run or overflow."""
    if key in _WIDTHS and len(value or ()) > _MOST_LAYERS:
        raise InputError(f"{key} lists {len(value):,} layers; use at most {_MOST_LAYERS:,}")
    for number in () if key in _FREE else _numbers(value):
        limit = _LARGEST.get(key, _ANY_INTEGER if isinstance(number, int) else _ANY_NUMBER)
        if number > limit:
            shown = f"{limit:,}" if limit <= MOST_STEPS else f"{limit:.0e}"
            raise InputError(f"{key} is too large for any run; use at most {shown}")


def check_weights_fit(key: str, widths: Sequence[int]) -> None:
    """Refuse layers that cannot be trained here. The system would end such a run without a word."""
    if not hasattr(os, "sysconf"):
        return
    weights = sum(a * b for a, b in itertools.pairwise(widths))
    # Four bytes each, and at least as much for the gradient and for two buffers of the optimizer.
    needed, memory = 16 * weights, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > memory:
        raise InputError(
            f"{key} gives at least {weights:,} weights, which need {needed / 2**30:,.0f} GiB of "
            f"memory to train, and this machine has {memory / 2**30:,.0f} GiB; use narrower layers"
        )


def lacks_memory(error: BaseException) -> bool:
    """Each library has a way of its own to say so."""
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return True
    return not isinstance(error, InputError) and _NO_MEMORY.search(str(error)) is not None


def overflows(error: BaseException) -> bool:
    """Whether settings that are each within their limit have met in a number that is not."""
    return isinstance(error, OverflowError) or "to type float without overflow" in str(error)
