"""The caller's rows, checked against a model, and its errors and predictions on them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from itgen.core.groups import Grouping
from itgen.core.streams import stream
from itgen.core.training_loss import relative_weights
from itgen.data import Rows
from itgen.data.frames import check_column_order, columns_of, forgotten_groups, index_of, misaligned
from itgen.errors import InputError
from itgen.pacbayes.posteriors.base import Embedded, Errors, Posterior, as_ids
from itgen.pacbayes.records import Inputs, is_augmented, is_dataset, read_dataset

Data = Rows | tuple[Any, Any] | tuple[Any, Any, Any] | Dataset[Any]


def unpack(model: Posterior, rows: Data) -> tuple[Inputs, np.ndarray, np.ndarray | None]:
    """The inputs, targets and ids of `Rows`, a dataset, (inputs, labels) or those with ids."""
    inputs: Any
    ids: np.ndarray | None
    if isinstance(rows, Rows):
        inputs, targets, ids = rows.inputs, np.asarray(rows.targets), as_ids(rows.ids)
        if targets.ndim != 1 or not np.isin(targets, range(-1, len(model.classes))).all():
            raise InputError(
                f"the targets of Rows must be positions among the model's {len(model.classes)} "
                "classes, or -1"
            )
    elif is_dataset(rows):
        inputs, labels = read_dataset(rows, model.collate_fn)
        targets, ids = _positions(labels, model.classes), None
    elif isinstance(rows, tuple | list) and len(rows) in (2, 3):
        inputs, targets = rows[0], _positions(rows[1], model.classes)
        ids = as_ids(rows[2]) if len(rows) == 3 else None
    else:
        raise InputError(
            "rows must be (inputs, labels), (inputs, labels, ids), a dataset or itgen.data.Rows"
        )
    if (names := columns_of(inputs)) is not None:
        model.origin.columns = model.origin.columns or {
            name if type(name) is int else str(name): k for k, name in enumerate(names)
        }
        check_column_order(model.origin.columns, inputs)
    inputs = model.read(inputs)
    counts = [len(part) for part in (inputs, targets, ids) if part is not None]
    if len(set(counts)) > 1 or counts[0] == 0:
        raise InputError(
            f"inputs, labels and any ids must have one length, at least 1; got {counts}"
        )
    if ids is not None and len(np.unique(ids)) < len(ids):
        raise InputError("an id occurs twice: a row that is repeated is no independent example")
    return inputs, targets.astype(np.int64), ids


def index_warnings(rows: Data, groups: Any) -> list[str]:
    """What pandas indices tell: of parts in different orders, or of groups that were not named."""
    if is_dataset(rows) or not isinstance(rows, tuple | list):
        return []
    parts = dict(zip(("the labels", "the ids"), rows[1:], strict=False)) | {"groups": groups}
    found = misaligned(rows[0], {name: index_of(part) for name, part in parts.items()})
    return found + (forgotten_groups(rows[0], in_columns=True) if groups is None else [])


def note_augmentation(model: Posterior, rows: Data) -> None:
    model.origin.augmented |= is_dataset(rows) and is_augmented(rows, model.collate_fn)


def grouping_of(rows: Data, count: int, groups: Any = None) -> Grouping | None:
    """That of `groups`, or else the one that `Rows` bring along."""
    own = rows.groups if isinstance(rows, Rows) else None
    if own is not None and groups is not None:
        raise InputError("these rows know their groups already; leave groups out")
    return Grouping.of(own if groups is None else groups, count)


def embed_rows(model: Posterior, rows: Data, groups: Any = None) -> Embedded:
    inputs, targets, _ = unpack(model, rows)
    grouping = grouping_of(rows, len(targets), groups)
    return Embedded(model.embed(inputs), torch.from_numpy(targets).to(model.device), grouping)


def training_weights(
    model: Posterior, targets: np.ndarray, grouping: Grouping | None, class_weights: Any
) -> np.ndarray | None:
    """What each row's loss is multiplied by, such that an example weighs 1 on average."""
    weights = None if grouping is None else grouping.shares()
    if class_weights is None:
        return weights
    by_class = np.array(relative_weights(class_weights))
    if len(by_class) != len(model.classes):
        raise InputError(f"class_weights needs one weight for each of {len(model.classes)} classes")
    weights = by_class[targets.clip(min=0)] * (1 if weights is None else weights)
    return weights * len(targets if grouping is None else grouping) / weights.sum()


def evaluate(
    model: Posterior, rows: Data, *, draws: int | None = None, seed: int = 0, groups: Any = None
) -> Errors:
    """Measure a posterior's errors. Under `torch.distributed`, call it on every rank.

    Args:
        model: a `SignNetwork` or a `GaussianNetwork`.
        rows: (inputs, labels), a dataset, or `itgen.data.Rows`.
        draws: networks for each row, if the posterior is sampled; by default from the sizes.
        seed: the seed of the draws.
        groups: each row's group. Each group then counts the same.

    Returns:
        The Gibbs error, and the error of the vote.

    Examples:
        >>> x = torch.randn(200, 2)
        >>> y = (x[:, 0] > 0).long()
        >>> errors = itgen.pacbayes.evaluate(itgen.pacbayes.SignNetwork(2), (x, y))
        >>> round(errors.gibbs, 2)  # An untrained linear posterior guesses.
        0.5
    """
    return model.measure(embed_rows(model, rows, groups), draws=draws, key=(seed, "evaluate"))


def predict(
    model: Posterior, inputs: Any, *, vote: bool = False, seed: int | None = None
) -> np.ndarray:
    """Predict with a network drawn afresh for each row, which is what `certificate` speaks of.

    Args:
        model: a `SignNetwork` or a `GaussianNetwork`.
        inputs: the rows, in the form that the model was trained on. Columns are read by position.
        vote: give the most probable label instead. A sampled posterior polls 101 networks a row.
        seed: the seed of the draws; None draws afresh. Reusing one for many short calls would make
            the draws a fixed classifier, which is not certified.

    Returns:
        One of the model's `classes` for each row.

    Examples:
        >>> x = torch.randn(200, 2)
        >>> y = (x[:, 0] > 0).long()
        >>> model = itgen.pacbayes.SignNetwork(2)
        >>> learner = itgen.pacbayes.Learner(model, (x, y)).fit(3)
        >>> itgen.pacbayes.predict(model, [[2.0, 0.0], [-2.0, 0.0]], vote=True)
        array([1, 0])
    """
    check_column_order(model.origin.columns, inputs)
    generator = np.random.default_rng() if seed is None else stream(seed, "predict")
    positions = model.classify(model.embed(inputs), vote=vote, generator=generator)
    mixed = len(set(map(type, model.classes))) > 1
    return np.array(model.classes, object if mixed else None)[positions.cpu().numpy()]


def _positions(labels: Any, classes: tuple[Any, ...]) -> np.ndarray:
    if isinstance(labels, Tensor):
        labels = labels.detach().cpu()
    array = np.asarray(labels, dtype=object if isinstance(labels, list | tuple) else None)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1:
        raise InputError(f"labels must be shaped (rows,); got {array.shape}")
    position = {label: k for k, label in enumerate(classes)}
    try:
        return np.array([position[label] for label in array.tolist()], np.int64)
    except (KeyError, TypeError) as error:
        shown = ", ".join(map(repr, classes[:10])) + ", …" * (len(classes) > 10)
        raise InputError(
            f"the label {error.args[0]!r} is none of the model's classes ({shown}): list the "
            "labels when you build it, as in classes=(-1, 1) or classes=('no', 'yes')"
        ) from None
