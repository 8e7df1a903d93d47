"""What a `losses` function reads: the model that it is given, and through that no targets."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from itgen.core.calling import eagerly, map_tensors, scores, split_batch, tensors_in
from itgen.core.torch_streams import seeded_globals
from itgen.errors import InputError
from itgen.models.copying import same_outputs

_UNREAD = (
    "losses= reads none of the weights that are trained, so it scores something else, such as an "
    "earlier model of the same name; let losses= use the model that it is given"
)
_SEES_TARGETS = (
    "Under losses=, the model's outputs change with the targets, as in teacher forcing. The "
    "certificate is about that loss, and NOT ABOUT PREDICTIONS WITHOUT THE TARGETS, such as "
    "generated text. To certify those, let losses= predict from the inputs alone."
)
_SECOND_VIEW = " If the second field is no target but another input, this does not apply."


class _Reads(TorchFunctionMode):
    def __init__(self, weights: set[int]) -> None:
        super().__init__()
        self._weights, self.found = weights, False

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        # Asking a weight for its device or its shape gives no tensor.
        if not self.found and tensors_in(result):
            self.found = any(id(x) in self._weights for x in tensors_in([args, kwargs or {}]))
        return result


@contextmanager
def must_read_weights(model: nn.Module) -> Iterator[None]:
    reads = _Reads({id(p) for p in model.parameters() if p.requires_grad})
    with eagerly(), reads:
        yield
    if not reads.found:
        raise InputError(_UNREAD)


@torch.no_grad()
def target_warnings(outputs_for: Callable[[Any], Any], batch: Any, like: Tensor) -> list[str]:
    """A warning if the model's outputs for each row change with the batch's targets."""
    try:
        inputs, targets = split_batch(batch)
    except InputError:
        return []
    if not isinstance(targets, Tensor):
        return []

    def run(given: Tensor) -> list[Tensor]:
        own = map_tensors(lambda x: (given if x is targets else x).clone(), batch)
        with eagerly(), seeded_globals(0, "other targets", device=like.device):
            return [x for x in tensors_in(scores(outputs_for(own))) if x.ndim]

    try:
        same = same_outputs(run(targets), run(targets.roll(1, 0)))
    except (RuntimeError, ValueError, IndexError):  # A target may fit only its own row.
        return []
    return [] if same else [_SEES_TARGETS + _SECOND_VIEW * _may_be_second_view(inputs, targets)]


def _may_be_second_view(inputs: Any, targets: Tensor) -> bool:
    return targets.is_floating_point() and getattr(inputs, "shape", None) == targets.shape
