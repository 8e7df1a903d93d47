"""Settings that follow from sizes alone, and so cost no delta."""

import math

FINAL_RATE = 0.02


def default_hidden(classes: int) -> list[int]:
    return [12 if classes == 2 else min(128, max(32, 4 * classes))]


def default_prior_fraction(rows: int) -> float:
    """Half of the rows, but at most 100,000: a small network gains little from more."""
    return min(0.5, 100_000 / rows)


def default_batch_size(n: int) -> int:
    return min(n, 256 if n < 100_000 else 1024)


def default_steps(n: int, *, learned: bool, signs: bool = True) -> int:
    """A learned prior leaves the posterior little to do, and signs are the slowest to train."""
    if not signs:
        return 100 if learned else min(2_000, max(300, n // 32))
    return 500 if learned else min(4_000, max(1_000, n // 8))


def default_prior_steps(rows: int) -> int:
    return min(4_000, max(1_000, rows // 8))


def default_lr(*, learned: bool, signs: bool = True) -> float:
    return 0.02 if learned else 0.1 if signs else 0.2


def default_scales(*, learned: bool, blank: bool) -> tuple[float, ...]:
    """Of a Gaussian network's prior. Around weights that are all 0, the scale hardly matters."""
    if learned:
        return (0.03,)
    return (1.0,) if blank else tuple(round(2 ** (k / 2), 4) for k in range(-12, 5))


def rate_factor(step: int, decay_steps: int) -> float:
    """Half a cosine from 1 to `FINAL_RATE`, which then stays. `step` counts from 0."""
    wave = (1 + math.cos(math.pi * min(1.0, step / decay_steps))) / 2
    return FINAL_RATE + (1 - FINAL_RATE) * wave
