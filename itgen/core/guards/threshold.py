"""The threshold at which a single output is read, and whether the user may mean another."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from itgen.core.calling import call_model, eagerly, map_tensors, scores
from itgen.core.claims import OWN_RULE
from itgen.core.examples import Examples, like_of
from itgen.core.guards.state import evaluation_mode, trial_weights
from itgen.core.torch_streams import seeded_globals
from itgen.core.training_loss import ExampleLoss, graph_nodes

_ROWS, _ROUNDING = 256, 1e-5
_RESHAPES = ("View", "Squeeze", "Unsqueeze", "Select", "Slice", "Reshape", "Clone", "ToCopy")
_KEEP_ONE_HALF = (*_RESHAPES, "Alias", "Expand", "Permute", "Clamp", "Hardtanh")
_READ_LOGITS = ("BinaryCrossEntropyWithLogits", "Sigmoid", "LogSigmoid", "Softplus", "SoftMargin")
_DISTANCES = ("MseLoss", "SmoothL1Loss", "HuberLoss")

_FITTED_TO_LABELS = "loss_fn fits it to the labels 0 and 1, which suggests a threshold of 0.5"
_ONE_SIDED = "it never changes its sign"
_TWO_SIGMOIDS = "loss_fn treats it as a logit, although it lies between 0 and 1"
_LIKE_PROBABILITIES = "its values look like probabilities"


class Reading(NamedTuple):
    """How a model's output becomes a class. Without a threshold, the largest score wins.

    Attributes:
        doubt: what speaks against the threshold, whatever the weights.
        settled: whether the model or its loss shows what the output means.
        unscored: the warnings of labels that have no score.
    """

    threshold: float | None = None
    doubt: str = ""
    settled: bool = True
    unscored: tuple[str, ...] = ()

    @property
    def note(self) -> str:
        if self.threshold is None:
            return ""
        rule = f"predicting class 1 where the output is above {self.threshold:g}"
        return f"The errors are those of {rule}."

    @property
    def claims_note(self) -> str:
        """In the place of `note`, where the error is a user's loss."""
        return self.note.replace("The errors", "Recall and precision") or OWN_RULE

    def warnings(self, model: nn.Module, examples: Examples, chunk_size: int) -> list[str]:
        """For a model that has been trained, and holds the predictor's weights."""
        doubt = self.doubt
        if not (doubt or self.settled) and _fits_as_probability(model, examples, chunk_size):
            doubt = _LIKE_PROBABILITIES
        message = (
            f"itgen predicts class 1 where the model's output is above {self.threshold or 0:g}, "
            f"but {doubt}. If you predict by another rule, THE BOUNDS ARE ABOUT ANOTHER PREDICTOR. "
            "Certify a loss that applies your rule, or let the model return its output less your "
            "threshold."
        )
        return [message] * bool(doubt) + list(self.unscored)


def read_single_output(
    model: nn.Module, batch: tuple[Any, Any, Any], loss: ExampleLoss | None
) -> Reading:
    """From inputs, outputs with their graph, and targets. `loss` is the training loss, if known."""
    inputs, whole, targets = batch
    producer = _source(scores(whole).grad_fn, _RESHAPES)
    consumers: list[Node] = []
    if loss is not None:
        # Cut off, so that the model's own operations are not taken for those of the loss.
        cut = map_tensors(lambda t: t.detach().requires_grad_(t.is_floating_point()).clone(), whole)
        consumers = list(graph_nodes(loss(cut, targets)))
    as_logit = any(node.name().startswith(_READ_LOGITS) for node in consumers)
    if any(map(_takes_a_probability, consumers)):
        return Reading(0.5)
    low, high = _reach(model, inputs)
    sigmoid = producer is not None and producer.name().startswith("Sigmoid")
    if sigmoid or (low >= -_ROUNDING and max(low, _ROUNDING) < high <= 1 + _ROUNDING):
        return Reading(0.5, _TWO_SIGMOIDS * as_logit)
    distance = any(node.name().startswith(_DISTANCES) for node in consumers)
    if distance and not as_logit and set(targets.flatten().tolist()) <= {0, 1}:
        return Reading(0.0, _FITTED_TO_LABELS)
    one_sided = low < high and not low < 0 < high
    return Reading(0.0, _ONE_SIDED * (one_sided and not as_logit), settled=as_logit)


def _takes_a_probability(node: Node) -> bool:
    """Whether this is a cross-entropy of the output itself, and not of its sigmoid or the like."""
    if node.name() != "BinaryCrossEntropyBackward0":
        return False
    source = _source(node.next_functions[0][0], _KEEP_ONE_HALF)
    return source is not None and not source.next_functions


def _source(node: Node | None, skipped: tuple[str, ...]) -> Node | None:
    while node is not None and node.name().startswith(skipped):
        node = node.next_functions[0][0]
    return node


@torch.no_grad()
def _reach(model: nn.Module, inputs: Any) -> tuple[float, float]:
    """The least and the largest output, however far the weights are shaken."""
    weights, found = [p for p in model.parameters() if p.is_floating_point()], []
    for shake in (0, 3, -3, 30, -30):
        with trial_weights(model, weights, shake=shake):
            outputs = scores(call_model(model, map_tensors(torch.clone, inputs))).flatten()
        found += outputs[~outputs.isnan()].tolist()
    return min(found, default=0), max(found, default=0)


@torch.no_grad()
def _fits_as_probability(model: nn.Module, examples: Examples, chunk_size: int) -> bool:
    """Whether the outputs lie about 0 to 1, or nearer to such labels than their sigmoids do."""
    like, rows = like_of(model), examples.drawn_rows(_ROWS)
    parts: list[tuple[Tensor, Tensor]] = []
    with eagerly(), evaluation_mode(model), seeded_globals(0, "reading", device=like.device):
        for chunk in np.array_split(rows, 1 + (len(rows) - 1) // chunk_size):
            inputs, targets = examples.gather(chunk, like)
            parts.append((scores(call_model(model, inputs)).flatten(), targets.flatten()))
    outputs, labels = (torch.cat(own).double() for own in zip(*parts, strict=True))
    nearer = (outputs - labels).square().nanmean() < (outputs.sigmoid() - labels).square().nanmean()
    near, positive = (outputs > -0.25) & (outputs < 1.25), outputs > 0
    # Small logits are near too, but are often negative.
    within = near.double().mean() > 0.95 and positive.double().mean() > 0.75
    disputed = (positive & (outputs <= 0.5)).any()
    return bool((nearer or within) and disputed and (labels >= 0).all())
