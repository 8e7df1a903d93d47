"""The random generators that a dataset holds, found wherever its code can reach them."""

import functools
import itertools
import random
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from itgen.core.streams import stream_seed
from itgen.core.torch_streams import seeded_globals

_MOST_OBJECTS, _MOST_ITEMS = 5000, 256
_DATA = (torch.Tensor, np.ndarray, np.generic, str, bytes, int, float, ModuleType)


class Generators:
    """The global generators, and those that `owners` hold in attributes, closures or globals."""

    def __init__(self, *owners: Any) -> None:
        self._own = list(_find(owners))
        self._states: dict[int, list[Any]] = {}

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """All of them follow from `seed` inside the block, and go on as before after it."""
        if seed not in self._states:
            self._states[seed] = [_seeded_state(generator, seed) for generator in self._own]
        before = [_state(generator) for generator in self._own]
        try:
            self._set(self._states[seed])
            with seeded_globals(seed, "rows"):
                yield
        finally:
            self._set(before)

    def _set(self, states: list[Any]) -> None:
        for generator, state in zip(self._own, states, strict=True):
            set_state(generator, state)


def set_state(generator: Any, state: Any) -> None:
    """For a generator of NumPy, Python or torch."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _seeded_state(generator: Any, seed: int) -> Any:
    seed = stream_seed(seed, "own generators", bits=32)
    if isinstance(generator, torch.Generator):
        return torch.Generator(generator.device).manual_seed(seed).get_state()
    if isinstance(generator, random.Random):
        return random.Random(seed).getstate()
    state = _state(generator)
    kind = getattr(np.random, state["bit_generator"], None)
    if kind is None:  # It comes from another library, and at least repeats itself from here.
        return state
    wrap = np.random.Generator if isinstance(generator, np.random.Generator) else type(generator)
    return _state(wrap(kind(seed)))


def _find(owners: Iterable[Any]) -> Iterator[Any]:
    queue, seen = deque(owners), dict[int, Any]()
    while queue and len(seen) < _MOST_OBJECTS:
        value = queue.popleft()
        if id(value) in seen or isinstance(value, (*_DATA, random.SystemRandom)):
            continue
        seen[id(value)] = value
        if isinstance(
            value, np.random.Generator | np.random.RandomState | random.Random | torch.Generator
        ):
            yield value
        else:
            queue.extend(itertools.islice(_parts(value), _MOST_ITEMS))


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, FunctionType):
        named = [value.__globals__.get(name) for name in value.__code__.co_names]
        return [*_closed_over(value), value.__defaults__, value.__kwdefaults__, *named]
    if isinstance(value, MethodType):
        return value.__self__, value.__func__
    if isinstance(value, type):
        # torch's own classes hold none, and lead to much of the library.
        own = value.__module__.partition(".")[0] not in ("torch", "builtins", "typing", "itgen")
        return [*vars(value).values(), *value.__bases__] if own else ()
    bound = type(value).__name__.endswith("function_or_method")  # such as `generator.normal`
    owner = getattr(value, "__self__", None) if bound else None
    return [*getattr(value, "__dict__", {}).values(), owner, type(value)]


def _closed_over(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # The variable has no value yet.
            continue
