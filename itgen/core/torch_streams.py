"""A labelled stream for code that draws from torch's global generator."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from itgen.core.streams import stream_seed


@contextmanager
def seeded_torch(
    seed: int, *labels: str | int, device: torch.device | None = None
) -> Iterator[None]:
    """Seed the global generators of the CPU and `device`, and restore them afterwards.

    The CPU generator reads 32 bits of a seed, so two labels may collide. That is harmless for
    initial weights and dropout masks; draws that must be independent come from `stream`.
    """
    generators = [torch.default_generator]
    if device is not None and device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        generators.append(torch.cuda.default_generators[index])
    states = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.manual_seed(stream_seed(seed, *labels))
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


@contextmanager
def seeded_python(seed: int, *labels: str | int) -> Iterator[None]:
    """Seed the global generators of numpy and of `random`, and restore them afterwards."""
    states = np.random.get_state(), random.getstate()  # noqa: NPY002
    np.random.seed(stream_seed(seed, "numpy", *labels, bits=32))  # noqa: NPY002
    random.seed(stream_seed(seed, "random", *labels))
    try:
        yield
    finally:
        np.random.set_state(states[0])  # noqa: NPY002
        random.setstate(states[1])


@contextmanager
def seeded_globals(
    seed: int, *labels: str | int, device: torch.device | None = None
) -> Iterator[None]:
    """`seeded_torch` and `seeded_python` together."""
    with seeded_python(seed, *labels), seeded_torch(seed, *labels, device=device):
        yield
