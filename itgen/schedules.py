"""Schedules for the step size η_t and the noise σ_t. Steps count from t = 1.

Any function of t alone is a schedule too. One that reads the data or the loss voids every bound.
"""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from itgen.errors import InputError, check_choice, check_integer, check_number

__all__ = [
    "Constant",
    "Cosine",
    "Cyclical",
    "Exponential",
    "FromLr",
    "Piecewise",
    "Polynomial",
    "Staircase",
    "Warmup",
]

Rate = float | Callable[[int], float]


class _Checked:
    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            label = f"{name} of a {type(self).__name__.lower()} schedule"
            if name in ("steps", "every", "period"):
                check_integer(label, value)
            elif not callable(value):
                check_number(label, value, at_least=0, at_most=1 if name == "decay" else None)


@dataclass(frozen=True)
class Constant(_Checked):
    """The same value at every step.

    Args:
        value: the value, at least 0.

    Examples:
        >>> itgen.schedules.Constant(0.1)(7)
        0.1
    """

    value: float

    def __call__(self, step: int) -> float:
        return self.value


@dataclass(frozen=True)
class Polynomial(_Checked):
    """Polynomial decay, max(floor, scale/(t + offset)^power). The defaults give scale/t.

    Args:
        scale: the numerator.
        power: the exponent of the decay.
        offset: is added to the step, which slows the early decay.
        floor: the least value that the schedule gives.

    Examples:
        >>> schedule = itgen.schedules.Polynomial(1.0)
        >>> [schedule(t) for t in (1, 2, 4)]
        [1.0, 0.5, 0.25]
    """

    scale: float
    power: float = 1.0
    offset: float = 0.0
    floor: float = 0.0

    def __call__(self, step: int) -> float:
        return max(self.floor, self.scale * math.pow(step + self.offset, -self.power))


@dataclass(frozen=True)
class Exponential(_Checked):
    """Exponential decay, max(floor, start·decay^(t − 1)).

    Args:
        start: the value at step 1.
        decay: the factor from one step to the next, in [0, 1].
        floor: the least value that the schedule gives.

    Examples:
        >>> schedule = itgen.schedules.Exponential(1.0, 0.5, floor=0.2)
        >>> [schedule(t) for t in (1, 2, 3, 4)]
        [1.0, 0.5, 0.25, 0.2]
    """

    start: float
    decay: float
    floor: float = 0.0

    def __call__(self, step: int) -> float:
        return max(self.floor, self.start * self.decay ** (step - 1))


@dataclass(frozen=True)
class Staircase(_Checked):
    """A value that drops by a fixed factor at regular intervals.

    Args:
        start: the value at step 1.
        decay: the factor of each drop, in [0, 1].
        every: the number of steps between drops.
        floor: the least value that the schedule gives.

    Examples:
        >>> schedule = itgen.schedules.Staircase(1.0, 0.5, every=2)
        >>> [schedule(t) for t in (1, 2, 3, 4, 5)]
        [1.0, 1.0, 0.5, 0.5, 0.25]
    """

    start: float
    decay: float
    every: int
    floor: float = 0.0

    def __call__(self, step: int) -> float:
        return max(self.floor, self.start * self.decay ** ((step - 1) // self.every))


def _half_cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


@dataclass(frozen=True)
class Cosine(_Checked):
    """A value that falls along half a cosine, and then stays at its floor.

    Args:
        start: the value at step 1.
        steps: the length of the fall.
        floor: the value from step `steps` + 1 on.

    Examples:
        >>> schedule = itgen.schedules.Cosine(1.0, steps=2)
        >>> [schedule(t) for t in (1, 2, 3, 4)]
        [1.0, 0.5, 0.0, 0.0]
    """

    start: float
    steps: int
    floor: float = 0.0

    def __call__(self, step: int) -> float:
        return _half_cosine(self.start, self.floor, min(1, (step - 1) / self.steps))


@dataclass(frozen=True)
class Cyclical(_Checked):
    """A value that falls along half a cosine, and starts again at regular intervals.

    Args:
        start: the value at the first step of each cycle.
        period: the number of steps in a cycle.
        floor: the value that each cycle falls toward.

    Examples:
        >>> schedule = itgen.schedules.Cyclical(1.0, period=2)
        >>> [schedule(t) for t in (1, 2, 3, 4)]
        [1.0, 0.5, 1.0, 0.5]
    """

    start: float
    period: int
    floor: float = 0.0

    def __call__(self, step: int) -> float:
        return _half_cosine(self.start, self.floor, (step - 1) % self.period / self.period)


@dataclass(frozen=True)
class Piecewise:
    """A value that changes at given steps, and is constant between them.

    Args:
        boundaries: the last step of each piece but the final one, in increasing order.
        values: the value on each piece; one more than there are boundaries.

    Examples:
        >>> schedule = itgen.schedules.Piecewise([2], [1.0, 0.1])
        >>> [schedule(t) for t in (1, 2, 3)]
        [1.0, 1.0, 0.1]
    """

    boundaries: Sequence[int]
    values: Sequence[float]

    def __post_init__(self) -> None:
        if not (isinstance(self.boundaries, Sequence) and isinstance(self.values, Sequence)):
            raise InputError("a piecewise schedule takes lists as its boundaries and values")
        steps = [check_integer("a piecewise boundary", step) for step in self.boundaries]
        for value in self.values:
            check_number("a piecewise value", value, at_least=0)
        if len(self.values) != len(steps) + 1 or any(a >= b for a, b in itertools.pairwise(steps)):
            raise InputError(
                "a piecewise schedule needs increasing boundaries, and one more value than "
                f"boundaries; got {self.boundaries} and {self.values}"
            )

    def __call__(self, step: int) -> float:
        return self.values[bisect.bisect_left(self.boundaries, step)]


@dataclass(frozen=True)
class Warmup(_Checked):
    """Another schedule, multiplied by min(1, t/steps).

    Args:
        schedule: a number, or a schedule.
        steps: the step at which it reaches its full value.

    Examples:
        >>> schedule = itgen.schedules.Warmup(1.0, steps=2)
        >>> [schedule(t) for t in (1, 2, 3)]
        [0.5, 1.0, 1.0]
    """

    schedule: Rate
    steps: int

    def __call__(self, step: int) -> float:
        return min(1, step / self.steps) * value_at(self.schedule, step)


@dataclass(frozen=True)
class FromLr(_Checked):
    """Noise that follows the step size, as σ_t = max(floor, scale·η_t^power).

    It serves only as the `noise_std` of `SGLD`, and cannot be called. The defaults give σ_t² = η_t.

    Args:
        scale: the factor in front.
        power: the exponent of the step size.
        floor: the least noise.

    Examples:
        >>> noise = itgen.schedules.FromLr(scale=0.1)
        >>> optimizer = itgen.SGLD(nn.Linear(2, 2).parameters(), lr=0.25, noise_std=noise)
    """

    scale: float = 1.0
    power: float = 0.5
    floor: float = 0.0


def value_at(rate: Rate, step: int) -> float:
    return rate(step) if callable(rate) else rate


def noise_at(noise_std: Rate | FromLr, step: int, lr: float) -> float:
    if isinstance(noise_std, FromLr):
        return max(noise_std.floor, noise_std.scale * lr**noise_std.power)
    return value_at(noise_std, step)


_KINDS: dict[str, type] = {
    "constant": Constant,
    "polynomial": Polynomial,
    "exponential": Exponential,
    "staircase": Staircase,
    "cosine": Cosine,
    "cyclical": Cyclical,
    "piecewise": Piecewise,
    "warmup": Warmup,
    "from_lr": FromLr,
}


def from_config(key: str, setting: Any, *, steps: int, noise: bool = False) -> Any:
    """The number or schedule that a config gives under `key`. A cosine defaults to `steps`."""
    if not isinstance(setting, Mapping):
        return check_number(key, setting, at_least=0)
    options = dict(setting)
    kind = options.pop("kind", None)
    check_choice(f"{key}.kind", kind, [name for name in _KINDS if noise or name != "from_lr"])
    if kind == "cosine":
        options.setdefault("steps", steps)
    fields = {field.name: field.default for field in dataclasses.fields(_KINDS[kind])}
    unknown = [f"has no key {name!r}" for name in options if name not in fields]
    missing = [
        f"needs {n!r}" for n in fields if fields[n] is dataclasses.MISSING and n not in options
    ]
    if problems := unknown + missing:
        raise InputError(f"{key}: a {kind} schedule {problems[0]}; it takes {', '.join(fields)}")
    if kind == "warmup":
        options["schedule"] = from_config(f"{key}.schedule", options["schedule"], steps=steps)
    try:
        return _KINDS[kind](**options)
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
