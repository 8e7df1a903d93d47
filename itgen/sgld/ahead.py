"""Doing the small jobs of many steps in one go.

A step's matrix products empty the processor's cache, so code that runs once a step runs several
times slower than the same code in a loop.
"""

from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

STRETCH = 25


class Ahead(Generic[T]):
    """A pure function of the step, computed for `stretch` steps at a time.

    No value is handed out twice, so it may be a generator that its reader uses up.
    """

    def __init__(self, compute: Callable[[int], T], stretch: int = STRETCH) -> None:
        self._compute, self._stretch = compute, stretch
        self._ready: dict[int, T] = {}

    def take(self, step: int) -> T:
        if step not in self._ready:
            self._ready = {t: self._compute(t) for t in range(step, step + self._stretch)}
        return self._ready.pop(step)
