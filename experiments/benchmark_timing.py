"""How benchmark.py times its contenders, and what a measurement gives."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping

import torch

Step = Callable[[], object]
# What was measured, its value, and the target as a comparison and a number, if it has one.
Row = tuple[str, float, str, float | None]
# From the device's name to rows whose contenders took turns with one another.
Measurement = Callable[[str], Iterator[Row]]


def clock(device: str) -> float:
    """CPU time, which other processes disturb less; on a GPU, the wall clock after a sync."""
    if device == "cpu":
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def medians(
    contenders: Mapping[str, Step], device: str, rounds: int, burst: int = 3, turns: int = 1
) -> dict[str, float]:
    """A turn is an unmeasured step, which warms the cache, and then `burst` measured ones.

    A round gives each contender `turns` turns, and counts their mean. Short turns spread the
    load of other processes evenly over the contenders. The first round is left out.
    """
    times = {name: [0.0] * (rounds + 1) for name in contenders}
    for number, _ in itertools.product(range(rounds + 1), range(turns)):
        for name, step in contenders.items():
            step()
            start = clock(device)
            for _ in range(burst):
                step()
            times[name][number] += (clock(device) - start) / (burst * turns)
    return {name: statistics.median(values[1:]) for name, values in times.items()}
