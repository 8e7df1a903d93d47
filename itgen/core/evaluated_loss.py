"""The loss that the bounds speak of. The loss that is trained on may be any other."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from itgen.core.calling import call_loss, scores, tensors_in
from itgen.errors import InputError, check_number


@dataclass(frozen=True)
class EvaluatedLoss:
    """The loss that the bounds speak of, with its range or its sub-Gaussian constant.

    The loss that you train on may be any other.

    Args:
        function: takes (outputs, targets) of a batch and returns one loss for each example.
        low: the least value of the loss.
        high: its largest value. The certificate needs the range, and checks it on every example.
            Reports without a certificate check it on a few.
        sub_gaussian: R, in the place of a range. It must be valid for every value of the weights,
            which itgen cannot check.

    Examples:
        >>> loss = itgen.EvaluatedLoss(lambda out, y: (out - y).abs().clamp(max=2), low=0, high=2)
        >>> loss.bounded, loss.span, loss.constant
        (True, 2, 1.0)
    """

    function: Callable[[Tensor, Tensor], Tensor]
    _: KW_ONLY
    low: float | None = None
    high: float | None = None
    sub_gaussian: float | None = None

    def __post_init__(self) -> None:
        if self.bounded == (self.sub_gaussian is not None):
            raise InputError("an EvaluatedLoss takes either low and high, or sub_gaussian")
        if self.bounded:
            check_number("high", self.high, above=check_number("low", self.low))
        else:
            check_number("sub_gaussian", self.sub_gaussian, above=0)

    @property
    def bounded(self) -> bool:
        """Whether the loss has a range."""
        return self.low is not None or self.high is not None

    @property
    def span(self) -> float:
        """The width of the range, which is infinite if there is none."""
        return math.inf if self.low is None or self.high is None else self.high - self.low

    @property
    def constant(self) -> float:
        """The sub-Gaussian constant R."""
        return self.span / 2 if self.sub_gaussian is None else self.sub_gaussian


class NotClassificationError(InputError):
    """The 0-1 loss met targets that are no class labels."""


class RangeError(InputError):
    """A loss has left the range that the bounds assume."""


_NO_CLASS = -2
_NOT_CLASSIFICATION = (
    "the default 0-1 loss needs one tensor of scores, and one class label for each example, "
    "which for a single score is 0 or 1, or -1 or 1; "
    "pass evaluated_loss=itgen.EvaluatedLoss(...) for another task"
)


def check_two_classes(labels: Tensor) -> None:
    if (labels == -1).any() and (labels == 0).any():
        raise NotClassificationError(
            "a single output tells two classes apart, but the labels hold both -1 and 0; give the "
            "model an output for each class, or pass evaluated_loss=itgen.EvaluatedLoss(...)"
        )


def unscored_warnings(largest_label: float, width: int) -> list[str]:
    message = (
        f"itgen reads the {width:,} scores as the labels 0 to {width - 1:,}, but there is a label "
        f"{largest_label:g}, which then always counts as an error. If the scores stand for other "
        "labels, THE BOUNDS ARE ABOUT ANOTHER PREDICTOR. Number the labels from 0, or give "
        "certify_held_out their order as classes=."
    )
    return [message] * bool(largest_label >= width)


def predicted_and_true(
    outputs: Tensor, targets: Tensor, *, threshold: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Each example's predicted class, which is none if an output is NaN, and its true one."""
    outputs = scores(outputs)
    if not (isinstance(outputs, Tensor) and isinstance(targets, Tensor)):
        raise NotClassificationError(_NOT_CLASSIFICATION)
    count = len(outputs)
    if targets.shape == outputs.shape and outputs.ndim == 2 and outputs.shape[1] > 1:
        one_hot = ((targets == 0) | (targets == 1)).all() and (targets.sum(1) == 1).all()
        targets = targets.int().argmax(1) if one_hot else targets
    whole = not targets.is_floating_point() or bool((targets == targets.round()).all())
    if whole and targets.numel() == count:
        labels = targets.reshape(count).long()
        undefined = outputs.reshape(count, -1).isnan().any(1)
        if outputs.ndim == 2 and outputs.shape[1] > 1:
            return outputs.argmax(1).masked_fill(undefined, _NO_CLASS), labels
        if outputs.numel() == count and (labels.abs() <= 1).all():
            check_two_classes(labels)
            above = (outputs.reshape(count) > threshold).long()
            return above.masked_fill(undefined, _NO_CLASS), (labels > 0).long()
    raise NotClassificationError(_NOT_CLASSIFICATION)


def zero_one(outputs: Tensor, targets: Tensor, *, threshold: float = 0.0) -> Tensor:
    """Predicts by the largest output; a single output predicts 1 if it is above `threshold`."""
    predicted, true = predicted_and_true(outputs, targets, threshold=threshold)
    return (predicted != true) | (predicted == _NO_CLASS)


ZERO_ONE = EvaluatedLoss(zero_one, low=0, high=1)


def checked_losses(loss: EvaluatedLoss, outputs: Tensor, targets: Tensor, count: int) -> Tensor:
    """Each example's loss in float64, refused if it leaves the range that the bounds assume."""
    values = torch.as_tensor(call_loss(loss.function, outputs, targets))
    if values.numel() != count:
        raise InputError(
            f"the evaluated loss must return one value for each of the {count} examples, but gave "
            f"shape {tuple(values.shape)}; use reduction='none', and check that outputs and "
            "targets have the same shape"
        )
    # Compared before widening: a float32 clamp at 0.1 lies above the float64 0.1.
    valid = values.isfinite()
    if loss.low is not None and loss.high is not None:
        valid &= (values >= loss.low) & (values <= loss.high)
    if not valid.all():
        expected = f"in [{loss.low:g}, {loss.high:g}]" if loss.bounded else "finite"
        raise RangeError(
            f"the evaluated loss gave {values[~valid][0].item():g}, which is not {expected}; "
            "clamp it, or declare its true range"
        )
    values = values.reshape(count).double()
    return values if loss.high is None else with_gaps_charged(values, outputs, targets, loss.high)


def with_gaps_charged(values: Tensor, outputs: Any, targets: Any, high: float) -> Tensor:
    """A row with a NaN output or without any target gets `high`, since NaN > tolerance is false."""
    undefined, missing = (_nans_by_row(x, values) for x in (scores(outputs), targets))
    gaps = undefined.any(1) | (missing.all(1) & missing.any(1))
    return values.masked_fill(gaps, high)


def _nans_by_row(value: Any, like: Tensor) -> Tensor:
    """(rows, numbers), over all tensors in `value` that have an entry for each row."""
    parts = [
        x.isnan().reshape(len(like), -1).to(like.device)
        for x in tensors_in(value)
        if x.shape[:1] == like.shape and x.numel() and x.layout == torch.strided
    ]
    return torch.cat([like.new_zeros(len(like), 0, dtype=torch.bool), *parts], 1)
