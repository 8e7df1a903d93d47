"""A batch's gradient with the folds' products, Γ and r, each parameter by its cheapest route."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from itgen.core.ranks import Ranks
from itgen.sgld.folds import add_products
from itgen.sgld.gradients import factored
from itgen.sgld.gradients.factored import Held, Target
from itgen.sgld.gradients.fold_sums import Flat
from itgen.sgld.gradients.layers import Clipped, Dense
from itgen.sgld.release import Release

_SMOOTHED = "smoothed_folds"
# For so few numbers and examples, one product that serves all folds beats a call for each.
_MIXED, _MOST_MIXED = 2**18, 2**11


def _mixture(held: Held, like: Tensor) -> Tensor:
    """(folds, examples): each example's factor in the row of its fold, and zeros elsewhere."""
    edges, places = held.edges[:, None], np.arange(held.edges[-1])
    owned = torch.from_numpy((edges[:-1] <= places) & (places < edges[1:]))
    return owned.to(like.dtype) if held.factors is None else owned * held.factors


class FoldRows:
    """Every fold's G_k as a row, with the calls of `FoldSums`.

    Where a parameter's gradients are still in factors when the batch ends, its part of the rows is
    never written, and takes no memory. Smoothing and several ranks need the rows themselves.
    With `smoothing` = β a row holds M_k = β·M_k + (1 − β)·G_k instead, and `gradient` their sum.

    Attributes:
        gradient: after `finish`, the rows' sum over b; overwritten by the next batch.
        products: after `finish`, each group's sums as `add_products` leaves them, with ξ.
    """

    def __init__(self, groups: Sequence[Sequence[Tensor]], folds: int, smoothing: float) -> None:
        self._parameters, self._smoothing = [p for group in groups for p in group], smoothing
        self._folds, sizes = folds, [p.numel() for p in self._parameters]
        self._rows = self._parameters[0].new_empty(folds, sum(sizes))
        self.gradient = Flat(self._rows.new_empty(sum(sizes)), groups)
        self._columns = self._rows.split(sizes, 1)
        pieces = zip(self._parameters, self._columns, strict=True)
        self._stacks = [piece.view(folds, *p.shape) for p, piece in pieces]
        self._targets = [list(views) for views in zip(*self._stacks, strict=True)]
        self._starts = [0, *itertools.accumulate(sizes)]
        self._firsts = [0, *itertools.accumulate(map(len, groups))]
        self.products = Tensor()
        self._unknown = self._rows.new_full((len(groups),), torch.nan, dtype=torch.float64)

    def expect(
        self, present: Sequence[int], state: Mapping[Tensor, dict[str, Tensor]], release: Release
    ) -> None:
        """Before `begin`: the folds of the batch, and the optimizer's state, which holds M."""
        self._present, self._state, self._release = present, state, release

    def begin(self, present: int, examples: int, ranks: Ranks) -> tuple[Tensor, Tensor]:
        self._ranks, self._examples, self._passes = ranks, examples, self._release.passes
        if self._passes is not None and self._folds > self._passes.most_folds:
            self._passes = None
        self._held: dict[int, list[Held]] = {}
        self._written: set[int] = set()
        self._may_hold = self._rows.is_cpu and ranks.size == 1 and not self._smoothing
        if not self._may_hold:
            self._rows.zero_()
            self._written.update(range(len(self._parameters)))
        groups = len(self.gradient.groups)
        self._shared = self._rows.new_zeros(examples * groups + 1)
        return self._shared[:-1].view(examples, groups), self._shared[-1]

    def target(self, fold: int) -> list[Tensor]:
        for number in range(len(self._parameters)):
            self._open(number)
        return self._targets[self._present[fold]]

    def add(self, chunk: Clipped, first: int, runs: list[int]) -> None:
        folds, whole = self._present[first : first + len(runs)], sum(runs) == self._examples
        counts = np.zeros(self._folds + 1, np.int64)
        counts[1:][folds] = runs
        edges, fused = counts.cumsum(), self._passes is not None
        # An accelerator would wait for the mixture's copy.
        mixes, mixture = self._rows.is_cpu and edges[-1] <= _MOST_MIXED, None
        for number, parameter in enumerate(self._parameters):
            if (gradient := chunk.gradients.get(parameter)) is None:
                continue
            held, earlier = Held(gradient, chunk.factors, edges), self._held.get(number, [])
            if number not in self._written:
                if whole and factored.suits(held, parameter, fused=fused):
                    self._held[number] = [held]
                    continue
                if kept := factored.kept_lookups(held, earlier, parameter):
                    self._held[number] = [*earlier, kept]
                    continue
                self._open(number)
            if type(gradient) is Dense and gradient.size() <= _MIXED and mixes:
                mixture = _mixture(held, gradient.grads) if mixture is None else mixture
                self._columns[number].addmm_(mixture, gradient.grads)
            else:
                self._write(number, held)

    def finish(self, folds: int, divisor: int) -> Tensor:
        """The scatter that is returned is NaN, since it follows from the products at the step."""
        self._ranks.sum_(self._shared)
        self._ranks.sum_(self._rows)
        if self._smoothing:
            self._smooth()
        noise = self._release.flat_noise()
        self.products = self._rows.new_zeros(len(noise), folds + 1, folds, dtype=torch.float64)
        for group, (first, last) in enumerate(itertools.pairwise(self._firsts)):
            sums, offset = self.products[group], self._starts[first]
            for numbers in self._stretches(first, last):
                span = slice(self._starts[numbers[0]], self._starts[numbers[-1] + 1])
                drawn = noise[group][span.start - offset : span.stop - offset]
                target = Target(drawn, self.gradient.values[span], 1 / divisor, sums)
                if numbers[0] in self._written and self._passes is not None:
                    self._passes.of_rows(self._rows, span, *target)
                elif numbers[0] in self._written:
                    add_products(self._rows[:, span], *target, spent=not self._smoothing)
                elif held := self._held.pop(numbers[0], None):
                    factored.measure(held, target, self._passes)
                else:
                    target.total.zero_()
        return self._unknown

    def keep(self) -> None:
        """At the step: the rows become M. A backward pass that gets no step leaves M alone."""
        if not self._smoothing:
            return
        for parameter, stack in zip(self._parameters, self._stacks, strict=True):
            if _SMOOTHED in self._state[parameter]:
                self._state[parameter][_SMOOTHED].copy_(stack)
            else:
                self._state[parameter][_SMOOTHED] = stack.clone()

    def _smooth(self) -> None:
        for parameter, stack in zip(self._parameters, self._stacks, strict=True):
            if (before := self._state[parameter].get(_SMOOTHED)) is None:
                stack.mul_(1 - self._smoothing)
            else:
                stack.lerp_(before, self._smoothing)

    def _open(self, number: int) -> None:
        """From here on, this parameter's gradients go to the rows."""
        if number not in self._written:
            self._written.add(number)
            self._stacks[number].zero_()
            for held in self._held.pop(number, ()):
                self._write(number, held)

    def _write(self, number: int, held: Held) -> None:
        for fold, add in held.adders():
            add(self._targets[fold][number])

    def _stretches(self, first: int, last: int) -> list[list[int]]:
        """These parameters one by one, but together where neighbours are in the rows."""
        stretches: list[list[int]] = []
        for number in range(first, last):
            if stretches and {number - 1, number} <= self._written:
                stretches[-1].append(number)
            else:
                stretches.append([number])
        return stretches
