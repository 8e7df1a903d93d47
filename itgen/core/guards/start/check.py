"""The check of a start: its outputs against those of random rivals, and what it cannot judge."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.stats import rankdata
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from itgen.core.calling import call_model, eagerly, map_tensors, runs_over
from itgen.core.examples import Examples, Sample
from itgen.core.guards.start.body import body_knows
from itgen.core.guards.start.features import telling_rows
from itgen.core.guards.start.stored import ReadParameters, copied_tables, shuffled, stored_tensors
from itgen.core.guards.state import evaluation_mode, trial_weights
from itgen.core.torch_streams import seeded_globals
from itgen.core.training_loss import ExampleLoss

_ROWS = 2048
_SIGNIFICANT = 4.0  # standard errors
# A fresh network is one more random rival, so on each scale it beats them all once in about 500.
_RIVALS, _FIRST_RIVALS, _FAR_AHEAD = 500, 20, 6.0

_KNOWS_THE_ROWS = (
    "The initial weights already beat chance on the training rows. If they were trained or picked "
    "on any of these rows, by any optimizer, THE BOUNDS DO NOT HOLD. Split the rows at random, "
    "train the start on one part, and certify on the others: `first, rest = "
    "torch.utils.data.random_split(data, [0.5, 0.5])`, train on `first`, and give itgen `rest` "
    "with independent_start=True. If rows come in groups, split whole groups instead, since the "
    "start must have seen no row of a certified group. If the weights never saw these rows, as "
    "with a model that was pretrained on other data, set independent_start=True (in a "
    "config, sgld.independent_start=true)."
)
_UNREGISTERED = (
    "The batches, the model or the loss use weights that itgen cannot check, as those of a global "
    "or quantized encoder, or of one in a plain list or a collate_fn. If they were trained or "
    "picked on any of these rows, THE BOUNDS DO NOT HOLD. Make the unquantized layer an attribute "
    "of the model, with requires_grad_(False), and call it in forward; or, if it never saw these "
    "rows, set independent_start=True."
)


_Scale = Callable[[np.ndarray], np.ndarray]


def _signed_ranks(differences: np.ndarray) -> np.ndarray:
    ranks = np.zeros(len(differences))
    differ = differences != 0
    ranks[differ] = rankdata(np.abs(differences[differ]))
    return ranks * np.sign(differences)


def _sizes(differences: np.ndarray) -> np.ndarray:
    """An infinite difference counts as the largest of the others."""
    largest = np.abs(differences[np.isfinite(differences)]).max(initial=0) or 1
    return differences.clip(-largest, largest) / largest


# Sizes show a large gain on a rare class. Ranks show a gain that a few huge losses would drown.
_SCALES = (_sizes, _signed_ranks)


class _Fit(NamedTuple):
    """Each row's loss with its own target and with another row's. A NaN counts as infinite."""

    own: np.ndarray
    swapped: np.ndarray

    def gain(self, scale: _Scale) -> float:
        """By how many standard errors the rows' own targets lower the loss."""
        # A missing value, or a target that a mask rules out, says nothing of the weights.
        finite = np.isfinite(self.own) & np.isfinite(self.swapped)
        gains = scale(self.swapped[finite] - self.own[finite])
        if len(gains) < 2 or not gains.any():
            return 0.0
        return float(gains.mean() / max(gains.std(ddof=1), 1e-12) * len(gains) ** 0.5)

    def beats_chance(self) -> bool:
        return any(self.gain(scale) > _SIGNIFICANT for scale in _SCALES)

    def beats(self, rival: "_Fit", scale: _Scale) -> bool:
        """Row by row, so that weights which fail on most rows cannot win by the rest."""
        differ = ~np.isclose(rival.own, self.own, rtol=1e-6, atol=0)
        return bool(scale(rival.own[differ] - self.own[differ]).sum() > 0)


@torch.no_grad()
def check_start(
    model: nn.Module, examples: Examples, loss: ExampleLoss, chunk_size: int
) -> list[str]:
    """A warning if the weights know these rows, in the outputs or below a new last layer."""
    weights = [p for p in model.parameters() if p.is_floating_point()]
    count = telling_rows(len(examples), sum(p.numel() for p in weights), at_least=_ROWS)
    indices = examples.drawn_rows(count)
    with eagerly():
        with seeded_globals(0, "start"):
            chunks = np.array_split(indices, math.ceil(len(indices) / max(2, chunk_size)))
            samples = [examples.read(chunk, weights[0]) for chunk in chunks]
        for knows in (_outputs_know, _fixed_tensors_know, body_knows):
            with trial_weights(model, weights, shake=0):
                if knows(model, samples, loss):
                    return [_KNOWS_THE_ROWS]
        with trial_weights(model, weights, shake=0):
            return [_UNREGISTERED] * _reads_other_weights(model, examples, weights[0], loss)


def _reads_other_weights(
    model: nn.Module, examples: Examples, like: Tensor, loss: ExampleLoss
) -> bool:
    """Also the model's own, if they make the batches: rivals get the same batches."""
    with weights_in_use() as for_batches:
        inputs, targets = examples.read(examples.drawn_rows(2), like).batch()
    with weights_in_use() as used:
        loss(call_model(model, inputs), targets)
    return bool(for_batches or used - {*model.parameters(), *model.modules()})


@contextmanager
def weights_in_use() -> Iterator[set[object]]:
    """Matrices of parameters, and scripted modules, which hide theirs. Complete after the block."""
    found: set[object] = set()
    thread = threading.get_ident()

    def note(module: nn.Module, _: Any) -> None:
        if threading.get_ident() != thread:
            return
        scripted = isinstance(module, torch.jit.ScriptModule)
        # A frozen one has no mode, and lists no parameters.
        if scripted and (not hasattr(module, "training") or [*module.parameters()]):
            found.add(module)
        if hasattr(module, "_packed_params"):
            found.add(type(module))  # Quantized weights cannot be redrawn, wherever the layer is.

    with register_module_forward_pre_hook(note), ReadParameters() as read:
        yield found
    found.update(p for p in read.parameters if p.ndim > 1)


def _outputs_know(model: nn.Module, samples: list[Sample], loss: ExampleLoss) -> bool:
    """Whether the model fits these rows better than random weights can explain.

    On easy data a fresh network is often right by luck. So the start must fit each row's own
    target better than another row's, and also beat random weights of its own size. It is judged
    by the training loss, which every task has, and which is finer than a count of errors.
    """
    start, redraw = _fit(model, samples, loss), _redrawing(model)
    if not start.beats_chance():
        return False
    with copied_tables(model, lambda: _fit(model, samples[:1], loss)) as tables:

        def rival() -> _Fit:
            redraw()
            for table in tables:
                table.copy_(shuffled(table))
            return _fit(model, samples, loss)

        return any(_stands_out(start, rival, scale) for scale in _SCALES)


def _stands_out(start: _Fit, new_rival: Callable[[], _Fit], scale: _Scale) -> bool:
    gain, gains, matched = start.gain(scale), [], False
    if not gain > _SIGNIFICANT:
        return False
    for count in range(1, _RIVALS + 1):
        gains.append((rival := new_rival()).gain(scale))
        matched |= not start.beats(rival, scale)
        if count == _FIRST_RIVALS and gain > _FAR_AHEAD * math.hypot(*gains) / count**0.5:
            break
        if matched and (count >= _FIRST_RIVALS or max(gains) >= gain):
            return False
    return True


def _fixed_tensors_know(model: nn.Module, samples: list[Sample], loss: ExampleLoss) -> bool:
    """Whether any weights beat chance, but only with the buffers and tensor attributes as they are.

    Class means or stored rows do so. A skip connection also lets any weights beat chance, but it
    needs no tensor for that.
    """
    fixed = stored_tensors(model)
    redraw = _redrawing(model)

    def any_weights_beat_chance() -> bool:
        for _ in range(_FIRST_RIVALS):
            if not _fit(model, samples, loss).beats_chance():
                return False
            redraw()
        return True

    with evaluation_mode(model), ExitStack() as restore:
        if not fixed or not any_weights_beat_chance():
            return False
        usable = np.isfinite(_fit(model, samples, loss).own).sum()
        for module, name, tensor in fixed:
            restore.callback(setattr, module, name, tensor)
            setattr(module, name, shuffled(tensor))
        # A shuffled mask can give NaN, which tells nothing.
        left = np.isfinite(_fit(model, samples, loss).own).sum()
        return bool(2 * left >= usable) and not any_weights_beat_chance()


def _fit(model: nn.Module, samples: list[Sample], loss: ExampleLoss) -> _Fit:
    pairs = [_own_and_swapped(model, loss, *s.batch(), len(s)) for s in samples]
    losses = (torch.cat(part).cpu().double().numpy() for part in zip(*pairs, strict=True))
    return _Fit(*(np.where(np.isnan(part), np.inf, part) for part in losses))


def _redrawing(model: nn.Module) -> Callable[[], None]:
    """A function that gives the model random weights of their present sizes."""
    weights = (p for p in model.parameters() if p.is_floating_point())
    # Tensors that start as a constant, such as the scales of a normalization, stay.
    drawn = [(p, p.norm()) for p in weights if p.numel() == 1 or p.std() > 0]

    def redraw() -> None:
        for p, norm in drawn:
            direction = torch.randn_like(p)
            p.data.copy_(direction * (norm / direction.norm()))

    return redraw


def _own_and_swapped(
    model: nn.Module, loss: ExampleLoss, inputs: object, targets: object, count: int
) -> tuple[Tensor, Tensor]:
    outputs = call_model(model, inputs)
    swapped = map_tensors(lambda t: t.roll(1, 0) if runs_over(t, count) else t, targets)
    return loss(outputs, targets), loss(outputs, swapped)
