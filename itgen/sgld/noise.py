"""The Gaussian noise of a step, as a pure function of the seed and the step."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from itgen.core.streams import stream_seed
from itgen.sgld.ahead import Ahead

_BLOCK = 2**17


class NoiseKey(NamedTuple):
    """What sets one parameter group's noise apart from all other noise."""

    seed: int
    label: str
    group: int


class NoiseBuffers:
    """One flat buffer for each device and dtype, so that a group's noise is a single draw."""

    def __init__(self) -> None:
        self._layout: list[Any] = []
        self._buffers: list[_Buffer] = []
        self._views: list[Tensor] = []

    def draw(
        self, parameters: Sequence[Tensor], std: float, key: NoiseKey, step: int
    ) -> list[Tensor]:
        """σ·ξ, shaped like the parameters; valid until the next draw."""
        layout = [key, *((p.device, p.dtype, p.shape) for p in parameters)]
        if layout != self._layout:
            self._allocate(parameters, key)
            self._layout = layout
        for buffer in self._buffers:
            buffer.fill(std, step)
        return self._views

    def _allocate(self, parameters: Sequence[Tensor], key: NoiseKey) -> None:
        self._buffers = []
        views: dict[Tensor, Tensor] = {}
        for number, kind in enumerate(dict.fromkeys((p.device, p.dtype) for p in parameters)):
            members = [p for p in parameters if (p.device, p.dtype) == kind]
            sizes = [p.numel() for p in members]
            flat = members[0].new_empty(sum(sizes))
            self._buffers.append(_Buffer(flat, key, number))
            views |= dict(zip(members, flat.split(sizes), strict=True))
        self._views = [views[p].view(p.shape) for p in parameters]


class _Buffer:
    """A flat tensor of independent N(0, std²) draws.

    On the CPU they come from NumPy: torch's generator there keeps 32 bits of a seed, so two steps
    of a long run would share their noise.
    """

    def __init__(self, flat: Tensor, key: NoiseKey, number: int) -> None:
        def seed_at(step: int, bits: int = 63) -> int:
            return stream_seed(key.seed, "noise", key.label, step, key.group, number, bits=bits)

        self._flat, self._seed_at = flat, seed_at
        self._bits = Ahead(lambda step: np.random.SFC64(seed_at(step, 128)))

    def fill(self, std: float, step: int) -> None:
        if not self._flat.is_cpu:
            generator = torch.Generator(self._flat.device).manual_seed(self._seed_at(step))
            self._flat.normal_(0, std, generator=generator)
            return
        values, bits = self._flat.numpy(), self._bits.take(step)
        if self._flat.dtype == torch.float64:
            np.random.Generator(bits).standard_normal(out=values)
            values *= std
            return
        for start in range(0, len(values), _BLOCK):
            _box_muller(values[start : start + _BLOCK], std, bits)


def _box_muller(out: np.ndarray, std: float, bits: np.random.BitGenerator) -> None:
    # On blocks that stay in the cache this is faster than the stock samplers of NumPy and torch.
    pairs = (len(out) + 1) // 2
    words = bits.random_raw(pairs).view(np.int32).astype(np.float32)
    radius, angle = words[:pairs], words[pairs:]
    np.abs(radius, out=radius)
    radius += 0.5
    radius *= 2.0**-31
    np.log(radius, out=radius)
    radius *= -2
    np.sqrt(radius, out=radius)
    radius *= std
    angle *= math.pi * 2.0**-31
    cosines, sines = out[:pairs], out[pairs:]
    np.cos(angle, out=cosines)
    cosines *= radius
    np.sin(angle[: len(sines)], out=sines)
    sines *= radius[: len(sines)]
