"""Outputs on made-up rows, by which a rebuilt network is known to be the certified one.

Weights alone do not fix a function: a factory may draw constants, or its code may have changed.
The rows follow from the seed and the shape, so they say nothing of the user's.
"""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from itgen.core.examples import like_of
from itgen.core.streams import stream
from itgen.core.torch_streams import seeded_torch

# Pairs of a batch and its outputs.
Probe = Sequence[Sequence[Tensor]]

_ROWS = 8
# As a share of the largest output: well above the rounding by which two machines differ.
_TOLERANCE = 1e-4


def _batches(shape: tuple[int, ...], seed: int) -> Iterator[Tensor]:
    """Like rows of norm 1, standardized rows, pixels, and indicators."""
    normal = torch.from_numpy(stream(seed, "probe").standard_normal((_ROWS, *shape))).float()
    yield from (normal / normal[0].numel() ** 0.5, normal, normal.sigmoid(), (normal > 0).float())


@torch.no_grad()
def _outputs(network: nn.Module, rows: Tensor) -> Tensor:
    with seeded_torch(0, "probe"):
        return network(rows.to(like_of(network), copy=True)).double()


def _agree(stored: Tensor, found: Tensor) -> bool:
    slack = _TOLERANCE * float(stored.nan_to_num(0, 0, 0).abs().max())
    return stored.shape == found.shape and torch.allclose(found, stored, 0, slack, equal_nan=True)


def take_probe(network: nn.Module, shape: tuple[int, ...], seed: int) -> Probe:
    """For a network in evaluation mode on the CPU. It is empty if no batch gives fixed outputs."""
    probe = []
    for rows in _batches(shape, seed):
        # A user's network may refuse such rows in any way, which must not cost them their run.
        with contextlib.suppress(Exception):
            outputs = _outputs(network, rows)
            if outputs.isfinite().any() and _agree(outputs, _outputs(network, rows)):
                probe.append([rows, outputs])
    return probe


def passes(network: nn.Module, probe: Probe) -> bool:
    try:
        return all(_agree(outputs, _outputs(network, rows)) for rows, outputs in probe)
    except (RuntimeError, ValueError, IndexError):
        return False
