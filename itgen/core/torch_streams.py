"""A labelled stream for code that draws from torch's global generator."""

from collections.abc import Iterator
from contextlib import contextmanager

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
