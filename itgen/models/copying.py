"""A copy of a model that owes nothing to the original.

`copy.deepcopy` keeps functions as they are. A lambda, a hook or a compiled `forward` that closes
over the model would still run the original, with its weights and in its mode.
"""

import copy
import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from types import CellType, FunctionType, MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Model = TypeVar("Model", bound=nn.Module)


def independent_copy(model: Model, *, without: Any = None) -> Model:
    """A reference to the object `without` becomes None in the copy."""
    memo: dict[int, Any] = {id(without): None}
    for value in (value for module in model.modules() for value in vars(module).values()):
        if isinstance(value, Tensor) and not value.is_leaf:  # as weight_norm leaves one
            memo[id(value)] = value.detach().clone()
    # Lightning keeps the methods that it has wrapped for torch.compile in this table.
    if wrapped := vars(model).get("_compiler_ctx"):
        memo[id(wrapped)] = None
    twin = copy.deepcopy(model, memo)
    for key, method in (wrapped or {}).items():
        if key.startswith("original_"):
            setattr(twin, key.removeprefix("original_"), copy.deepcopy(method, memo))
    for module in twin.modules():
        for table in (vars(module), *(v for v in vars(module).values() if isinstance(v, dict))):
            for key, value in list(table.items()):
                if isinstance(value, FunctionType):
                    table[key] = _rebound(value, memo)
    return twin


def _rebound(value: Any, memo: dict[int, Any]) -> Any:
    """What stands for `value` in the copy. Whatever is no part of the model stays shared."""
    if isinstance(value, MethodType) and memo.get(id(value.__self__)) is not None:
        return MethodType(value.__func__, memo[id(value.__self__)])
    if id(value) in memo or not isinstance(value, FunctionType):
        return value if memo.get(id(value)) is None else memo[id(value)]
    if uncompiled := vars(value).get("_torchdynamo_orig_callable"):
        return _rebound(uncompiled, memo)
    memo[id(value)] = value  # A function may close over itself.
    cells, changed = list(value.__closure__ or ()), False
    for number, cell in enumerate(cells):
        with suppress(ValueError):  # The cell is empty.
            if (content := _rebound(cell.cell_contents, memo)) is not cell.cell_contents:
                cells[number], changed = CellType(content), True
    if changed:
        twin = FunctionType(value.__code__, value.__globals__, None, value.__defaults__, (*cells,))
        twin.__kwdefaults__ = value.__kwdefaults__
        memo[id(value)] = functools.update_wrapper(twin, value)
    return memo[id(value)]


@contextmanager
def calls_back(twin: nn.Module, model: nn.Module) -> Iterator[list[nn.Module]]:
    """Collects the modules of `model` that run within a call of `twin`."""
    running: list[nn.Module] = []
    called: list[nn.Module] = []

    def note(module: nn.Module, _: Any) -> None:
        if running:
            called.append(module)

    with ExitStack() as hooks:
        if not isinstance(twin, torch.jit.ScriptModule):
            hooks.enter_context(twin.register_forward_pre_hook(lambda m, _: running.append(m)))
            hooks.enter_context(twin.register_forward_hook(lambda *_: running.clear()))
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(note))
        yield called


def same_outputs(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    """Up to the rounding by which some GPU kernels differ from call to call."""

    def same(a: Tensor, b: Tensor) -> bool:
        tolerance = torch.finfo(a.dtype).eps ** 0.5 if a.is_floating_point() else 0.0
        a, b = (x.double().nan_to_num(0, 0, 0) for x in (a, b))
        return bool(((a - b).abs() <= tolerance * (a.abs() + a.abs().median())).all())

    shapes_agree = [a.shape for a in first] == [b.shape for b in second]
    return shapes_agree and all(map(same, first, second))
