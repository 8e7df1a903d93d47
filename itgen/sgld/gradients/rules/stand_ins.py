"""Another `forward` for the modules whose own hides its parameters' uses from the rules."""

import functools
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from itgen.sgld.gradients.general import slots_of
from itgen.sgld.gradients.rules.attention import attention
from itgen.sgld.gradients.rules.recurrent import cell, recurrent
from itgen.sgld.gradients.rules.watching import Function, Watch


def _transposed_linear(module: Any, x: Tensor) -> Tensor:
    """Hugging Face's `Conv1D`, whose own code merges the examples with their positions."""
    return F.linear(x, module.weight.T, module.bias)


def _qualified(function: Any) -> tuple[str, str]:
    return getattr(function, "__module__", ""), getattr(function, "__qualname__", "")


# By the name of the `forward` that is replaced, so that a subclass with its own is left alone.
_REWRITTEN: dict[tuple[str, str], Function] = {
    _qualified(nn.MultiheadAttention.forward): attention,
    **{_qualified(kind.forward): recurrent for kind in (nn.RNN, nn.GRU, nn.LSTM)},
    **{_qualified(kind.forward): cell for kind in (nn.RNNCell, nn.GRUCell, nn.LSTMCell)},
    ("transformers.pytorch_utils", "Conv1D.forward"): _transposed_linear,
}


def rewritten(model: nn.Module, parameters: Collection[Tensor]) -> dict[nn.Module, Function]:
    """The same computation in plainer calls, for the trained modules that have such a form."""

    def forward(rewrite: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        result = rewrite(module, *args, **kwargs)
        return type(module).forward(module, *args, **kwargs) if result is NotImplemented else result

    return {
        module: functools.partial(forward, rewrite, module)
        for module in model.modules()
        if not isinstance(module, torch.jit.ScriptModule) and "forward" not in vars(module)
        if (rewrite := _REWRITTEN.get(_qualified(type(module).forward)))
        if any(p in parameters for p in module.parameters())
    }


class _Bare(nn.Module):
    """A module's `forward` without its hooks, which have run already."""

    def __init__(self, module: nn.Module, forward: Function) -> None:
        super().__init__()
        self.module, self._forward = module, forward

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._forward(*args, **kwargs)


def as_one_call(
    module: nn.Module, forward: Function, parameters: Collection[Tensor], watch: Watch
) -> Function:
    """A `forward` that hands the whole module over as one call, which has no rule."""
    bare = _Bare(module, forward)
    slots = slots_of(bare, parameters)
    own = list(dict.fromkeys(slots.values()))

    def layer(weights: list[Tensor], args: Any, kwargs: Any) -> Any:
        given = dict(zip(own, weights, strict=True))
        swapped = {slot: given[parameter] for slot, parameter in slots.items()}
        return torch.func.functional_call(bare, swapped, args, kwargs, tie_weights=False)

    layer.__name__ = f"{type(module).__name__}.forward"
    return lambda *args, **kwargs: watch.dispatch(layer, (), (own, args, kwargs))


@contextmanager
def standing_in(forwards: Mapping[nn.Module, Function]) -> Iterator[None]:
    before = {module: vars(module).get("forward") for module in forwards}
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module, own in before.items():
            if own is None:
                vars(module).pop("forward", None)
            else:
                vars(module)["forward"] = own
