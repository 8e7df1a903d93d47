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
    value: float

    def __call__(self, step: int) -> float:
        return self.value


@dataclass(frozen=True)
class Polynomial(_Checked):
    """max(floor, scale/(t + offset)^power). The defaults give c/t."""

    scale: float
    power: float = 1.0
    offset: float = 0.0
    floor: float = 0.0

    def __call__(self, step: int) -> float:
        return max(self.floor, self.scale * math.pow(step + self.offset, -self.power))


@dataclass(frozen=True)
class Exponential(_Checked):
    """max(floor, start·decay^(t−1))."""

    start: float
    decay: float
    floor: float = 0.0

    def __call__(self, step: int) -> float:
        return max(self.floor, self.start * self.decay ** (step - 1))


@dataclass(frozen=True)
class Staircase(_Checked):
    """`start`, multiplied by `decay` after each `every` steps, down to `floor`."""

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
    """Half a cosine from `start` at step 1 to `floor`, which holds after `steps` steps."""

    start: float
    steps: int
    floor: float = 0.0

    def __call__(self, step: int) -> float:
        return _half_cosine(self.start, self.floor, min(1, (step - 1) / self.steps))


@dataclass(frozen=True)
class Cyclical(_Checked):
    """Half a cosine from `start` toward `floor`, begun again after each `period` steps."""

    start: float
    period: int
    floor: float = 0.0

    def __call__(self, step: int) -> float:
        return _half_cosine(self.start, self.floor, (step - 1) % self.period / self.period)


@dataclass(frozen=True)
class Piecewise:
    """values[0] up to and including step boundaries[0], then values[1], and so on."""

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
    """`schedule`, a number or another schedule, multiplied by min(1, t/steps)."""

    schedule: Rate
    steps: int

    def __call__(self, step: int) -> float:
        return min(1, step / self.steps) * value_at(self.schedule, step)


@dataclass(frozen=True)
class FromLr(_Checked):
    """For the noise only: σ_t = max(floor, scale·η_t^power). The defaults give σ_t² = η_t."""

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
