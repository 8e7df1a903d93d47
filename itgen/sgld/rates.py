"""Each parameter group's η and σ at each step, and whether something unknown changed them."""

import gc
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from itgen.errors import InputError, check_number
from itgen.schedules import FromLr, noise_at, value_at

Group = dict[str, Any]
_WATCHED = ("lr", "noise_std", "inverse_temperature", "momentum", "weight_decay")
_SET_BY_SCHEDULERS = ("lr", "momentum")


def precision(lr: float, noise_std: float) -> float:
    """a = η²/σ². A step with η = 0 costs nothing, whatever its noise."""
    if lr == 0:
        return 0.0
    return (lr / noise_std) * (lr / noise_std) if noise_std else math.inf


@dataclass(frozen=True)
class StepRates:
    lr: float
    noise_std: float
    momentum: float
    weight_decay: float

    @property
    def precision(self) -> float:
        return precision(self.lr, self.noise_std)


class GroupRates:
    """Takes the schedules out of a parameter group, which then holds plain numbers only.

    That is what torch's schedulers, loggers and `weights_only=True` checkpoints expect.
    """

    def __init__(self, group: Group, step: int) -> None:
        if (group["noise_std"] is None) == (group["inverse_temperature"] is None):
            raise InputError("give exactly one of noise_std and inverse_temperature")
        if isinstance(group["lr"], FromLr):
            raise InputError("FromLr is a schedule for noise_std; give lr a number or another one")
        self.schedules = {
            key: group[key]
            for key in ("lr", "noise_std", "inverse_temperature")
            if callable(group[key]) or isinstance(group[key], FromLr)
        }
        self._seen: Group = {}
        self.prepare(group, step)
        self.resolve(group, step)

    def prepare(self, group: Group, step: int) -> None:
        """Write the scheduled values of `step` into the group, to be checked when it is taken."""
        for key, schedule in self.schedules.items():
            if not isinstance(schedule, FromLr):
                try:
                    group[key] = float(value_at(schedule, step))
                except (LookupError, ArithmeticError):
                    # A table of T values has none for step T + 1, which may never be taken.
                    group[key] = math.inf
        if isinstance(self.schedules.get("noise_std"), FromLr):
            lr = check_number("lr", group["lr"], finite=False)
            group["noise_std"] = noise_at(self.schedules["noise_std"], step, abs(lr))
        self.accept(group)

    def accept(self, group: Group) -> None:
        self._seen = {key: group[key] for key in _WATCHED}

    def changed(self, group: Group) -> list[str]:
        """The settings that someone else has written since `prepare`."""
        keys = [key for key in _WATCHED if group[key] != self._seen[key]]
        if clash := [key for key in keys if key in self.schedules]:
            raise InputError(
                f"{clash[0]} follows a schedule, but was also set from outside; "
                "use either the schedule or a torch scheduler"
            )
        return keys

    def resolve(self, group: Group, step: int) -> StepRates:
        def checked(key: str, **limits: Any) -> float:
            name = f"{key} at step {step}" if key in self.schedules else key
            return check_number(name, group[key], **limits)

        lr = checked("lr", at_least=0)
        if group["inverse_temperature"] is not None:
            noise_std = math.sqrt(2 * lr / checked("inverse_temperature", above=0))
        elif isinstance(self.schedules.get("noise_std"), FromLr):
            noise_std = noise_at(self.schedules["noise_std"], step, lr)
        else:
            noise_std = checked("noise_std", at_least=0)
        momentum = checked("momentum", at_least=0, below=1)
        return StepRates(lr, noise_std, momentum, checked("weight_decay", at_least=0))


def explained_by_scheduler(group: Group, changed: Sequence[str]) -> bool:
    """Whether one of torch's schedulers, which read the step count alone, may have done this."""
    return "initial_lr" in group and all(key in _SET_BY_SCHEDULERS for key in changed)


def follows_a_metric(optimizer: Optimizer) -> bool:
    """Whether a ReduceLROnPlateau drives `optimizer`. It leaves no trace there, so look for it."""
    return any(
        issubclass(type(candidate), ReduceLROnPlateau) and candidate.optimizer is optimizer
        for candidate in gc.get_objects()
    )
