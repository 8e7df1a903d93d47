"""Outside rows add their gradient to each step, and may precondition it.

    u = A·(−η·(G + G_outside)/b + σ·ξ)        G sums clip(A·g_i) over the batch

The release is still −η·G/b + σ·ξ. A and G_outside read only the outside rows and the weights, which
follow from the earlier releases, so every bound holds as it stands.
"""

import functools
from collections.abc import MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from itgen.core.ranks import Ranks
from itgen.core.streams import stream
from itgen.core.torch_streams import seeded_globals
from itgen.errors import InputError, check_choice
from itgen.sgld.audit.ledger import Setup
from itgen.sgld.gradients.engine import GradientEngine
from itgen.sgld.gradients.layers import Gradient
from itgen.sgld.gradients.units import Units
from itgen.sgld.outside.kronecker import Whitening, sketches
from itgen.sgld.update import Steer

State = MutableMapping[Tensor, dict[str, Any]]

_MEASURED_EXAMPLES, _STEPS_FOR_EACH_MEASUREMENT = 2000, 10
# The first steps change the gradients most; before step 1 a last layer of zeros passes none back.
_EARLY_MEASUREMENTS = (1, 2, 5)
# In the optimizer's state, so that a resumed run goes on with the same factors.
_KEYS = ("kronecker_left", "kronecker_right", "kronecker_scale")


def check_precondition(precondition: str, outside_set: Any, declared_bound: float | None) -> None:
    check_choice("precondition", precondition, ("none", "kfac"))
    if precondition != "none" and outside_set is None:
        raise InputError(
            "precondition measures its factors on outside_set; set a few hundred rows aside at "
            "random, as torch.utils.data.random_split does, and pass them"
        )
    if precondition != "none" and declared_bound is not None:
        raise InputError(
            "gradient_bound would have to bound the preconditioned gradients, which change as the "
            "run goes on; leave it out, and give the accountant a clip_norm"
        )


class Steering:
    def __init__(self, model: nn.Module, outside: Units, *, precondition: bool) -> None:
        self._model, self._outside, self._precondition = model, outside, precondition

    def prepare(
        self, engine: GradientEngine, state: State, setup: Setup, *, seed: int, step: int
    ) -> Steer:
        """Before a batch's backward pass, which `engine` then preconditions. Each rank calls it."""
        ranks, draws = Ranks.current(), stream(seed, "outside rows", step)
        order, device = draws.permutation(len(self._outside)), engine.parameters[0].device
        with seeded_globals(seed, "outside rows", step, ranks.rank, device=device), torch.no_grad():
            whitenings = self._whitenings(engine, state, order, step, ranks)
            engine.transform = functools.partial(_whitened, whitenings) if whitenings else None
            # The same share of these rows as of the others, so that all rows weigh alike.
            batch = order[: max(1, round(len(order) * setup.batch_size / setup.n))]
            sums = _clipped_sums(engine, self._outside, batch[ranks.share(len(batch))], ranks)
        return functools.partial(_steer, whitenings, sums, setup.batch_size)

    def _whitenings(
        self, engine: GradientEngine, state: State, order: np.ndarray, step: int, ranks: Ranks
    ) -> dict[Tensor, Whitening]:
        if not self._precondition:
            return {}
        # An embedding's gradient has few rows, and whitening would fill them all.
        tables = {m.weight for m in self._model.modules() if isinstance(m, nn.Embedding)}
        matrices = [p for p in engine.parameters if p.ndim > 1 and p.numel() and p not in tables]
        due = step in _EARLY_MEASUREMENTS or step % _STEPS_FOR_EACH_MEASUREMENT == 0
        if due or any(_KEYS[0] not in state[p] for p in matrices):
            engine.transform = None
            own = _measure(engine, self._outside, order[:_MEASURED_EXAMPLES], matrices)
            for p, tensors in zip(matrices, ranks.gather(own)[0], strict=True):
                state[p].update(zip(_KEYS, (t.to(p) for t in tensors), strict=True))
        return {p: Whitening(*(state[p][key] for key in _KEYS)) for p in matrices}


def _measure(
    engine: GradientEngine, units: Units, indices: np.ndarray, matrices: list[Tensor]
) -> list[list[Tensor]]:
    """The tensors of each matrix's `Whitening`, on the CPU."""
    found = {p: [(p.new_zeros(0, len(p)), p.new_zeros(0, p[0].numel()))] for p in matrices}
    for chunk in engine.chunks(units, indices):
        # At norm 1, rows that the weights already fit tell as much as the others.
        weights = (1 / chunk.norms.norm(dim=1)).to(engine.parameters[0]).nan_to_num(0, 0, 0)
        for p in matrices:
            if (gradient := chunk.gradients.get(p)) is not None:
                found[p].append(sketches(gradient, p, weights))
    fitted = (Whitening.fit(*map(torch.cat, zip(*found[p], strict=True))) for p in matrices)
    return [[x.left.cpu(), x.right.cpu(), x.scale.cpu()] for x in fitted]


def _clipped_sums(
    engine: GradientEngine, units: Units, indices: np.ndarray, ranks: Ranks
) -> dict[Tensor, Tensor]:
    sums = {p: p.new_zeros(p.shape) for p in engine.parameters}
    for chunk in engine.chunks(units, indices):
        for p, gradient in chunk.gradients.items():
            gradient.adders(chunk.factors, [len(chunk.norms)])[0](sums[p])
    return {p: ranks.sum_(total) for p, total in sums.items()}


@torch.no_grad()
def _whitened(
    whitenings: dict[Tensor, Whitening], gradients: dict[Tensor, Gradient]
) -> dict[Tensor, Gradient]:
    return {
        p: whitenings[p].of_examples(gradient, p) if p in whitenings else gradient
        for p, gradient in gradients.items()
    }


def _steer(
    whitenings: dict[Tensor, Whitening],
    sums: dict[Tensor, Tensor],
    divisor: int,
    parameter: Tensor,
    update: Tensor,
    lr: float,
) -> None:
    if parameter in sums:
        update.add_(sums[parameter], alpha=-lr / divisor)
    if parameter in whitenings:
        update.copy_(whitenings[parameter].of_matrices(update.flatten(1)).reshape(update.shape))
