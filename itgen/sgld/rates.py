"""Each parameter group's η and σ at each step."""

import math
from dataclasses import dataclass
from typing import Any

from itgen.errors import InputError, check_number
from itgen.schedules import FromLr, noise_at, value_at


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

    @property
    def gain(self) -> float:
        """−η/σ, which takes the gradient into the release. Without noise there is no release."""
        return -self.lr / self.noise_std if self.noise_std else 0.0


class GroupRates:
    """Takes the schedules out of a parameter group, which then holds plain numbers only.

    That is what torch's schedulers, loggers and `weights_only=True` checkpoints expect.
    """

    def __init__(self, group: dict[str, Any], step: int) -> None:
        if (group["noise_std"] is None) == (group["inverse_temperature"] is None):
            raise InputError("give exactly one of noise_std and inverse_temperature")
        if isinstance(group["lr"], FromLr):
            raise InputError("FromLr is a schedule for noise_std; give lr a number or another one")
        self.schedules = {
            key: group[key]
            for key in ("lr", "noise_std", "inverse_temperature")
            if callable(group[key]) or isinstance(group[key], FromLr)
        }
        self._written: dict[str, Any] = {}
        self.prepare(group, step)
        self.resolve(group, step)

    def prepare(self, group: dict[str, Any], step: int) -> None:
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
        self._written = {key: group[key] for key in self.schedules}
        group.accept()  # type: ignore[attr-defined]

    def resolve(self, group: dict[str, Any], step: int) -> StepRates:
        # `in` also takes a NaN for itself, which is then refused by name below.
        if clash := [k for k, value in self._written.items() if group[k] not in (value,)]:
            raise InputError(
                f"{clash[0]} follows a schedule, but was also set from outside; "
                "use either the schedule or a torch scheduler"
            )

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
