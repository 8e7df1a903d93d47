"""Whether an optimizer's settings were changed by something that may read the data."""

import inspect
from collections.abc import Iterable
from typing import Any

from torch.optim import lr_scheduler

REACTIVE = (
    "the optimizer's settings were changed by something that may read the data, such as "
    "ReduceLROnPlateau or an assignment; use a schedule, or a scheduler of the step count alone"
)
_WATCHED = ("lr", "noise_std", "inverse_temperature", "momentum", "weight_decay")


class WatchedGroup(dict[str, Any]):
    """A parameter group that knows whether its settings still follow from the step count alone.

    torch's schedulers leave no trace of who set a value, and ReduceLROnPlateau, which reads the
    loss, sets it just as the others do. So the group looks at its caller.

    Attributes:
        outside_values: measurements on other rows, which ReduceLROnPlateau may follow. They are
            known by identity, since a training loss can equal one by chance.
    """

    outside_values: Iterable[Any] = ()

    def __init__(self, *items: Any) -> None:
        super().__init__(*items)
        self.accept()

    def accept(self) -> None:
        """Take the settings, as they are now, to be independent of the data."""
        self.explained = {key: self[key] for key in _WATCHED if key in self}

    def __reduce__(self) -> tuple[Any, ...]:
        return WatchedGroup, (dict(self),), vars(self)

    def __setitem__(self, key: str, value: Any) -> None:
        was_explained = key in self.explained and self[key] == self.explained[key]
        if was_explained and _by_blind_scheduler(self.outside_values):
            self.explained[key] = value
        super().__setitem__(key, value)

    def is_explained(self) -> bool:
        return all(self[key] == value for key, value in self.explained.items())


def _by_blind_scheduler(outside_values: Iterable[Any]) -> bool:
    frame, found, reactive = inspect.currentframe(), False, False
    while frame is not None and frame.f_globals is globals():
        frame = frame.f_back
    while frame is not None and frame.f_globals is vars(lr_scheduler):
        if isinstance(frame.f_locals.get("self"), lr_scheduler.ReduceLROnPlateau):
            # The outermost of its frames is `step`, which has the value that it follows.
            reactive = not any(frame.f_locals.get("metrics") is x for x in outside_values)
        frame, found = frame.f_back, True
    return found and not reactive
