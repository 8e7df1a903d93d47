"""Keeping each rank's gradients to itself. An average over the ranks would mix their folds."""

import gc
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from itgen.errors import InputError

AVERAGED = (
    "the ranks have the same gradients, so something averages them and mixes the folds; leave out "
    "your own all_reduce, since itgen joins the gradients itself"
)
_STATIC = (
    "with static_graph=True, DistributedDataParallel always averages the first gradient, which "
    "mixes the folds; leave that argument out"
)
_TABLES = (nn.Embedding, nn.EmbeddingBag)
# Small gradients of a few discrete rows may be equal by chance.
_FEWEST_NUMBERS, _FEWEST_ROWS = 64, 8

# For each batch of a step, the checksum of each parameter's gradient.
Checksums = list[list[int]]


def wrappers_of(model: nn.Module) -> list[DistributedDataParallel]:
    """Those around any of its weights. A module does not know its wrappers, so all are tried."""
    own = set(model.parameters())
    alive = (x for x in gc.get_objects() if issubclass(type(x), DistributedDataParallel))
    return [x for x in alive if "_modules" in vars(x) and not own.isdisjoint(x.parameters())]


def finish_pending_averages(wrappers: Sequence[DistributedDataParallel]) -> None:
    """After a forward pass, as for a look at the shapes, a wrapper averages the next backward."""
    for wrapper in wrappers:
        if wrapper.static_graph:
            raise InputError(_STATIC)
        sparse = {m.weight for m in wrapper.modules() if isinstance(m, _TABLES) and m.sparse}
        kept = {p: p.grad for p in wrapper.parameters() if p.requires_grad}
        for parameter in kept:
            parameter.grad = None
        zeros = [
            torch.zeros_like(p).to_sparse(1) if p in sparse else torch.zeros_like(p) for p in kept
        ]
        torch.autograd.backward(list(kept), zeros)
        for parameter, gradient in kept.items():
            parameter.grad = gradient


def are_averaged(ranks: Sequence[Checksums], parameters: Sequence[Tensor], batch_size: int) -> bool:
    """Whether the ranks share all gradients of a step, or the changing ones of some parameter.

    A penalty alone also gives every rank one gradient, but that is the same in every batch.
    """
    first = ranks[0]
    if all(other == first for other in ranks) and any(map(any, first)):
        return True
    turns = list(zip(*ranks, strict=False))

    def shared_values(place: int) -> set[int]:
        return {turn[0][place] for turn in turns if len({sums[place] for sums in turn}) == 1} - {0}

    large = (k for k, parameter in enumerate(parameters) if parameter.numel() >= _FEWEST_NUMBERS)
    return batch_size >= _FEWEST_ROWS and any(len(shared_values(place)) > 1 for place in large)
