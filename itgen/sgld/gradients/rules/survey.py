"""Along which axes the examples run in each call that takes a parameter.

One shape cannot tell, since a text may be as long as its batch is large. So the model is run on two
and on three copies of the same rows, and the axes that grow by half hold the examples.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from itgen.core.calling import leaves, tensors_in, with_tensors
from itgen.sgld.gradients.layers import UnsupportedError
from itgen.sgld.gradients.rules.watching import (
    Function,
    Origin,
    UnfollowedError,
    Watch,
    name_of,
)

# These make a batch out of one tensor and a number.
REPEATS = frozenset({"expand", "expand_as", "broadcast_to", "repeat", "tile"})


class _Shapes(NamedTuple):
    inputs: list[torch.Size]
    outputs: list[torch.Size]
    others: list[int]  # the lengths of the lists and arrays among the arguments


@dataclass(frozen=True)
class Axes:
    """The examples' axis in each tensor that a call takes and gives, or None if it has none.

    Attributes:
        divisible: whether one entry of each axis makes the call for one example. That is not so
            after `x.flatten(0, 1)`, or if a list among the arguments runs over the examples.
    """

    inputs: tuple[int | None, ...]
    outputs: tuple[int | None, ...]
    divisible: bool = False

    @property
    def shared(self) -> bool:
        return all(axis is None for axis in (*self.inputs, *self.outputs))


# The axes of each call at a site, in their order; only one where they are all alike.
Plan = dict[Any, list[Axes]]


class Call:
    """One call that takes a watched tensor.

    Attributes:
        site: the same in every pass, for the same use of the same parameters.
    """

    def __init__(self, watch: Watch, function: Function, args: Any, kwargs: Any) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.name = name_of(function)
        self.tensors = [
            tensor
            for value in (*args, *kwargs.values())
            if not isinstance(value, int | float | str | None)
            for tensor in ([value] if isinstance(value, Tensor) else tensors_in(value))
        ]
        self._watch, origins = watch, [watch.origins.get(tensor) for tensor in self.tensors]
        pairs = list(zip(self.tensors, origins, strict=True))
        self.watched = [tensor for tensor, origin in pairs if origin]
        self.site = (function, *(origin.key if origin else (t.ndim,) for t, origin in pairs))
        self.parameters = frozenset[Tensor]().union(*(o.parameters for o in origins if o))

    def watches(self, tensor: Tensor | None) -> bool:
        return tensor in self._watch.origins

    @property
    def takes_only_watched(self) -> bool:
        return len(self.watched) == len(self.tensors) and self.name not in REPEATS

    def run(self, tensors: Sequence[Tensor] | None = None) -> Any:
        """The call as it was made, or with other `tensors` in the place of its own."""
        given = (self.args, self.kwargs)
        args, kwargs = given if tensors is None else with_tensors(given, tensors)
        return self.function(*args, **kwargs)

    def share(self, result: Any) -> tuple[Any, dict[Tensor, Tensor]]:
        """`result` with watched copies that are cut off from the graph; and what each copies."""
        tensors, copied = tensors_in(result), {}
        for place, tensor in enumerate(tensors):
            if tensor.requires_grad:
                tensors[place] = copy = tensor.detach().requires_grad_()
                copied[copy] = tensor
                self._watch.add(copy, Origin((self.site, place), self.parameters))
        return with_tensors(result, tensors) if copied else result, copied

    def refusal(self, what: str) -> UnfollowedError:
        return UnfollowedError(what, self.parameters)


def survey(
    watch: Watch,
    parameters: Mapping[Tensor, Origin],
    forward: Callable[[int], object],
    rows: int,
) -> Plan:
    """`forward(copies)` runs the model on so many copies of `rows` rows."""
    shared: dict[Any, list[bool]] = {}
    while True:  # A value that is found to be shared is watched too, which shows further calls.
        two, three = (_observe(watch, parameters, forward, copies, shared) for copies in (2, 3))
        plan = {}
        for site, (call, _) in (two | three).items():
            if site not in two or site not in three or len(two[site][1]) != len(three[site][1]):
                raise call.refusal("is used more often in a larger batch")
            pairs = zip(two[site][1], three[site][1], strict=True)
            found = [_axes(call, small, large, 2 * rows) for small, large in pairs]
            plan[site] = found[:1] if len(set(found)) == 1 else found
        news = {
            site: [axes.shared for axes in found]
            for site, found in plan.items()
            if site not in shared and any(axes.shared for axes in found)
        }
        if not news:
            return plan
        shared |= news


def _observe(
    watch: Watch,
    parameters: Mapping[Tensor, Origin],
    forward: Callable[[int], object],
    copies: int,
    shared: Mapping[Any, list[bool]],
) -> dict[Any, tuple[Call, list[_Shapes]]]:
    seen: dict[Any, tuple[Call, list[_Shapes]]] = {}

    def note(function: Function, args: Any, kwargs: Any) -> Any:
        call = Call(watch, function, args, kwargs)
        try:
            result = call.run()
        except UnsupportedError:
            raise
        except RuntimeError as error:
            raise call.refusal(f"fails in `{call.name}`") from error
        if call.takes_only_watched:
            return call.share(result)[0]
        shapes = seen.setdefault(call.site, (call, []))[1]
        known = shared.get(call.site, [False])
        is_shared = known[len(shapes) % len(known)]
        inputs, outputs = ([t.shape for t in own] for own in (call.tensors, tensors_in(result)))
        lists = [x for x in leaves((args, kwargs)) if isinstance(x, list | tuple | np.ndarray)]
        shapes.append(_Shapes(inputs, outputs, [np.size(x) for x in lists]))
        return call.share(result)[0] if is_shared else result

    with watch.open(parameters, note):
        forward(copies)
    return seen


def _axes(call: Call, small: _Shapes, large: _Shapes, count: int) -> Axes:
    sizes: set[int] = set()

    def axis(a: torch.Size, b: torch.Size) -> int | None:
        grown = [k for k, pair in enumerate(zip(a, b, strict=False)) if pair[0] != pair[1]]
        if len(a) != len(b) or len(grown) > 1 or any(3 * a[k] != 2 * b[k] for k in grown):
            raise call.refusal("meets a tensor that has no axis for the examples")
        sizes.update(a[k] for k in grown)
        return grown[0] if grown else None

    inputs, outputs = (tuple(map(axis, a, b)) for a, b in zip(small[:2], large[:2], strict=True))
    return Axes(inputs, outputs, divisible=sizes <= {count} and small.others == large.others)
