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
from itgen.core.guards.features import copied_tables, features_know, target_columns
from itgen.core.guards.state import trial_weights
from itgen.core.training_loss import ExampleLoss

_MOST_HEADS = 3
_NARROW = 32  # A new layer with fewer outputs may lose what its inputs know.
_HEADS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def body_knows(model: nn.Module, samples: list[Sample], loss: ExampleLoss) -> bool:
    """Whether the inputs of a last layer were learned, as when only it was made anew."""
    weights = [p for p in model.parameters() if p.ndim > 1 and p.is_floating_point()]
    places = _places_of_features(model, samples[0], loss) if weights else []
    fields = range(len(tensors_in(samples[0].batch()[1]))) if places else ()
    for field, (layer, is_head) in product(fields, places):
        body = [p for p in weights if not (is_head and p is layer.weight)]
        with trial_weights(model, weights, shake=0), copied_tables(model) as tables:
            if not (body or tables):  # Then rows that are on disk need not be read.
                continue
            batches = [(*sample.batch(), len(sample)) for sample in samples]
            features = functools.partial(_features, model, batches, loss, layer, is_head)
            columns = _columns(batches, field)
            if columns is not None and features_know(features, body, tables, columns):
                return True
    return False


def _columns(batches: list[tuple[Any, Any, int]], field: int) -> np.ndarray | None:
    """Of one tensor of the targets, which may be a dict or a tuple."""
    parts = [
        y for _, own, count in batches for y in tensors_in(own)[field:][:1] if runs_over(y, count)
    ]
    alike = len(parts) == len(batches) and len({y.shape[1:] for y in parts}) == 1
    return target_columns(torch.cat(parts)) if alike else None


def _features(
    model: nn.Module,
    batches: list[tuple[Any, Any, int]],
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
        for inputs, own, count in batches:
            loss(call_model(model, inputs), own)
            if not seen or not runs_over(last := seen[-1], count):
                return torch.zeros(sum(size for *_, size in batches), 1)
            last = last[:, None] if last.ndim == 1 else last
            last = last if isinstance(layer, nn.Linear) else last.movedim(1, -1)
            parts.append(last.reshape(count, -1, last.shape[-1]).mean(1))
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
    for layer in takewhile(_loses_much, others[:_MOST_HEADS]):
        heads += [layer] * (layer not in heads)
    return [(head, True) for head in heads] + [(last, False)] * (len(last.weight) not in widths)


def _loses_much(layer: Any) -> bool:
    return len(layer.weight) < _NARROW or not layer.weight.any()
