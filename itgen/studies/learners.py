"""One run of any training function, reduced to its predictions on the supersample."""

import contextlib
import inspect
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from itgen.core.examples import like_of, place
from itgen.core.guards import evaluation_mode
from itgen.errors import InputError, check_integer, collected_warnings, warn
from itgen.studies.workers import isolated
from itgen.theory import Report, xu_raginsky_gap

_CHUNK_ROWS = 1024
_SORTED_SCORES = (
    "The predictor gives scores, and the labels are text, so the scores are read in the order that "
    "begins {}. If they have another, THE GAP AND ITS BOUNDS ARE TOO LOW. Let the predictor give "
    "labels, or pass the targets as the numbers 0, 1, and so on."
)
_OTHER_LABEL = (
    "The predictor gave {!r}, which is none of the targets (such as {}), and always counts as an "
    "error. If it codes the labels in another way, THE GAP AND ITS BOUNDS ARE TOO LOW: let it give "
    "the labels as the targets have them."
)

# `steps`; `predictions` (steps, pairs, slots); `information/<name>` for each step; and as JSON,
# `described` and `warnings`, which older records lack.
Record = dict[str, np.ndarray]


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """A learner part of the way through its training, which `measure_gap` then measures.

    It is used at once, so the model needs no copy.

    Attributes:
        step: the number of steps taken, which must grow from one snapshot to the next.
        predictor: a function, a torch module or an object with `predict`, from a batch of inputs to
            a label for each row, or a score for each class in their sorted order.
        report: the bounds at this step, such as `accountant.report(evaluate=False)`.

    Examples:
        >>> def train(x, y, seed):
        ...     model = nn.Linear(2, 2)
        ...     optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        ...     for step in (1, 2):
        ...         optimizer.zero_grad()
        ...         F.cross_entropy(model(x), y).backward()
        ...         optimizer.step()
        ...         yield itgen.studies.Snapshot(step=step, predictor=model)
        >>> x = torch.randn(200, 2)
        >>> y = (x[:, 0] > 0).long()
        >>> itgen.studies.measure_gap(train, x, y, supersamples=2, splits=4).steps
        2
    """

    step: int
    predictor: Any
    report: Report | None = None


def take(rows: Any, positions: np.ndarray) -> Any:
    """A copy of some rows of an array, a tensor, a sparse matrix, a table or a list."""
    if isinstance(rows, list | tuple):
        return [rows[position] for position in positions]
    return getattr(rows, "iloc", rows)[positions]


def as_array(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        return (values.double() if values.is_floating_point() else values).numpy()
    return np.asarray(values)


def encode_targets(targets: Any) -> tuple[np.ndarray, np.ndarray]:
    """The sorted classes, and each target's position among them."""
    labels = as_array(targets)
    if labels.ndim != 1:
        raise InputError(f"targets must hold one label for each row; got shape {labels.shape}")
    if labels.dtype.kind == "f" and not (labels == np.round(labels)).all():
        raise InputError("targets must be class labels, as the study measures the 0-1 loss")
    try:
        return np.unique(labels, return_inverse=True)
    except TypeError:
        raise InputError(
            "targets mix types, or some are missing; give labels of one type"
        ) from None


def _first_of(classes: np.ndarray) -> str:
    return ", ".join(map(repr, classes.tolist()[:5]))


def _encode_predictions(outputs: np.ndarray, classes: np.ndarray, count: int) -> np.ndarray:
    """Positions in `classes`; one past the last stands for any other label."""
    if outputs.ndim not in (1, 2) or len(outputs) != count:
        raise InputError(
            f"the predictor must give a label or a row of scores for each of {count:,} rows; "
            f"it gave shape {outputs.shape}"
        )
    if outputs.dtype.kind == "f" and np.isnan(outputs).any():
        raise InputError("the predictor gave NaN; training may have diverged")
    numbered = classes.dtype.kind in "biuf"
    if outputs.ndim == 2 and (width := outputs.shape[1]) > 1:
        if width == len(classes):
            if not numbered:
                warn(_SORTED_SCORES.format(_first_of(classes)))
            return outputs.argmax(1)
        if not (numbered and classes[0] >= 0 and classes[-1] < width):
            raise InputError(
                f"the predictor gave {width} scores for {len(classes)} classes; let it give labels"
            )
        outputs = outputs.argmax(1)
    labels, inverse = np.unique(outputs.ravel(), return_inverse=True)
    positions = {label: index for index, label in enumerate(classes.tolist())}
    for label in labels.tolist():
        whole = isinstance(label, int | float) and float(label).is_integer()
        if label not in positions and not (whole if numbered else isinstance(label, str)):
            raise InputError(
                f"the predictor gave {label!r}, which is no label like {classes.tolist()[0]!r}; "
                "let it give labels, or a score for each class"
            )
    if others := [label for label in labels.tolist() if label not in positions]:
        warn(_OTHER_LABEL.format(others[0], _first_of(classes)))
    return np.array([positions.get(label, len(classes)) for label in labels.tolist()])[inverse]


def _predict(predictor: Any, inputs: Any, count: int, classes: np.ndarray) -> np.ndarray:
    call = getattr(predictor, "predict", predictor)
    if not callable(call):
        raise InputError(
            "the training function must return a predictor (a function, a torch module or an "
            f"object with predict), or yield Snapshots; got {type(predictor).__name__}"
        )
    module = predictor if isinstance(predictor, torch.nn.Module) else None
    like = like_of(module) if module is not None and [*module.parameters()] else None
    parts = []
    with torch.no_grad(), contextlib.nullcontext() if module is None else evaluation_mode(module):
        for start in range(0, count, _CHUNK_ROWS):
            positions = np.arange(start, min(count, start + _CHUNK_ROWS))
            rows = take(inputs, positions)
            if like is not None and isinstance(rows, np.ndarray | torch.Tensor):
                rows = place(torch.as_tensor(rows), like)
            parts.append(_encode_predictions(as_array(call(rows)), classes, len(positions)))
    return np.concatenate(parts).astype(np.min_scalar_type(len(classes)))


def _snapshots(trained: Any) -> Iterator[Snapshot]:
    if not isinstance(trained, Iterator):
        yield trained if isinstance(trained, Snapshot) else Snapshot(step=1, predictor=trained)
        return
    for snapshot in trained:
        if not isinstance(snapshot, Snapshot):
            raise InputError(
                f"the training function must yield itgen.studies.Snapshot, not "
                f"{type(snapshot).__name__}"
            )
        yield snapshot


def _figures(report: Report | None, n: int) -> dict[str, float]:
    """The information of each bound in expectation, and the one gap that is not its root."""
    if report is None:
        return {}
    if report.n != n:
        raise InputError(
            f"the report speaks of {report.n:,} rows and the study of {n:,}, so its bounds are not "
            "about this gap; learn a prior on rows outside the study, or leave the report out"
        )
    bounds = {name: bound for name, bound in report.bounds.items() if bound.kind != "certificate"}
    figures = {
        f"information/{k}": b.information for k, b in bounds.items() if b.information is not None
    }
    direct, plain = bounds.get("individual"), bounds.get("per_example")
    if direct and direct.gap and plain and plain.gap and plain.information:
        # The ratio is the same for any evaluated loss; the study's is the 0-1 loss.
        figures["gap/individual"] = direct.gap / plain.gap * xu_raginsky_gap(plain.information, n=n)
    return figures


def _described(report: Report | None) -> Mapping[str, Any]:
    bounds = {} if report is None else report.bounds
    reasons = {} if report is None else report.unavailable
    return {
        "bounds": {k: [b.kind, b.conditions] for k, b in bounds.items() if b.kind != "certificate"},
        "unavailable": {name: why for name, why in reasons.items() if name != "certificate"},
    }


def tally_warnings(warnings: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """From each run's warnings to each warning's runs. Those that differ in a count are one."""
    alike: dict[str, tuple[str, dict[str, None]]] = {}
    for run, texts in warnings.items():
        for text in texts:
            alike.setdefault(re.sub(r"\d[\d,.]*", "", text), (text, {}))[1][run] = None
    return {text: list(runs) for text, runs in alike.values()}


def takes_device(train: Callable[..., Any]) -> bool:
    """Whether `train` has a `device` argument. One with another signature is refused."""
    try:
        signature = inspect.signature(train)
        options = {"device": "cpu"} if "device" in signature.parameters else {}
        partners = {"partners": None} if "partners" in signature.parameters else {}
        signature.bind("inputs", "targets", "seed", **options, **partners)
    except (TypeError, ValueError):
        raise InputError(
            "train must be a function of (inputs, targets, seed), such as "
            "lambda x, y, seed: LogisticRegression().fit(x, y)"
        ) from None
    return bool(options)


def record_run(
    train: Callable[..., Any],
    inputs: Any,
    targets: Any,
    device: str,
    *,
    coins: np.ndarray,
    classes: np.ndarray,
    seed: int,
) -> Record:
    """Train on the member of each pair that its coin chooses, and predict both members.

    Rows 2i and 2i + 1 of `inputs` are pair i. Only a `train` with an argument `partners` sees
    the other members, and it must not learn from them.
    """
    n = len(coins)
    used = 2 * np.arange(n) + coins
    options: dict[str, Any] = {"device": device} if takes_device(train) else {}
    if "partners" in inspect.signature(train).parameters:
        options["partners"] = take(inputs, used ^ 1), take(targets, used ^ 1)
    steps: list[int] = []
    predictions, figures, report = [], [], None
    with isolated(seed, device), collected_warnings() as warnings:
        trained = train(take(inputs, used), take(targets, used), seed, **options)
        for snapshot in _snapshots(trained):
            least = steps[-1] + 1 if steps else 0
            steps.append(check_integer("the next Snapshot's step", snapshot.step, at_least=least))
            predictions.append(_predict(snapshot.predictor, inputs, 2 * n, classes).reshape(n, 2))
            figures.append(_figures(report := snapshot.report, n))
    if not steps:
        raise InputError("the training function yielded no Snapshot")
    warnings += [] if report is None else report.warnings
    names = dict.fromkeys(name for row in figures for name in row)
    return {
        "steps": np.array(steps),
        "predictions": np.stack(predictions),
        "described": np.array(json.dumps(_described(report))),
        "warnings": np.array(json.dumps(warnings)),
        **{name: np.array([row.get(name, np.nan) for row in figures]) for name in names},
    }
