"""Plain Python attributes of a model, which could carry one fold's data to another.

Most attributes that change are harmless: metrics, lists of outputs, caches. So they are not put
back, as buffers are. A step is rehearsed with their present and their first values, and must give
the same result with both.
"""

import argparse
import copy
import functools
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from itgen.core.checksums import checksum
from itgen.core.guards.generators import set_state

# torch's own tables have other guards, and Lightning's bookkeeping is no part of the model.
_SKIPPED = {"_parameters", "_buffers", "training"}
_SKIPPED |= {"_trainer", "_current_fx_name", "_metric_attributes", "_device", "_dtype"}
_DEEPEST, _MOST_ITEMS, _MOST_BYTES = 4, 10_000, 2**28
_SAME, _BEYOND_NOISE = 1e-6, 10


class Snapshot:
    """The attributes of a model's modules, with the containers and user objects inside them."""

    def __init__(self, model: nn.Module) -> None:
        self._seen = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
        self._tables: list[tuple[str, dict[Any, Any], dict[Any, Any]]] = []
        self._values: list[tuple[str, Any, Any]] = []
        self._visit("", model, 0)

    def changed(self) -> list[str]:
        names = [
            _join(path, key)
            for path, live, saved in self._tables
            for key in _changed_keys(live, saved)
        ]
        return names + [path for path, live, saved in self._values if not _holds(live, saved)]

    def restore(self) -> None:
        for _, live, saved in self._tables:
            for key in _changed_keys(live, saved):
                if key in saved:
                    live[key] = saved[key]
                else:
                    del live[key]
        for _, live, saved in self._values:
            if not _holds(live, saved):
                _write(live, saved)

    def _visit(self, path: str, value: Any, depth: int) -> None:
        if id(value) in self._seen or depth > _DEEPEST:
            return
        self._seen.add(id(value))
        parts: Mapping[Any, Any] = {}
        if isinstance(value, nn.Module):
            for name, child in value.named_children():
                self._visit(_join(path, name), child, 0)
        if isinstance(value, dict | nn.Module) or _is_users(value):
            live = value if isinstance(value, dict) else vars(value)
            parts = {key: part for key, part in live.items() if key not in _SKIPPED}
            self._tables.append((path, live, parts))
        elif (saved := _read(value)) is not None:
            self._values.append((path, value, saved))
        if isinstance(value, list | tuple | deque) and len(value) <= _MOST_ITEMS:
            parts = dict(enumerate(value))
        for key, part in parts.items() if len(parts) <= _MOST_ITEMS else ():
            self._visit(_join(path, key), part, depth + 1)


@contextmanager
def preserved(model: nn.Module, meanwhile: Snapshot | None = None) -> Iterator[None]:
    """Leave the attributes as they are now. Inside the block they are those of `meanwhile`."""
    now = Snapshot(model)
    try:
        if meanwhile is not None:
            meanwhile.restore()
        yield
    finally:
        if meanwhile is not None:
            meanwhile.restore()  # It may hold objects that the model has since let go.
        now.restore()


def influence(
    model: nn.Module, first: Snapshot, rehearse: Callable[[], list[Tensor]]
) -> bool | None:
    """Whether `rehearse` tells the attributes from their `first` values; None if unclear."""

    def result(snapshot: Snapshot | None) -> list[Tensor]:
        with preserved(model, snapshot):
            return [tensor.detach().double().nan_to_num(0, 0, 0) for tensor in rehearse()]

    try:
        now = result(None)
        if (change := _distance(now, result(first))) <= _SAME:
            return False
        # Some GPU kernels differ from call to call by themselves.
        if change > _BEYOND_NOISE * _distance(now, result(None)):
            return True
    except Exception:  # The user's code may fail in any way without an attribute that it expects.
        return None
    return None if change > _SAME**0.5 else False


def _distance(first: list[Tensor], second: list[Tensor]) -> float:
    if [a.shape for a in first] != [b.shape for b in second]:
        return np.inf
    pairs = zip(first, second, strict=True)
    return max((float((a - b).norm() / a.norm().clamp(min=1e-30)) for a, b in pairs), default=0.0)


def _join(path: str, key: Any) -> str:
    return f"{path}.{key}".lstrip(".")


def _changed_keys(live: dict[Any, Any], saved: dict[Any, Any]) -> list[Any]:
    def same(a: Any, b: Any) -> bool:
        return a is b or (type(a) is type(b) and isinstance(a, int | float | str) and a == b)

    added = [key for key in live if key not in saved and key not in _SKIPPED]
    return added + [key for key in saved if key not in live or not same(live[key], saved[key])]


def _read(value: Any) -> Any:
    """A copy of the contents of something that changes in place; None for anything else."""
    if isinstance(value, list | deque | set):
        return copy.copy(value)
    if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_meta:
        return value.detach().clone() if value.nbytes <= _MOST_BYTES else None
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return np.array(value) if value.nbytes <= _MOST_BYTES else None
    if isinstance(value, torch.Generator | np.random.RandomState):
        return value.get_state()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    return value.getstate() if type(value) is random.Random else None


def _holds(value: Any, saved: Any) -> bool:
    if isinstance(value, list | deque):
        return len(value) == len(saved) and all(a is b for a, b in zip(value, saved, strict=True))
    if isinstance(value, set):
        return value == saved
    if isinstance(value, np.ndarray):
        return value.tobytes() == saved.tobytes()
    if isinstance(value, Tensor | torch.Generator):
        now = value if isinstance(value, Tensor) else value.get_state()
        return now.shape == saved.shape and int(checksum(now)) == int(checksum(saved))
    with np.printoptions(threshold=sys.maxsize):
        return repr(_read(value)) == repr(saved)


def _write(value: Any, saved: Any) -> None:
    if isinstance(value, list | deque | set):
        value.clear()
        value.update(saved) if isinstance(value, set) else value.extend(saved)
    elif isinstance(value, Tensor):
        value.data = saved.clone()
    elif isinstance(value, np.ndarray):
        value[...] = saved
    else:
        set_state(value, saved)


def _is_users(value: Any) -> bool:
    """Objects of libraries, such as loggers and threads, must never be turned back."""
    if isinstance(value, SimpleNamespace | argparse.Namespace):
        return True
    plain = hasattr(value, "__dict__") and not isinstance(value, type | Dataset | Tensor)
    return plain and _is_users_module(type(value).__module__)


@functools.cache
def _is_users_module(name: str) -> bool:
    package = name.partition(".")[0]
    if package == "itgen" or package in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return not (file.startswith(sysconfig.get_path("purelib")) or "-packages" in file)
