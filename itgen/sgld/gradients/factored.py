"""One parameter's part of G, Γ and r, from gradients that are not written out fold by fold.

A linear layer has G_k = Σ_i g_i·a_iᵀ over the N rows of its input that belong to fold k.

    by pairs     ⟨G_k, G_l⟩ = Σ_ij ⟨g_i, g_j⟩·⟨a_i, a_j⟩ and ⟨G_k, ξ⟩ = Σ_i g_iᵀ·ξ·a_i, for any K
    by blocks    all G_k for a few outputs at a time, in memory that is used again
    compiled     the same, in blocks that fit the registers

An embedding's G_k are formed only for the table's rows that the batch looked up.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from itgen.sgld.folds import add_products
from itgen.sgld.gradients.layers import Adder, Dense, Gradient, Lookups, Outer

if TYPE_CHECKING:
    from itgen.sgld.fused.passes import Passes

_BLOCK, _FEWEST_OUTPUTS = 2**18, 128
_MOST_PAIRED = 2**11
# For so few folds and so many inputs, a small product for each output beats one long and thin one.
_FEW_FOLDS, _WIDE = 16, 128
# Centring may shrink products that were taken in float32 by this factor, and no more.
_MOST_CANCELLED = 32
# From so many rows of input on, one large product for each fold is the fastest.
_LONG_FOLD = 256
# Below this many numbers in all folds, the calls of a route of its own cost more than they save.
_FEWEST_NUMBERS = 2**16
# What a number of a G_k costs beside its K products, in operations of a large matrix product.
_PER_NUMBER, _PER_COMPILED_NUMBER = 100, 10


class Held(NamedTuple):
    """A chunk's gradients. Fold k has the examples from edges[k] to edges[k + 1]."""

    gradient: Gradient
    factors: Tensor | None
    edges: np.ndarray

    def adders(self) -> list[tuple[int, Adder]]:
        """For each fold that is present."""
        folds = np.flatnonzero(runs := self.edges[1:] - self.edges[:-1])
        adders = self.gradient.adders(self.factors, runs[folds].tolist())
        return list(zip(folds.tolist(), adders, strict=True))


class Target(NamedTuple):
    """The last arguments of `add_products`."""

    noise: Tensor
    total: Tensor
    scale: float
    sums: Tensor


def suits(held: Held, parameter: Tensor, *, fused: bool) -> bool:
    """Whether `measure` beats the rows, for a chunk that is the whole batch."""
    gradient, folds = held.gradient, len(held.edges) - 1
    if type(gradient) is not Outer:
        return fused and type(gradient) is Dense and parameter.numel() > 0
    if math.prod(gradient.inputs.shape[:2]) >= _LONG_FOLD * folds:
        return False
    return folds * parameter.numel() >= (1 if fused else _FEWEST_NUMBERS)


def kept_lookups(held: Held, earlier: Sequence[Held], table: Tensor) -> Held | None:
    """A chunk's lookups, safe from later chunks, if all so far reach a small part of the table."""
    gradient, folds = held.gradient, len(held.edges) - 1
    if type(gradient) is not Lookups or folds * table.numel() < _FEWEST_NUMBERS:
        return None
    if 2 * sum(_lookups(part).ids.numel() for part in (*earlier, held)) > len(table):
        return None
    return held._replace(gradient=Lookups(gradient.ids.clone(), gradient.grads.clone()))


def measure(chunks: Sequence[Held], target: Target, passes: "Passes | None") -> None:
    """As `add_products`, for chunks that `suits` or `kept_lookups` accepted."""
    gradient, factors, edges = chunks[0]
    if isinstance(gradient, Lookups):
        _by_lookups(chunks, target)
        return
    if factors is None:
        factors = target.total.new_ones(int(edges[-1]))
    if isinstance(gradient, Dense):
        assert passes is not None
        passes.of_vectors(gradient.grads, factors, edges, *target)
        return
    assert isinstance(gradient, Outer)
    (examples, positions, width), outputs = gradient.inputs.shape, gradient.grads.shape[2]
    if positions != 1:
        factors, edges = factors.repeat_interleave(positions), edges * positions
    grads, inputs = gradient.grads, gradient.inputs
    count, folds = examples * positions, len(edges) - 1
    pairs = _pairs_are_cheaper(count, outputs, width, folds, passes is not None)
    if passes is not None and not pairs:
        passes.of_outer((grads, inputs, factors), edges, *target)
        return
    scaled = grads.reshape(count, outputs) * factors[:, None]
    (_by_pairs if pairs else _by_blocks)(scaled, inputs.reshape(count, width), edges, target)


def _pairs_are_cheaper(count: int, outputs: int, inputs: int, folds: int, fused: bool) -> bool:
    pairs = 6 * count**2 * (outputs + inputs + 20) + 2.5 * count * outputs * inputs + 1e7
    rows = folds * outputs * inputs * ((_PER_COMPILED_NUMBER if fused else _PER_NUMBER) + 2 * folds)
    return count <= _MOST_PAIRED and pairs < rows


def _by_pairs(grads: Tensor, inputs: Tensor, edges: np.ndarray, target: Target) -> None:
    """These products are of the G_k themselves. Their common part cancels later, hence float64."""
    shape, sums = (grads.shape[1], inputs.shape[1]), target.sums
    torch.mm(grads.T * target.scale, inputs, out=target.total.view(shape))
    owners = torch.from_numpy(np.arange(len(edges) - 1).repeat(np.diff(edges)))
    left, right = grads.double(), inputs.double()
    pairs = (left @ left.T).mul_(right @ right.T)
    by_fold = sums.new_zeros(len(edges) - 1, len(pairs)).index_add_(0, owners, pairs)
    sums[:-1].index_add_(0, owners, by_fold.T)
    sums[-1].index_add_(0, owners, ((inputs @ target.noise.view(shape).T) * left).sum(1))


def _by_blocks(grads: Tensor, inputs: Tensor, edges: np.ndarray, target: Target) -> None:
    """Taking G_0 off costs a pass over all folds, which only a large common part calls for."""
    products = _block_products(grads, inputs, edges, target, shifted=False)
    gram = products.numpy()[:-1]
    whole = float(gram.trace())
    if not whole <= _MOST_CANCELLED * (whole - float(gram.sum()) / len(gram)) < math.inf:
        products = _block_products(grads, inputs, edges, target, shifted=True)
    target.sums.add_(products)


def _block_products(
    grads: Tensor, inputs: Tensor, edges: np.ndarray, target: Target, *, shifted: bool
) -> Tensor:
    """Write the total, and return what `sums` gains. A block holds the folds, and then ξ."""
    runs, outputs, width = (edges[1:] - edges[:-1]).tolist(), grads.shape[1], inputs.shape[1]
    folds, rights, ones = len(runs), inputs.split_with_sizes(runs), grads.new_ones(len(runs))
    most = max(_FEWEST_OUTPUTS, _BLOCK // (folds * width) // 16 * 16)
    heights = [min(most, outputs - top) for top in range(0, outputs, most)]
    sizes = [height * width for height in heights]
    lefts = grads.T.split_with_sizes(heights)
    parts = target.noise.split_with_sizes(sizes), target.total.split_with_sizes(sizes)
    block, products = None, []
    for height, left, noise, total in zip(heights, lefts, *parts, strict=True):
        if block is None or height < most:
            block = grads.new_empty(folds + 1, height, width)
            rows, flat = block.unbind(), block.view(folds + 1, -1)
            columns, drawn = flat[:-1].T, flat[-1]
            few = folds <= _FEW_FOLDS and width >= _WIDE
            pieces = block.transpose(0, 1) if few else flat[None]
            across = pieces[:, :-1].mT
        for own, right, row in zip(left.split_with_sizes(runs, 1), rights, rows, strict=False):
            torch.mm(own, right, out=row)
        total.addmv_(columns, ones, beta=0, alpha=target.scale)
        if shifted:
            block[1:-1].sub_(rows[0])
            rows[0].zero_()
        drawn.copy_(noise)
        products.append(torch.bmm(pieces, across))
    return torch.cat(products).sum(0, dtype=torch.float64)


def _lookups(held: Held) -> Lookups:
    assert isinstance(held.gradient, Lookups)
    return held.gradient


def _by_lookups(chunks: Sequence[Held], target: Target) -> None:
    ids = torch.cat([_lookups(held).ids.flatten() for held in chunks]).unique()
    width = _lookups(chunks[0]).grads.shape[2]
    rows = target.total.new_zeros(len(chunks[0].edges) - 1, len(ids), width)
    for held in chunks:
        own = _lookups(held)
        renumbered = Lookups(torch.searchsorted(ids, own.ids.contiguous()), own.grads)
        for fold, add in held._replace(gradient=renumbered).adders():
            add(rows[fold])
    noise, total = target.noise.view(-1, width)[ids], torch.empty_like(rows[0])
    add_products(rows.flatten(1), noise.view(-1), total.view(-1), *target[2:], spent=True)
    target.total.zero_().view(-1, width)[ids] = total
