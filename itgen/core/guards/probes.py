"""Telling by its results whether a function is still the same, wherever it keeps its state."""

import contextlib
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from itgen.core.calling import map_tensors, tensors_in
from itgen.core.examples import Examples, row_arrays
from itgen.core.guards.generators import Generators
from itgen.core.torch_streams import seeded_torch

PROBE_ROWS = 64
_MOST_NUMBERS, _MOST_MADE_UP = 2**14, 2**20
_SAME_DEVICE, _OTHER_DEVICE = 1e-4, 1e-2
_SPREADS = (0.1, 0.3, 1.0, 3.0, 10.0, 100.0, None, None) * 8  # None is for probabilities

# A loss or a condition, of a batch's (inputs, outputs, targets).
Judge = Callable[[Any, Any, Any], Any]


@dataclass(frozen=True, eq=False)
class Reading:
    """A sample of the numbers in some results, and how exactly they can be expected again."""

    parts: list[Tensor]
    devices: set[torch.device]
    rounding: float

    @classmethod
    def of(cls, results: Any) -> Self:
        tensors = [tensor.detach() for tensor in tensors_in(results)]
        parts = [_thinned(tensor) for tensor in tensors]
        rounding = [torch.finfo(t.dtype).eps for t in tensors if t.is_floating_point()]
        return cls(parts, {tensor.device for tensor in tensors}, max(rounding, default=0))

    @property
    def has_nan(self) -> bool:
        return any(part.isnan().any() for part in self.parts)

    def differs(self, other: "Reading") -> bool:
        # On another device rounding differs, and may tip a few rows over a threshold.
        moved = self.devices != other.devices
        tolerance = max(_OTHER_DEVICE if moved else _SAME_DEVICE, 4 * self.rounding)
        # A model that is asked for more outputs, such as its hidden states, lists them last.
        for a, b in zip(self.parts, other.parts, strict=False):
            if a.shape != b.shape:
                return True
            sizes = a.abs()[a.abs() < 1e8]
            typical = float(sizes.median()) if len(sizes) else 0.0
            close = torch.isclose(a, b, tolerance, tolerance * typical + 1e-7, equal_nan=True)
            if (~close).sum() > (len(a) / 10 if moved else 0):
                return True
        return False


def _thinned(tensor: Tensor) -> Tensor:
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor.to_dense()).flatten()
    if len(flat) > _MOST_NUMBERS:
        # A stride could fall on one column only.
        places = np.random.default_rng(0).integers(len(flat), size=_MOST_NUMBERS)
        flat = flat[torch.from_numpy(places).to(flat.device)]
    return flat.to("cpu", torch.float64, copy=True)


def verdicts(judge: Judge, inputs: Any, outputs: Any, targets: Any) -> list[float]:
    """A judge's mean results on made-up outputs of many sizes, which a moved threshold changes.

    A fresh model's own outputs are too much alike for that. They give only the shapes.
    """
    size = sum(tensor.numel() for tensor in tensors_in(outputs))
    spreads = _SPREADS[: max(3, _MOST_MADE_UP // max(1, size))]

    def made_up(like: Tensor, spread: float | None) -> Tensor:
        if not like.is_floating_point():
            return torch.zeros_like(like)
        return (torch.randn(like.shape) * spread if spread else torch.rand(like.shape)).to(like)

    means = [0.0] * len(spreads)
    for number, spread in enumerate(spreads):
        # A judge may take only some outputs, such as probabilities, and fail in any way on others.
        with seeded_torch(number, "verdicts"), contextlib.suppress(Exception):
            fed = map_tensors(lambda like, spread=spread: made_up(like, spread), outputs)  # type: ignore[misc]
            results = torch.as_tensor(judge(inputs, fed, targets)).double().flatten().cpu()
            # With unequal weights, two rows that change in opposite ways do not cancel.
            weights = torch.linspace(1, 2, len(results), dtype=torch.float64)
            means[number] = float((results.nan_to_num(0, 0, 0) * weights).mean())
    return means


def same_verdicts(first: Sequence[float], second: Sequence[float]) -> bool:
    return len(first) == len(second) and np.allclose(first, second, rtol=1e-4, atol=1e-7)


class TransformWatch:
    """Whether a dataset and its `collate_fn` still make the same of the same random numbers.

    `RowWatch` cannot follow a field that is augmented at random, and sees no `collate_fn`.
    """

    def __init__(self, examples: Examples) -> None:
        self._examples = examples
        fixed = examples.in_memory or getattr(examples.dataset, "checked_for_repeats", False)
        self._rows = examples.drawn_rows(0 if fixed else PROBE_ROWS // 2)
        self._marks = self._read()
        if self._changed_rows() > len(self._rows) / 8:  # Its draws cannot be repeated.
            self._rows, self._marks = self._rows[:0], []

    def holds(self) -> bool:
        # A rare draw that cannot be repeated changes a few rows, and a new transform most of them.
        return self._changed_rows() <= len(self._rows) * 3 / 4

    def _changed_rows(self) -> int:
        return sum(a != b for a, b in zip(self._marks, self._read(), strict=True))

    def _read(self) -> list[list[int]]:
        if not len(self._rows):
            return []
        examples = self._examples
        with Generators(examples.dataset, examples.collate_fn).seeded(0):
            batches = [tensors_in(examples.gather(row)) for row in self._rows[:, None]]
        return [[zlib.crc32(a.tobytes()) for a in row_arrays(batch)] for batch in batches]
