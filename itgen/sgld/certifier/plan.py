"""A certified run's settings, and the one rule by which they follow from its sizes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from itgen.errors import InputError, check_delta, check_integer, check_number
from itgen.sgld.certifier.guards.buffers import norm_layers
from itgen.sgld.folds import can_hold

_NATS_PER_ROW, _LEAST_NATS, _MOST_NATS_PER_ROW = 0.02, 60, 0.125
_MOST_RESERVED, _RESERVED_SHARE = 512, 20
_LEAST_STEPS_PER_PASS = 4
_MOST_NUMBERS = 2**28
_LONGEST_MEMORY = 20


@dataclass(frozen=True, kw_only=True)
class Options:
    """What a user may set. `itgen.Certifier` describes each."""

    seed: int | None
    noise: float
    losses: Callable[[Any, Any], Any] | None
    eval_set: Any
    independent_start: bool
    folds: int | None
    smoothing: float | None
    average_power: float | None
    delta: float
    candidates: int
    groups: Any = None
    claims: Any = ()

    def __post_init__(self) -> None:
        check_number("noise", self.noise, at_least=1e-3, at_most=1e6)
        check_delta(self.delta)
        check_integer("candidates", self.candidates)
        if self.seed is not None:
            check_integer("seed", self.seed, at_least=0)
        if self.folds is not None:
            check_integer("folds", self.folds, at_least=2)
        if self.smoothing is not None:
            check_number("smoothing", self.smoothing, at_least=0, below=1)
        if self.average_power is not None:
            check_number("average_power", self.average_power, at_least=0, at_most=20)
        if self.losses is not None and not callable(self.losses):
            raise InputError("losses must be a function of (model, batch) with each row's loss")

    def lasting(self) -> dict[str, float | None]:
        """Those that a resume may not change, since by then the results are known."""
        names = ("noise", "smoothing", "average_power", "delta")
        return {k: None if (x := getattr(self, k)) is None else float(x) for k in names}


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """How the rows, or groups, are divided. It is known before the optimizer and the steps are."""

    n: int
    reserved: int
    folds: int
    batch_size: int
    drop_last: bool

    @classmethod
    def choose(
        cls, model: nn.Module, *, rows: int, batch_size: int, drop_last: bool, folds: int | None
    ) -> "Sizes":
        if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
            raise InputError("a lazy layer has no weights yet; call the model once on zeros")
        reserved = 0
        if norm_layers(model):
            reserved = min(_MOST_RESERVED, max(4, rows // _RESERVED_SHARE))
        n, parameters = rows - reserved, sum(p.numel() for p in _trainable(model))
        if n < (least := 2 * (folds or 2)):
            raise InputError(
                f"{folds or 2} folds need at least {least + reserved} rows; the loader has {rows}"
            )
        if folds is None:
            folds = min(n // 2, 4)
            for more in (8, 16):
                enough_steps = n >= _LEAST_STEPS_PER_PASS * more * batch_size
                folds = more if enough_steps and more * parameters <= _MOST_NUMBERS else folds
            folds = folds if can_hold(folds, parameters) else 2
        if not can_hold(folds, parameters):
            raise InputError(
                f"{folds:,} folds of {parameters:,} trained weights are too many to keep; use "
                "fewer folds, or train fewer weights"
            )
        return cls(n=n, reserved=reserved, folds=folds, batch_size=batch_size, drop_last=drop_last)

    @property
    def steps_per_pass(self) -> int:
        smallest, largest = self.n // self.folds, -(-self.n // self.folds)
        if self.drop_last:
            return max(1, smallest // self.batch_size)
        return min(smallest, -(-largest // self.batch_size))

    def turns(self, ranks: int) -> int:
        """The batches that each of `ranks` processes takes for one step."""
        return -(-self.folds // ranks)


@dataclass(frozen=True, kw_only=True)
class Levels:
    """The smoothing β and the noise z, which stay the same for the whole run."""

    smoothing: float
    noise: float

    @classmethod
    def choose(cls, sizes: Sizes, steps: int, options: Options) -> "Levels":
        """Noise that spends about n/50 nats in `steps` steps. No proof rests on this rule."""
        smoothing = options.smoothing
        if smoothing is None:
            # A longer memory than one pass gains nothing, and in a short run it would lag.
            memory = min(sizes.steps_per_pass, 2 * math.sqrt(steps) / 3, _LONGEST_MEMORY)
            smoothing = 1 - 1 / max(1, memory)
        share = min(1, sizes.batch_size * sizes.folds / sizes.n)
        spread = min(1, (1 - smoothing) / (1 + smoothing) + share)
        # Even a small model needs some tens of nats to learn anything.
        nats = max(_NATS_PER_ROW * sizes.n, min(_LEAST_NATS, _MOST_NATS_PER_ROW * sizes.n))
        variance = steps * (sizes.folds - 1) * spread / (2 * nats)
        return cls(smoothing=float(smoothing), noise=float(options.noise) * math.sqrt(variance))


def describe(sizes: Sizes, levels: Levels, steps: int, unit: str = "rows") -> str:
    """What differs from the user's own training, in one line."""
    reserved = f", with {sizes.reserved:,} more reserved for batch norm" * bool(sizes.reserved)
    return (
        f"itgen takes one optimizer step for every {sizes.folds} batches, one from each fold "
        f"({steps:,} steps planned). It scales each batch's gradient to norm 1, keeps a moving "
        f"average of those with decay {levels.smoothing:.2f}, adds noise of {levels.noise:.2g}, "
        f"and certifies on {sizes.n:,} {unit}{reserved}."
    )


def _trainable(model: nn.Module) -> list[nn.Parameter]:
    return [p for p in model.parameters() if p.requires_grad]
