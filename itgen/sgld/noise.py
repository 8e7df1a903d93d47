"""The Gaussian noise of a step, as a pure function of the seed and the step."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from itgen.core.streams import stream_seed
from itgen.sgld.ahead import Ahead

if TYPE_CHECKING:
    from itgen.sgld.fused.passes import Passes

_BLOCK = 2**17


class NoiseSource(NamedTuple):
    """All that a step's noise follows from."""

    seed: int
    label: str
    step: int


class NoiseBuffers:
    """One flat buffer for each device and dtype, so that a group's noise is a single draw."""

    def __init__(self, group: int) -> None:
        self._group = group
        self._layout: list[Any] = []
        self._buffers: list[_Buffer] = []
        self._views: list[Tensor] = []
        self._standard_at: int | None = None  # the step whose ξ the buffers hold

    def draw(
        self,
        parameters: Sequence[Tensor],
        std: float | None,
        source: NoiseSource,
        passes: "Passes | None",
    ) -> list[Tensor]:
        """σ·ξ, shaped like the parameters, for the caller to use up; valid until the next draw.

        Without `std` it is ξ, to be read only. The step's next draw then has these very numbers.
        """
        layout = [source[:2], *((p.device, p.dtype, p.shape) for p in parameters)]
        held, self._standard_at = self._standard_at, None
        if layout != self._layout:
            self._allocate(parameters, source)
            self._layout, held = layout, None
        for buffer in self._buffers:
            if held != source.step:
                buffer.fill(1.0 if std is None else std, source.step, passes)
            elif std is not None:
                buffer.flat.mul_(std)
        self._standard_at = source.step if std is None else None
        return self._views

    @property
    def flat(self) -> Tensor:
        """The last draw as one vector, for parameters of one kind."""
        (flat,) = [buffer.flat for buffer in self._buffers] or [Tensor()]
        return flat

    def _allocate(self, parameters: Sequence[Tensor], source: NoiseSource) -> None:
        self._layout, self._buffers = [], []
        views: dict[Tensor, Tensor] = {}
        for number, kind in enumerate(dict.fromkeys((p.device, p.dtype) for p in parameters)):
            members = [p for p in parameters if (p.device, p.dtype) == kind]
            sizes = [p.numel() for p in members]
            flat = members[0].new_empty(sum(sizes))
            self._buffers.append(_Buffer(flat, source, self._group, number))
            views |= dict(zip(members, flat.split(sizes), strict=True))
        self._views = [views[p].view(p.shape) for p in parameters]


class _Buffer:
    """A flat tensor of independent N(0, std²) draws.

    On the CPU they come from NumPy: torch's generator there keeps 32 bits of a seed, so two steps
    of a long run would share their noise.
    """

    def __init__(self, flat: Tensor, source: NoiseSource, group: int, number: int) -> None:
        def seed_at(step: int, bits: int = 63) -> int:
            return stream_seed(source.seed, "noise", source.label, step, group, number, bits=bits)

        self.flat, self._seed_at = flat, seed_at
        self._bits = Ahead(lambda step: np.random.SFC64(seed_at(step, 128)))

    def fill(self, std: float, step: int, passes: "Passes | None") -> None:
        if not self.flat.is_cpu:
            generator = torch.Generator(self.flat.device).manual_seed(self._seed_at(step))
            self.flat.normal_(0, std, generator=generator)
            return
        values, bits = self.flat.numpy(), self._bits.take(step)
        if self.flat.dtype == torch.float64:
            np.random.Generator(bits).standard_normal(out=values)
            values *= std
            return
        if passes is not None:
            passes.fill_normal(values, std, bits, _BLOCK)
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
    if std != 1:
        radius *= std
    angle *= math.pi * 2.0**-31
    cosines, sines = out[:pairs], out[pairs:]
    np.cos(angle, out=cosines)
    cosines *= radius
    np.sin(angle[: len(sines)], out=sines)
    sines *= radius[: len(sines)]
