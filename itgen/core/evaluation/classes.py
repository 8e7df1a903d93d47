"""The classes of a dataset, and how a model's outputs are read as those."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from itgen.core.calling import (
    call_model,
    eagerly,
    map_tensors,
    scores,
)
from itgen.core.claims import Claim, spelled_out
from itgen.core.evaluated_loss import (
    ZERO_ONE,
    EvaluatedLoss,
    NotClassificationError,
    check_two_classes,
    unscored_warnings,
    zero_one,
)
from itgen.core.examples import Examples, like_of
from itgen.core.groups import Grouping
from itgen.core.guards.state import evaluation_mode
from itgen.core.guards.threshold import Reading, read_single_output
from itgen.core.torch_streams import seeded_globals
from itgen.core.training_loss import ExampleLoss
from itgen.errors import InputError

_FEW_ROWS = 256


def read_labels(examples: Examples, rows: np.ndarray, chunk_size: int) -> Tensor:
    """The targets of these rows, shaped (rows, numbers)."""
    with seeded_globals(0, "labels"):
        chunks = np.array_split(rows, 1 + (len(rows) - 1) // chunk_size)
        return torch.cat([examples.gather(chunk)[1] for chunk in chunks]).reshape(len(rows), -1)


def _labelled_rows(examples: Examples, most: int = 5000) -> np.ndarray:
    return np.arange(len(examples)) if examples.in_memory else examples.drawn_rows(most)


def commonest_class_error(
    examples: Examples, chunk_size: int, grouping: Grouping | None = None
) -> float:
    """The error of always predicting the commonest class; of a sample, if rows are read singly."""
    rows = _labelled_rows(examples)
    codes = read_labels(examples, rows, chunk_size).unique(dim=0, return_inverse=True)[1]
    counts = np.bincount(codes.cpu().numpy(), None if grouping is None else grouping.shares()[rows])
    return float(1 - counts.max() / counts.sum())


def fit_claims(
    model: nn.Module, examples: Examples, loss: ExampleLoss | None, claims: Sequence[Claim | str]
) -> tuple[Claim, ...]:
    """The claims, with `recall` and `precision` for each class that the model can predict."""
    if all(isinstance(claim, Claim) for claim in claims):
        return spelled_out(claims, ())
    try:
        errors = fit_zero_one(model, examples, loss)[0]
    except NotClassificationError:
        raise InputError(
            "recall and precision need one tensor of scores, and one class label for each "
            "example; for another task, list itgen.Claim(...) with a condition of your own"
        ) from None
    like = like_of(model)
    with torch.no_grad(), eagerly(), evaluation_mode(model), seeded_globals(0, device=like.device):
        outputs = scores(call_model(model, examples.gather(examples.drawn_rows(2), like)[0]))
    return spelled_out(claims, [str(k) for k in range(max(2, outputs[0].numel()))], errors)


@contextlib.contextmanager
def _with_a_graph(model: nn.Module) -> Iterator[None]:
    """A frozen model records no operations, and so would hide a last sigmoid."""
    weights = [p for p in model.parameters() if p.is_floating_point() and not p.is_inference()]
    thawed = [] if any(p.requires_grad for p in weights) else weights
    try:
        for p in thawed:
            p.requires_grad_(True)
        yield
    finally:
        for p in thawed:
            p.requires_grad_(False)


def _unscored(examples: Examples, width: int) -> tuple[str, ...]:
    try:
        labels = read_labels(examples, _labelled_rows(examples, _FEW_ROWS), _FEW_ROWS)
    except RuntimeError:  # A collate_fn that drops rows is named by a later check.
        return ()
    return tuple(unscored_warnings(float(labels.double().max()), width))


def fit_zero_one(
    model: nn.Module, examples: Examples, loss: ExampleLoss | None
) -> tuple[EvaluatedLoss, Reading]:
    """The 0-1 loss for this model, and how it reads the output. `loss` is the training loss.

    Raises NotClassificationError for another task.
    """
    like = like_of(model)
    with (
        torch.enable_grad(),
        eagerly(),
        evaluation_mode(model),
        seeded_globals(0, "trial", device=like.device),
        _with_a_graph(model),
    ):
        inputs, targets = examples.gather(examples.drawn_rows(8), like)
        whole = call_model(model, map_tensors(torch.clone, inputs))
        outputs = scores(whole)
        zero_one(outputs, targets)
        if outputs.numel() != len(outputs):
            return ZERO_ONE, Reading(unscored=_unscored(examples, outputs.shape[1]))
        # Sorted rows would keep the two apart in every chunk.
        check_two_classes(read_labels(examples, _labelled_rows(examples), 256))
        reading = read_single_output(model, (inputs, whole, targets), loss)
    errors = functools.partial(zero_one, threshold=reading.threshold or 0.0)
    return EvaluatedLoss(errors, low=0, high=1), reading
