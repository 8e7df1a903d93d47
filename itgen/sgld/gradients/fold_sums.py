"""A batch's gradient G, and its parts G_k from the folds, for each parameter group.

The caller goes through the folds that are present, one after another. It gives `add` the examples'
gradients, or adds those of the j-th fold to `target(j)` itself.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from itgen.core.checksums import Checksummer
from itgen.core.ranks import Ranks
from itgen.errors import InputError
from itgen.sgld.gradients.layers import Clipped

if TYPE_CHECKING:
    from itgen.sgld.fused.passes import Passes

_SHARED_LIMIT = 2**30


class Flat:
    """One vector over all trained parameters, with a view for each of them and for each group."""

    def __init__(self, values: Tensor, groups: Sequence[Sequence[Tensor]]) -> None:
        parameters = [p for group in groups for p in group]
        pieces = values.split([p.numel() for p in parameters])
        self.values = values
        self.parameters = [piece.view(p.shape) for p, piece in zip(parameters, pieces, strict=True)]
        self.groups = values.split([sum(p.numel() for p in group) for group in groups])
        self._checksummer = Checksummer()

    def checksum(self, passes: "Passes | None") -> Tensor:
        """Of the whole; or of each parameter, as the compiled step takes them."""
        surveyed = passes and passes.survey(self.parameters)
        return surveyed[0] if surveyed else self._checksummer([self.values])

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
        self.gradient = Flat(self._like.new_empty(self._size), groups)
        self._deviation = Flat(self._like.new_empty(self._size), groups)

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
            return Flat(self._held[fold], self._groups).parameters
        return self._advance(fold).parameters

    def add(self, chunk: Clipped, first: int, runs: list[int]) -> None:
        """For examples of the folds from `first` on, `runs` of them in each."""
        adders = {
            number: gradient.adders(chunk.factors, runs)
            for number, parameter in enumerate(p for group in self._groups for p in group)
            if (gradient := chunk.gradients.get(parameter))
        }
        for run in range(len(runs)):
            totals = self.target(first + run)
            for number, add in adders.items():
                add[run](totals[number])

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

    def _advance(self, fold: int) -> Flat:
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
