"""Noticing a trained body below new last layers."""

import functools
from contextlib import ExitStack
from itertools import product, takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from itgen.core.calling import call_model, runs_over, scores, tensors_in
from itgen.core.examples import Sample
from itgen.core.guards.start.features import features_know, target_columns
from itgen.core.guards.start.stored import copied_tables, own_vectors
from itgen.core.guards.state import trial_weights
from itgen.core.training_loss import ExampleLoss

_MOST_HEADS, _MOST_POSITIONS = 3, 32_768
_NARROW = 32  # A new layer with fewer outputs may lose what its inputs know.
_HEADS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def body_knows(model: nn.Module, samples: list[Sample], loss: ExampleLoss) -> bool:
    """Whether the inputs of a last layer were learned, as when only it was made anew."""
    if _inputs_know(model, samples, loss):
        return True
    # A gate that starts at zero hides its branch until training opens it.
    if not (gates := [p for p in own_vectors(model) if not p.any()]):
        return False
    with trial_weights(model, gates, shake=0):
        for gate in gates:
            gate.data.fill_(1)
        return _inputs_know(model, samples, loss)


def _inputs_know(model: nn.Module, samples: list[Sample], loss: ExampleLoss) -> bool:
    weights = [p for p in model.parameters() if p.ndim > 1 and p.is_floating_point()]
    places = _places_of_features(model, samples[0], loss) if weights else []
    if not places:
        return False

    def run() -> None:
        inputs, targets = samples[0].batch()
        loss(call_model(model, inputs), targets)

    readings = [
        (field, by_position)
        for field, y in enumerate(tensors_in(samples[0].batch()[1]))
        for by_position in (False, True)[: 1 + (y.ndim > 1 and not y.is_floating_point())]
    ]
    for (field, by_position), (layer, is_head) in product(readings, places):
        body = [p for p in weights if not (is_head and p is layer.weight)]
        with trial_weights(model, weights, shake=0), copied_tables(model, run) as tables:
            if not (body or tables):  # Then rows that are on disk need not be read.
                continue
            batches = [(*sample.batch(), len(sample)) for sample in samples]
            parts = [y for _, own, _ in batches for y in tensors_in(own)[field:][:1]]
            if len(parts) < len(batches) or not all(map(runs_over, parts, map(len, samples))):
                continue
            columns = _columns(parts, by_position=by_position)
            features = functools.partial(
                _features, model, batches, loss, layer, is_head, parts if by_position else None
            )
            if columns is not None and features_know(features, body, tables, columns):
                return True
    return False


def _columns(parts: list[Tensor], *, by_position: bool) -> np.ndarray | None:
    """Of one tensor of the targets. In tagging and segmentation, each position counts as a row."""
    if by_position:
        return target_columns(torch.cat([y.flatten() for y in parts])[:_MOST_POSITIONS])
    return target_columns(torch.cat(parts)) if len({y.shape[1:] for y in parts}) == 1 else None


def _features(
    model: nn.Module,
    batches: list[tuple[Any, Any, int]],
    loss: ExampleLoss,
    layer: nn.Module,
    is_head: bool,
    tags: list[Tensor] | None,
) -> Tensor:
    """The inputs of a head, or the outputs of another layer: for each of `tags`, or averaged."""
    seen: list[Tensor] = []
    parts: list[Tensor] = []
    sizes = [count for *_, count in batches] if tags is None else [y.numel() for y in tags]
    wanted = sum(sizes) if tags is None else min(sum(sizes), _MOST_POSITIONS)

    def note(_: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        seen.extend(tensors_in(args if is_head else output)[:1])

    with layer.register_forward_hook(note):
        for (inputs, own, count), size in zip(batches, sizes, strict=True):
            loss(call_model(model, inputs), own)
            if not seen or not runs_over(last := seen[-1], count):
                return torch.zeros(wanted, 1)
            last = last[:, None] if last.ndim == 1 else last
            last = last if isinstance(layer, nn.Linear) else last.movedim(1, -1)
            last = last.reshape(count, -1, last.shape[-1])
            parts.append(last.mean(1) if tags is None else last.flatten(0, 1))
            if len(parts[-1]) != size:
                return torch.zeros(wanted, 1)
            if sum(map(len, parts)) >= wanted:
                break
            seen.clear()
    return torch.cat(parts)[:wanted]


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
    for layer in takewhile(_loses_much, others[:_MOST_HEADS]):
        heads += [layer] * (layer not in heads)
    return [(head, True) for head in heads] + [(last, False)] * (len(last.weight) not in widths)


def _loses_much(layer: Any) -> bool:
    return len(layer.weight) < _NARROW or not layer.weight.any()
