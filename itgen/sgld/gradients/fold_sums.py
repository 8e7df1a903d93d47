"""A batch's gradient G, and its parts G_k from the folds, for each parameter group.

The caller adds the examples of the j-th fold that is present to `target(j)`, fold after fold.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from itgen.core.checksums import Checksummer
from itgen.core.ranks import Ranks
from itgen.errors import InputError

_SHARED_LIMIT = 2**30
_SMOOTHED = "smoothed_folds"


class _Flat:
    """One vector over all trained parameters, with a view for each of them and for each group."""

    def __init__(self, values: Tensor, groups: Sequence[Sequence[Tensor]]) -> None:
        parameters = [p for group in groups for p in group]
        pieces = values.split([p.numel() for p in parameters])
        self.values = values
        self.parameters = [piece.view(p.shape) for p, piece in zip(parameters, pieces, strict=True)]
        self.groups = values.split([sum(p.numel() for p in group) for group in groups])
        self._checksummer = Checksummer()

    def checksum(self) -> Tensor:
        return self._checksummer([self.values])

    def squares(self) -> Tensor:
        return torch.stack([part.dot(part) for part in self.groups]).double()


class FoldSums:
    """The scatter Σ_k ‖G_k − G/K‖² alone, for folds that are too many to hold.

    Welford's recursion takes two vectors for any K, and has no cancellation.

    Attributes:
        gradient: after `finish`, G/b; overwritten by the next batch.
    """

    def __init__(self, groups: Sequence[Sequence[Tensor]]) -> None:
        self._groups = groups
        self._like = next(p for group in groups for p in group)
        self._size = sum(p.numel() for group in groups for p in group)
        self.gradient = _Flat(self._like.new_empty(self._size), groups)
        self._deviation = _Flat(self._like.new_empty(self._size), groups)

    def begin(self, present: int, examples: int, ranks: Ranks) -> tuple[Tensor, Tensor]:
        """Start a batch with `present` folds; return zeros for its example norms and its loss."""
        self._present, self._ranks, self._open = present, ranks, 0
        self._scatter = self._like.new_zeros(len(self._groups), dtype=torch.float64)
        self.gradient.values.zero_()
        # Several ranks hold every fold's part until the one reduction that joins them.
        held = present * self._size if ranks.size > 1 else 0
        if held > max(_SHARED_LIMIT, 4 * self._size):
            raise InputError(f"{present:,} folds are too many to share among ranks; use fewer")
        self._shared = self._like.new_zeros(held + examples * len(self._groups) + 1)
        self._held = self._shared[:held].view(-1, self._size)
        return self._shared[held:-1].view(examples, len(self._groups)), self._shared[-1]

    def target(self, fold: int) -> list[Tensor]:
        """For each parameter, where to add the gradients of `fold`."""
        if self._ranks.size > 1:
            return _Flat(self._held[fold], self._groups).parameters
        return self._advance(fold).parameters

    def finish(self, folds: int, divisor: int) -> Tensor:
        """Join the ranks, leave G/divisor in `gradient`, and return each group's scatter."""
        self._ranks.sum_(self._shared)
        for fold, held in enumerate(self._held):
            self._advance(fold).values.add_(held)
        self._close()
        if absent := folds - self._present:
            self._scatter.add_(self.gradient.squares(), alpha=absent * self._present / folds)
        self.gradient.values.mul_(self._present / divisor)
        return self._scatter

    def _advance(self, fold: int) -> _Flat:
        """`gradient` holds the mean of the closed folds, and `_deviation` the open one less it."""
        if fold != self._open:
            self._close()
            self._open = fold
            torch.neg(self.gradient.values, out=self._deviation.values)
        return self._deviation if fold else self.gradient

    def _close(self) -> None:
        if closed := self._open:
            self._scatter.add_(self._deviation.squares(), alpha=closed / (closed + 1))
            self.gradient.values.add_(self._deviation.values, alpha=1 / (closed + 1))


class FoldRows:
    """Every fold's G_k as a row, with the calls of `FoldSums`.

    With `smoothing` = β a row holds M_k = β·M_k + (1 − β)·G_k instead, and `gradient` their sum.

    Attributes:
        gradient: after `finish`, the rows' sum over b; overwritten by the next batch.
        groups: the rows of each parameter group.
    """

    def __init__(self, groups: Sequence[Sequence[Tensor]], folds: int, smoothing: float) -> None:
        self._parameters, self._smoothing = [p for group in groups for p in group], smoothing
        sizes = [p.numel() for p in self._parameters]
        self._rows = self._parameters[0].new_zeros(folds, sum(sizes))
        self.gradient = _Flat(self._rows.new_empty(sum(sizes)), groups)
        self.groups = self._rows.split([len(part) for part in self.gradient.groups], 1)
        pieces = zip(self._parameters, self._rows.split(sizes, 1), strict=True)
        self._stacks = [piece.view(folds, *p.shape) for p, piece in pieces]
        self._targets = [list(views) for views in zip(*self._stacks, strict=True)]
        self._present: Sequence[int] = ()
        self._state: Mapping[Tensor, dict[str, Tensor]] = {}

    def expect(self, present: Sequence[int], state: Mapping[Tensor, dict[str, Tensor]]) -> None:
        """Before `begin`: the folds of the batch, and the optimizer's state, which holds M."""
        self._present, self._state = present, state

    def begin(self, present: int, examples: int, ranks: Ranks) -> tuple[Tensor, Tensor]:
        self._ranks = ranks
        self._rows.zero_()
        self._shared = self._rows.new_zeros(examples * len(self.groups) + 1)
        return self._shared[:-1].view(examples, len(self.groups)), self._shared[-1]

    def target(self, fold: int) -> list[Tensor]:
        return self._targets[self._present[fold]]

    def finish(self, folds: int, divisor: int) -> Tensor:
        """The scatter that is returned is NaN, since it follows from the rows at the step."""
        self._ranks.sum_(self._shared)
        self._ranks.sum_(self._rows)
        if self._smoothing:
            self._rows.mul_(1 - self._smoothing)
            for parameter, stack in zip(self._parameters, self._stacks, strict=True):
                if (before := self._state[parameter].get(_SMOOTHED)) is not None:
                    stack.add_(before, alpha=self._smoothing)
        torch.sum(self._rows, 0, out=self.gradient.values).div_(divisor)
        return self._rows.new_full((len(self.groups),), torch.nan, dtype=torch.float64)

    def keep(self) -> None:
        """At the step: the rows become M. A backward pass that gets no step leaves M alone."""
        for parameter, stack in zip(self._parameters, self._stacks, strict=True):
            if self._smoothing and _SMOOTHED in self._state[parameter]:
                self._state[parameter][_SMOOTHED].copy_(stack)
            elif self._smoothing:
                self._state[parameter][_SMOOTHED] = stack.clone()
