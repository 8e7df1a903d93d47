"""Whether an optimizer's settings were changed by something that may read the data."""

import inspect
from collections.abc import Iterable
from types import FrameType
from typing import Any

from torch import Tensor
from torch.optim import lr_scheduler

REACTIVE = (
    "the optimizer's settings were changed by something that may read the data, such as "
    "ReduceLROnPlateau or an assignment; use a schedule, or a scheduler of the step count alone"
)
OVERWRITTEN = (
    "A setting of the optimizer is a tensor and was changed in place, so itgen cannot see by what. "
    "If it follows the training loss, as under ReduceLROnPlateau, THE BOUNDS DO NOT HOLD. Give it "
    "as a float or a schedule."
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
    _epoch = 0.0  # the last that a scheduler's `step` was given
    _tensors: Iterable[tuple[Tensor, Tensor]] = ()

    def __init__(self, *items: Any) -> None:
        super().__init__(*items)
        self.accept()

    def accept(self) -> None:
        """Take the settings, as they are now, to be independent of the data."""
        self.explained = {key: self[key] for key in _WATCHED if key in self}
        tensors = (x for x in self.explained.values() if isinstance(x, Tensor))
        self._tensors = [(tensor, tensor.detach().clone()) for tensor in tensors]

    def __reduce__(self) -> tuple[Any, ...]:
        return WatchedGroup, (dict(self),), vars(self)

    def __setitem__(self, key: str, value: Any) -> None:
        was_explained = key in self.explained and self[key] == self.explained[key]
        if was_explained and (call := _blind_scheduler_call(self.outside_values)) is not None:
            # A loss in the place of the epoch, left over from ReduceLROnPlateau, shows by falling.
            epoch, last = call.get("epoch"), self._epoch
            self._epoch = 0.0 if epoch is None else float(epoch)
            if self._epoch >= last or self._epoch.is_integer():
                self.explained[key] = value
        super().__setitem__(key, value)

    def is_explained(self) -> bool:
        return all(self[key] == value for key, value in self.explained.items())

    def was_overwritten(self) -> bool:
        return not all(tensor.equal(first) for tensor, first in self._tensors)


def _blind_scheduler_call(outside_values: Iterable[Any]) -> dict[str, Any] | None:
    """The variables of the calling scheduler's outermost method, unless it follows the data."""
    frame, call, reactive = inspect.currentframe(), None, False
    while frame is not None and frame.f_globals is globals():
        frame = frame.f_back
    while frame is not None and frame.f_globals is vars(lr_scheduler):
        if isinstance(frame.f_locals.get("self"), lr_scheduler.ReduceLROnPlateau):
            # The outermost of its frames is `step`, which has the value that it follows.
            reactive = not any(frame.f_locals.get("metrics") is x for x in outside_values)
        call, frame = frame.f_locals, frame.f_back
    return None if reactive or _was_given_a_metric(frame, outside_values) else call


def _was_given_a_metric(frame: FrameType | None, outside_values: Iterable[Any]) -> bool:
    """Whether `frame` is a user's own scheduler's `step`, with a number that counts no epochs."""
    if frame is None or frame.f_code.co_name != "step":
        return False
    names, _, _, own = inspect.getargvalues(frame)
    given = (own.get(name) for name in names if "epoch" not in name and "step" not in name)
    return isinstance(own.get("self"), lr_scheduler.LRScheduler) and any(
        isinstance(value, float | Tensor) and not any(value is x for x in outside_values)
        for value in given
    )
