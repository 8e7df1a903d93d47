"""Seeing every torch call that takes a parameter, at no cost to the other calls."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from itgen.sgld.gradients.layers import UnsupportedError

Function = Callable[..., Any]
Handler = Callable[[Function, tuple[Any, ...], dict[str, Any]], Any]

_VIEWS = frozenset({"T", "mT", "H", "mH", "real"})
_QUERIES = frozenset({"size", "dim", "numel", "len", "hash", "stride", "is_floating_point"})
# These read only the shape or the type of any tensor but their first.
_LIKE_ANOTHER = frozenset({"to", "type_as", "view_as", "reshape_as", "expand_as"})


class UnfollowedError(UnsupportedError):
    """Some parameters are used in a way that cannot be followed. `what` completes a sentence."""

    def __init__(self, what: str, parameters: frozenset[Tensor]) -> None:
        super().__init__(f"a parameter {what}")
        self.what, self.parameters = what, parameters


@dataclass(frozen=True, eq=False)
class Origin:
    """Where a watched tensor comes from: a key that each pass repeats, and its parameters."""

    key: Any
    parameters: frozenset[Tensor]


def name_of(function: Function) -> str:
    """Without the underscores of operators and of calls in place; a property by its own name."""
    named = getattr(function, "__self__", None) if _is_property(function) else function
    return getattr(named, "__name__", "").strip("_")


def _is_property(function: Function) -> bool:
    return getattr(function, "__name__", "") in ("__get__", "__set__", "__delete__")


class Watch:
    """While it is open, the watched tensors belong to a subclass that hands their calls over.

    It watches parameters, and values that are made from them and serve all examples alike. A call
    that it lets pass does no harm, since the graph then shows a use that no rule took.

    Attributes:
        origins: of the watched tensors.
    """

    def __init__(self) -> None:
        self.origins: dict[Tensor, Origin] = {}
        self._handler: Handler | None = None
        self._classes: list[tuple[Tensor, type[Tensor]]] = []
        self._subclasses: dict[type[Tensor], type[Tensor]] = {}

    @contextmanager
    def open(self, parameters: Mapping[Tensor, Origin], handler: Handler) -> Iterator[None]:
        self._handler = handler
        try:
            for parameter, origin in parameters.items():
                self.add(parameter, origin)
            yield
        finally:
            for tensor, kind in self._classes:
                tensor.__class__ = kind
            self.origins, self._classes, self._handler = {}, [], None

    def add(self, tensor: Tensor, origin: Origin) -> None:
        kind = type(tensor)
        if kind not in self._subclasses:
            if kind not in (Tensor, nn.Parameter):
                raise UnfollowedError(f"is a {kind.__name__}", origin.parameters)
            method: Any = classmethod(lambda _, *args, **kwargs: self.dispatch(*args, **kwargs))
            self._subclasses[kind] = type(kind.__name__, (kind,), {"__torch_function__": method})
        self.origins[tensor] = origin
        self._classes.append((tensor, kind))
        tensor.__class__ = self._subclasses[kind]

    def dispatch(self, function: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Hand a call over. The calls that are made on its behalf are not seen again."""
        if self._handler is None or not torch.is_grad_enabled() or self._reads(function, args):
            return Tensor.__torch_function__(function, (), args, kwargs)
        return Tensor.__torch_function__(self._handler, (), (function, args, kwargs or {}))

    def _reads(self, function: Function, args: Any) -> bool:
        """Whether the call only asks about a watched tensor."""
        name = name_of(function)
        if _is_property(function):
            return name not in _VIEWS
        return name in _QUERIES or (name in _LIKE_ANOTHER and args[0] not in self.origins)
