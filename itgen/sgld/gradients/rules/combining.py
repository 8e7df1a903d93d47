"""One parameter's gradients from all its uses, in the form that is cheapest to go on with."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from itgen.sgld.gradients.layers import Dense, Gradient, Lookups, Outer, Summed


def outer_is_smaller(positions: int, fan_in: int, fan_out: int) -> bool:
    return positions == 1 or 2 * positions * (fan_in + fan_out) < fan_in * fan_out


def combined(parts: Sequence[Gradient], parameter: Tensor) -> Gradient:
    """Uses of one kind count as further positions, so their cross terms are in the Gram matrix."""
    if len(parts) == 1:
        only = parts[0]
        if type(only) is Dense or (type(only) is Outer and only.inputs.shape[1] == 1):
            return only
    products = [part for part in parts if isinstance(part, Outer)]
    lookups = [part for part in parts if isinstance(part, Lookups)]
    forms: list[Gradient] = [part for part in parts if not isinstance(part, Outer | Lookups)]
    small = not forms
    if products:
        outer = Outer(_joined([p.inputs for p in products]), _joined([p.grads for p in products]))
        _, positions, fan_in = outer.inputs.shape
        small &= outer_is_smaller(positions, fan_in, outer.grads.shape[2])
        forms.append(outer)
    if lookups:
        rows = Lookups(_joined([p.ids for p in lookups]), _joined([p.grads for p in lookups]))
        small &= rows.size() < len(rows.ids) * parameter.numel()
        forms.append(rows)
    if small:
        return Summed(outer, rows) if products and lookups else forms[0]
    written = (form.written_out(slice(None), parameter) for form in forms)
    return Dense(functools.reduce(torch.add, written))


def _joined(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, 1)
