"""Noticing initial weights that already know the training rows."""

import functools
import math
from collections.abc import Callable
from contextlib import ExitStack
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.stats import rankdata
from torch import Tensor, nn

from itgen.core.calling import call_model, eagerly, map_tensors, runs_over, scores, tensors_in
from itgen.core.examples import Examples, Sample
from itgen.core.guards.features import (
    copied_tables,
    features_know,
    shuffled,
    stored_tensors,
    target_columns,
    telling_rows,
)
from itgen.core.guards.state import evaluation_mode, trial_weights
from itgen.core.torch_streams import seeded_globals
from itgen.core.training_loss import ExampleLoss

_ROWS, _MOST_HEADS = 2048, 3
_NARROW = 32  # A new layer with fewer outputs may lose what its inputs know.
_HEADS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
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
        for knows in (_outputs_know, _fixed_tensors_know, _body_knows):
            with trial_weights(model, weights, shake=0):
                if knows(model, samples, loss):
                    return [_KNOWS_THE_ROWS]
    return []


def _outputs_know(model: nn.Module, samples: list[Sample], loss: ExampleLoss) -> bool:
    """Whether the model fits these rows better than random weights can explain.

    On easy data a fresh network is often right by luck. So the start must fit each row's own
    target better than another row's, and also beat random weights of its own size. It is judged
    by the training loss, which every task has, and which is finer than a count of errors.
    """
    start, redraw = _fit(model, samples, loss), _redrawing(model)

    def rival() -> _Fit:
        redraw()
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


def _body_knows(model: nn.Module, samples: list[Sample], loss: ExampleLoss) -> bool:
    """Whether the inputs of a last layer were learned, as when only it was made anew."""
    weights = [p for p in model.parameters() if p.ndim > 1 and p.is_floating_point()]
    for layer, is_head in _places_of_features(model, samples[0], loss) if weights else ():
        body = [p for p in weights if not (is_head and p is layer.weight)]
        with trial_weights(model, weights, shake=0), copied_tables(model) as tables:
            if not (body or tables):  # Then rows that are on disk need not be read.
                continue
            batches = [sample.batch() for sample in samples]
            if (columns := _columns([y for _, y in batches])) is None:
                return False
            features = functools.partial(_features, model, batches, loss, layer, is_head)
            if features_know(features, body, tables, columns):
                return True
    return False


def _columns(targets: list[Any]) -> np.ndarray | None:
    alike = all(isinstance(y, Tensor) and y.shape[1:] == targets[0].shape[1:] for y in targets)
    return target_columns(torch.cat(targets)) if alike else None


def _features(
    model: nn.Module,
    batches: list[tuple[Any, Tensor]],
    loss: ExampleLoss,
    layer: nn.Module,
    is_head: bool,
) -> Tensor:
    """The inputs of a head, or the outputs of another layer, averaged over any positions."""
    seen: list[Tensor] = []
    parts = []

    def note(_: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        seen.extend(tensors_in(args if is_head else output)[:1])

    with layer.register_forward_hook(note):
        for inputs, own in batches:
            loss(call_model(model, inputs), own)
            if not seen or not runs_over(last := seen[-1], len(own)):
                return torch.zeros(sum(len(y) for _, y in batches), 1)
            last = last[:, None] if last.ndim == 1 else last
            last = last if isinstance(layer, nn.Linear) else last.movedim(1, -1)
            parts.append(last.reshape(len(own), -1, last.shape[-1]).mean(1))
            seen.clear()
    return torch.cat(parts)


def _places_of_features(
    model: nn.Module, sample: Sample, loss: ExampleLoss
) -> list[tuple[nn.Module, bool]]:
    """Linear and convolutional layers, each with whether it is read as a head.

    A layer as wide as the scores may be the head of one branch. A last layer of another width lies
    below a head that is written by hand, as with cosines or prototypes.
    """
    called: list[Any] = []
    inputs, targets = sample.batch()
    with ExitStack() as hooks:
        for layer in (module for module in model.modules() if isinstance(module, _HEADS)):
            hooks.enter_context(layer.register_forward_pre_hook(lambda m, _: called.append(m)))
        loss(outputs := call_model(model, inputs), targets)
    if not called:
        return []
    widths = {size for part in tensors_in(scores(outputs)) for size in part.shape[1:] or (1,)}
    last, *others = dict.fromkeys(reversed(called))
    heads = [last, *(layer for layer in others if len(layer.weight) in widths)][:_MOST_HEADS]
    for layer in takewhile(lambda x: len(x.weight) < _NARROW, others[:_MOST_HEADS]):
        heads += [layer] * (layer not in heads)
    return [(head, True) for head in heads] + [(last, False)] * (len(last.weight) not in widths)


def _own_and_swapped(
    model: nn.Module, loss: ExampleLoss, inputs: object, targets: object, count: int
) -> tuple[Tensor, Tensor]:
    outputs = call_model(model, inputs)
    swapped = map_tensors(lambda t: t.roll(1, 0) if runs_over(t, count) else t, targets)
    return loss(outputs, targets), loss(outputs, swapped)
