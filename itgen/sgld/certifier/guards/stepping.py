"""Who may step the optimizer, and who may change its settings."""

import inspect
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from itgen.errors import InputError
from itgen.sgld.audit.settings import WatchedGroup

SCALER = (
    "a gradient scaler carries its scale from one fold's batch to the next, and skips steps "
    "because of the data; use bfloat16 autocast or float32, which need none"
)
SECOND_OPTIMIZER = (
    "a second optimizer learns from the batches without noise; put all trained weights into one "
    "optimizer, with a parameter group for each part"
)
REACTIVE = (
    "the optimizer's settings were changed by an assignment, or by a scheduler that follows the "
    "training loss or another value that itgen cannot trace; use one of torch's schedulers of the "
    "step count, such as LambdaLR, or give ReduceLROnPlateau the value of certifier.evaluate("
    "validation_set), or under Lightning a metric that validation_step logs"
)
_UNFIT = {
    "LBFGS": "evaluates the loss by itself, without noise",
    "SparseAdam": "needs sparse gradients, but the noise reaches every weight",
    "SGLD": "adds and counts noise of its own, for itgen.Accountant",
}
# The optimizers of all certified runs: one of them is no second optimizer to another.
certified_optimizers: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()


def check_optimizer(optimizer: Any, model: nn.Module) -> None:
    if not isinstance(optimizer, Optimizer):
        raise InputError(f"expected one torch optimizer, but got {type(optimizer).__name__}")
    for kind in type(optimizer).__mro__:
        if fault := _UNFIT.get(kind.__name__):
            raise InputError(f"{kind.__name__} {fault}; use an optimizer such as AdamW or SGD")
    groups = optimizer.param_groups
    if not {p for group in groups for p in group["params"]} <= set(model.parameters()):
        raise InputError(
            "the optimizer holds parameters that are not the model's; make them part of the model"
        )
    if not any(p.requires_grad for group in groups for p in group["params"]):
        raise InputError("none of the optimizer's parameters requires a gradient")
    for key, value in (item for group in groups for item in group.items()):
        parts = value if isinstance(value, tuple) else [value]
        if any(isinstance(part, Tensor) for part in parts):
            raise InputError(f"give the optimizer's {key} as a float; itgen cannot watch a tensor")


def has_stepped(optimizer: Optimizer) -> bool:
    return any(state and float(state.get("step", 1)) > 0 for state in optimizer.state.values())


def caller_scales_gradients() -> bool:
    """Whether a caller holds a gradient scaler that is in use. It leaves no other trace."""
    frame = inspect.currentframe()
    while frame is not None:
        values = list(frame.f_locals.values())
        values += list(getattr(frame.f_locals.get("self"), "__dict__", {}).values())
        scalers = (v for v in values if issubclass(type(v), torch.amp.GradScaler))
        if any(scaler.is_enabled() and vars(scaler)["_scale"] is not None for scaler in scalers):
            return True
        frame = frame.f_back
    return False


class Settings:
    """Watches all settings of an optimizer's groups."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._outside_values: Iterable[Any] = ()
        self._groups: list[WatchedGroup] = []
        self.accept()
        # Loading a state replaces the groups by plain dicts.
        optimizer.register_load_state_dict_post_hook(_weakly(self._rewrap))

    def accept(self) -> None:
        """Take the settings, as they are now, to be independent of the rows."""
        self.load_state_dict([_settings(group) for group in self._optimizer.param_groups])

    def trust(self, outside_values: Iterable[Any]) -> None:
        """Let ReduceLROnPlateau follow the very objects that `outside_values` holds at that time.

        They must have been measured on rows outside the certified ones.
        """
        self._outside_values = outside_values
        for group in self._groups:
            group.outside_values = outside_values

    def are_explained(self) -> bool:
        groups = self._optimizer.param_groups
        ours = list(map(id, groups)) == list(map(id, self._groups))
        return ours and all(group.is_explained() for group in self._groups)

    def state_dict(self) -> list[dict[str, Any]]:
        return [dict(group.explained) for group in self._groups]

    def load_state_dict(self, state: Sequence[Mapping[str, Any]]) -> None:
        groups = self._optimizer.param_groups
        groups[:] = [g if isinstance(g, WatchedGroup) else WatchedGroup(g) for g in groups]
        self._groups = list(groups)  # type: ignore[arg-type]
        for group, explained in zip(self._groups, state, strict=False):
            group.explained, group.outside_values = dict(explained), self._outside_values

    def _rewrap(self) -> None:
        self.load_state_dict(self.state_dict())


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    plain = int | float | str | tuple | None
    return {key: value for key, value in group.items() if isinstance(value, plain)}


def _weakly(method: Callable[[], None]) -> Callable[[Any], None]:
    reference = weakref.WeakMethod(method)
    return lambda _: (reference() or (lambda: None))()
