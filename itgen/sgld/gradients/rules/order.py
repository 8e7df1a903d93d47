"""Making sure that the rules see the examples in the order of their losses."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import Node

from itgen.core.streams import stream
from itgen.sgld.gradients.rules.use import Tap
from itgen.sgld.gradients.rules.watching import UnfollowedError

_REORDERING = ("Index", "Gather", "Take", "Scatter", "MaskedScatter", "Flip", "Roll", "Sort")


def may_reorder(nodes: Sequence[Node], names: Sequence[str], *, examples_first: bool) -> bool:
    """Whether one of the operations could move values along the examples' axis."""
    return any(
        not examples_first or _moves_rows(node, name)
        for node, name in zip(nodes, names, strict=True)
        if name.startswith(_REORDERING)
    )


def _moves_rows(node: Node, name: str) -> bool:
    if name == "IndexBackward0":
        # Picking one position of each row, as in `h[arange(n), last]`, keeps the order.
        rows = node._saved_indices[0]  # type: ignore[attr-defined]
        return rows is not None and not torch.equal(rows.flatten().cpu(), torch.arange(len(rows)))
    dim = getattr(node, "_saved_dim", 0)
    return not 0 < dim < 64  # A negative dimension is stored as a huge number.


def check_order(losses: Tensor, taps: Sequence[Tap], grads: Sequence[Tensor | None]) -> None:
    """Weight each example's loss: its rows of every tap's gradient must scale by its weight alone.

    The weights are powers of two, so the two backward passes round alike.
    """
    powers = stream(0, "order").permutation(len(losses)) % 32
    weights = losses.new_tensor(np.where(powers % 2, -1.0, 1.0) * 2.0 ** (powers // 2 - 8))
    edges: Any = [tap.edge for tap in taps]
    weighted = torch.autograd.grad(losses, edges, weights, allow_unused=True)
    faulty = frozenset[Tensor]()
    for tap, plain, scaled in zip(taps, grads, weighted, strict=True):
        if plain is not None:
            plain, scaled = (
                tap.examples_first(g).reshape(len(losses), -1) for g in (plain, scaled)
            )
            error = (scaled / weights[:, None] - plain).norm(dim=1)
            if (error > 1e-3 * plain.norm(dim=1) + 1e-6 * plain.abs().max()).any():
                faulty |= tap.parameters
    if faulty:
        raise UnfollowedError("gets the examples of a batch in another order", faulty)
