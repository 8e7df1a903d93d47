"""Refusing a model whose result for one example depends on the others in its batch."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from itgen.core.calling import call_model, eagerly, runs_over, scores, tensors_in
from itgen.core.examples import Examples, Sample
from itgen.core.guards.randomness import Pass, Randomness, find_randomness, steadied
from itgen.core.guards.state import check_state_stays, evaluation_mode, trial_weights
from itgen.core.streams import stream
from itgen.core.torch_streams import seeded_globals
from itgen.errors import InputError

TRIAL_ROWS = 8
_SPOT_SINGLES, _SPOT_GROUP = 3, 256
# A draw that serves a whole batch may decide whether the batch is mixed.
_SEEDS_FOR_SHARED_DRAWS = 12


class MixingError(InputError):
    """A result for one example depends on other examples, so that no bound holds."""


_MIXING = (
    "the model's output or loss for one example depends on the others in its batch, or on earlier "
    "batches; remove statistics that are taken across examples, and mask any padding so that the "
    "length of the batch's longest row does not matter"
)
_REMEMBERS = (
    "the model gives another output when it is called again: it remembers something of the batches "
    "that it has seen, without noise, or has a random generator of its own; remove its running "
    "statistics, and use torch's random functions"
)


@dataclass(frozen=True, eq=False)
class Layout:
    """Ways to batch a sample, as positions in it. Every `whole` is compared with every part."""

    wholes: list[np.ndarray]  # all rows, in some order
    parts: list[np.ndarray]  # no row is in two of them
    seed: int = 0

    @classmethod
    def trial(cls, count: int, seed: int = 0) -> "Layout":
        """A few rows in three orders, against each row alone."""
        order = stream(seed, "trial order").permutation(count)
        return cls([order, order[::-1], np.roll(order, count // 2)], list(order[:, None]), seed)

    @classmethod
    def spot(cls, count: int, seed: int) -> "Layout":
        """A real batch, against a few of its rows alone and a shuffled group of others."""
        shuffled = stream(seed, "spot order").permutation(count - 1)
        # The last row is the one that a limit on the batch, such as an expert's capacity, hits.
        order = np.append(count - 1, shuffled)
        group = order[_SPOT_SINGLES:][: min(count // 2, _SPOT_GROUP)]
        parts = [*order[:_SPOT_SINGLES, None], group]
        return cls([np.arange(count)], [part for part in parts if len(part)], seed)


def persists(find: Callable[[bool], set[int]], model: nn.Module, randomness: Randomness) -> bool:
    """Whether `find(steady)` shows the same faulty row again after the weights are nudged.

    Rounding differs between batch sizes, and now and then tips a ReLU or an argmax over. It is also
    all that is left of a loss that is fitted exactly. Those are coincidences of the weights, which
    a real dependence is not.
    """
    weights = [p for p in model.parameters() if p.is_floating_point()]
    with seeded_globals(0, "comparison", device=weights[0].device):
        if not (rows := find(randomness.draws)):
            return False
    with trial_weights(model, weights, shake=1e-3):
        for p in weights:
            p.data.mul_(1 + 0.01 * torch.randn_like(p))
        return bool(rows & find(True))


@torch.no_grad()
def check_apart(
    model: nn.Module,
    run: Pass,
    sample: Sample,
    layout: Layout,
    randomness: Randomness,
    known: Any = None,
) -> None:
    """Refuse unless `run` gives each row the same in all batches of `layout`.

    `known` is its result for the first whole, if that is at hand and not random.
    """
    device = next(model.parameters()).device
    coarsest = max(torch.finfo(p.dtype).eps for p in model.parameters() if p.is_floating_point())
    tolerance = max(3e-4, coarsest**0.5)
    at_hand = [] if known is None else [tensors_in(known)]

    def find(steady: bool) -> set[int]:
        def result(positions: np.ndarray) -> list[Tensor]:
            with steadied(layout.seed, device) if steady else nullcontext():
                return tensors_in(run(sample.take(positions)))

        wholes = [at_hand.pop() if at_hand else result(order) for order in layout.wholes]
        if not randomness.steadies:
            return _differ_among_copies(result, wholes, layout, tolerance)
        parts = [_part_result(result, part) for part in layout.parts]
        rows = set()
        for order, whole in zip(layout.wholes, wholes, strict=True):
            places = np.argsort(order)
            for number, tensor in enumerate(whole):
                compare = _Comparison(tensor, len(order), tolerance)
                for part, own in parts:
                    if len(own) != len(whole):
                        raise MixingError(_MIXING)
                    rows.update(part[compare.differs(places[part], own[number])].tolist())
        return rows

    if persists(find, model, randomness):
        raise MixingError(_MIXING)


def _part_result(
    result: Callable[[np.ndarray], list[Tensor]], part: np.ndarray
) -> tuple[np.ndarray, list[Tensor]]:
    try:
        return part, result(part)
    except (RuntimeError, IndexError, ValueError):
        if len(part) > 1:
            raise
        # Code that squeezes may fail on a batch of one. A copy is no other example.
        return part.repeat(2), result(part.repeat(2))


def _differ_among_copies(
    result: Callable[[np.ndarray], list[Tensor]],
    wholes: list[list[Tensor]],
    layout: Layout,
    tolerance: float,
) -> set[int]:
    """Draws that cannot be replaced repeat only for the same place in a batch of the same size."""
    rows, count = set(), len(layout.wholes[0])
    for row in (int(part[0]) for part in layout.parts):
        copies = result(np.full(count, row))
        for order, whole in zip(layout.wholes, wholes, strict=True):
            place = np.flatnonzero(order == row)
            for tensor, own in zip(whole, copies, strict=True):
                own = own[place] if runs_over(own, count) else own
                if _Comparison(tensor, count, tolerance).differs(place, own).any():
                    rows.add(row)
    return rows


class _Comparison:
    """One tensor of a batch's result, against the same tensor for some of its rows."""

    def __init__(self, whole: Tensor, count: int, tolerance: float) -> None:
        self._whole, self._count = whole, count
        if whole.is_floating_point():
            tolerance = max(tolerance, torch.finfo(whole.dtype).eps ** 0.5)
        self._tolerance = tolerance
        self._typical = _typical(whole)

    def differs(self, places: np.ndarray, own: Tensor) -> np.ndarray:
        """For each of the rows at `places` in the whole."""
        whole, count = self._whole, len(places)
        if runs_over(whole, self._count):
            if count == 1 and own.ndim < whole.ndim and own.numel() == whole[0].numel():
                own = own.reshape(whole[:1].shape)
            if runs_over(own, count) and own.ndim == whole.ndim:
                return self._rows_differ(whole[torch.from_numpy(places)], own)
        if own.shape != whole.shape or self._rows_differ(whole[None], own[None]).any():
            raise MixingError(
                f"the model gave an output of shape {tuple(whole.shape)} for {self._count} "
                "examples; its first dimension must run over the examples"
            )
        return np.zeros(count, bool)

    def _rows_differ(self, a: Tensor, b: Tensor) -> np.ndarray:
        if a.shape == b.shape:
            a, b = (_numbers(x).reshape(len(a), -1) for x in (a, b))
            size = a.abs().where(a.abs() < 1e8, 0).mean(1, keepdim=True) + a.abs() + self._typical
            return ((a - b).abs() > self._tolerance * size).any(1).cpu().numpy()
        if len(a) > 1:
            return np.zeros(len(a), bool)  # What lies in the padding of a group is unknown.
        # A collate_fn has padded the row, at its end or at its start.
        common = [min(sizes) for sizes in zip(a.shape, b.shape, strict=True)]
        head = tuple(slice(size) for size in common)
        tail = tuple(slice(-size, None) if size else slice(0) for size in common)
        return self._rows_differ(a[head], b[head]) & self._rows_differ(a[tail], b[tail])


def _typical(tensor: Tensor) -> float:
    """The size of its entries, which one huge row or a mask of -1e9 does not set."""
    sizes = _numbers(tensor.flatten()[:: 1 + tensor.numel() // 4093]).abs()
    sizes = sizes[(sizes > 0) & (sizes < 1e8)]
    return float(sizes.quantile(0.75)) if len(sizes) else 0.0


def _numbers(tensor: Tensor) -> Tensor:
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.detach().double().nan_to_num(nan=1e300, posinf=1e200, neginf=-1e200)


def outputs_of(model: nn.Module, sample: Sample) -> Any:
    """An object that is no container stands for the tensors in its attributes."""
    outputs = call_model(model, sample.batch()[0])
    if tensors_in(outputs):
        return outputs
    if tensors_in(logits := scores(outputs)):
        return logits
    return tensors_in(getattr(outputs, "__dict__", None)) or outputs


@torch.no_grad()
def check_examples_stay_apart(
    model: nn.Module, examples: Examples, like: Tensor, *, batch_size: int = 0
) -> None:
    """Refuse a model whose output depends on the rest of the batch, or on earlier batches.

    It is tried in evaluation mode and as it is: on a few varied rows, and on `batch_size` of them.
    Call it inside `trial_weights`.
    """
    run = functools.partial(outputs_of, model)
    few = examples.read(examples.varied_rows(TRIAL_ROWS), like)
    many = examples.read(examples.varied_rows(max(1, batch_size))[::-1], like)

    def predictions() -> list[Tensor]:
        with evaluation_mode(model), steadied(0, like.device):
            return tensors_in(run(few))

    with eagerly():
        with evaluation_mode(model):
            check_state_stays(model, lambda: run(few))
        before = predictions()
        check_state_stays(model, lambda: run(few.take(np.arange(len(few) // 2 + 1))))
        for a, b in zip(before, predictions(), strict=True):
            if not torch.allclose(_numbers(a), _numbers(b), rtol=1e-5, atol=1e-5 * _typical(a)):
                raise InputError(_REMEMBERS)
        training = any(module.training for module in model.modules())
        for as_it_is in (False, True) if training else (False,):
            with nullcontext() if as_it_is else evaluation_mode(model):
                randomness = find_randomness(run, few, like.device)
                for seed in range(_SEEDS_FOR_SHARED_DRAWS if randomness.shared else 1):
                    check_apart(model, run, few, Layout.trial(len(few), seed), randomness)
                if len(many) > len(few):
                    check_apart(model, run, many, Layout.spot(len(many), 0), randomness)
