"""The Gaussian noise of a step, as a pure function of the seed and the step's labels."""

import math

import numpy as np
import torch

from itgen._streams import stream_seed

_BLOCK = 2**17


def fill_normal(out: torch.Tensor, std: float, seed: int, *labels: str | int) -> None:
    """Fill the flat tensor `out` with independent N(0, std²) draws.

    On the CPU they come from NumPy: torch's generator there keeps 32 bits of a seed, so two steps
    of a long run would share their noise.
    """
    if out.device.type != "cpu":
        generator = torch.Generator(out.device).manual_seed(stream_seed(seed, *labels))
        out.normal_(0, std, generator=generator)
        return
    bits = np.random.SFC64(stream_seed(seed, *labels, bits=128))
    values = out.numpy()
    if out.dtype == torch.float64:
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
