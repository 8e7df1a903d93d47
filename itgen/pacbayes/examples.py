"""The caller's rows, checked against a model: their labels, and whether its prior saw them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from itgen.data import Rows
from itgen.errors import InputError
from itgen.pacbayes.posteriors.sign.network import SignNetwork, as_ids, as_inputs

Data = Rows | tuple[Any, Any] | tuple[Any, Any, Any]


@dataclass(frozen=True, eq=False)
class Examples:
    """Features, positions in the model's classes (−1 is always an error), and ids if known."""

    features: Tensor
    targets: Tensor
    ids: np.ndarray | None

    def __len__(self) -> int:
        return len(self.targets)


def unpack(model: SignNetwork, rows: Data) -> tuple[Tensor, np.ndarray, np.ndarray | None]:
    """The inputs, targets and ids of `Rows`, (inputs, labels) or (inputs, labels, ids)."""
    inputs: Any
    ids: np.ndarray | None
    if isinstance(rows, Rows):
        inputs, targets, ids = rows.inputs, np.asarray(rows.targets), as_ids(rows.ids)
        if targets.ndim != 1 or not np.isin(targets, range(-1, len(model.classes))).all():
            raise InputError(
                f"the targets of Rows must be positions among the model's {len(model.classes)} "
                "classes, or -1"
            )
    elif isinstance(rows, tuple | list) and len(rows) in (2, 3):
        inputs, targets = rows[0], _positions(rows[1], model.classes)
        ids = as_ids(rows[2]) if len(rows) == 3 else None
    else:
        raise InputError("rows must be (inputs, labels), (inputs, labels, ids) or itgen.data.Rows")
    inputs = as_inputs(inputs)
    counts = [len(part) for part in (inputs, targets, ids) if part is not None]
    if len(set(counts)) > 1 or counts[0] == 0:
        raise InputError(
            f"inputs, labels and any ids must have one length, at least 1; got {counts}"
        )
    if ids is not None and len(np.unique(ids)) < len(ids):
        raise InputError("an id occurs twice: a row that is repeated is no independent example")
    return inputs, targets.astype(np.int64), ids


def embed_examples(model: SignNetwork, rows: Data) -> Examples:
    inputs, targets, ids = unpack(model, rows)
    return Examples(model.embed(inputs), torch.from_numpy(targets).to(model.device), ids)


def check_unseen(model: SignNetwork, ids: np.ndarray | None) -> None:
    """Refuse rows that the prior or the feature map saw, or may have seen."""
    if not model.seen.size:
        return
    if ids is None:
        raise InputError(
            "the prior was learned, so the certified rows need ids to show that it never saw "
            "them: pass the rows that learn_prior returned, or (inputs, labels, ids)"
        )
    if count := int(np.isin(ids, model.seen).sum()):
        raise InputError(
            f"the prior or the feature map saw {count:,} of these {len(ids):,} rows, so they "
            "can't be certified: pass only rows that neither saw"
        )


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
