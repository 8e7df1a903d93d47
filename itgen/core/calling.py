"""Calling a model on a batch, and reaching the tensors in inputs and outputs of any structure."""

import copy
import dataclasses
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from itgen.errors import InputError

_LABEL_KEYS = ("labels", "label")
_PREDICTING = (
    "predict",
    "predict_step",
    "on_predict_start",
    "on_predict_model_eval",
    "on_predict_epoch_start",
    "on_predict_batch_start",
)


class Keywords(dict[str, Any]):
    """Inputs that the model takes as `model(**inputs)`."""


def label_key(batch: Mapping[str, Any]) -> str | None:
    return next((name for name in _LABEL_KEYS if name in batch), None)


def split_batch(batch: Any) -> tuple[Any, Any]:
    """The inputs and targets of a row or batch: a pair, or a dict with `labels`."""
    if isinstance(batch, Mapping):
        if (name := label_key(batch)) is not None:
            return Keywords({k: v for k, v in batch.items() if k not in _LABEL_KEYS}), batch[name]
    elif isinstance(batch, tuple | list) and len(batch) == 2:
        return batch[0], batch[1]
    raise InputError(
        "each item of the dataset, or each batch of a collate_fn, must be a pair (input, target) "
        "or a dict with the key 'labels'"
    )


def call_model(model: Callable[..., Any], inputs: Any) -> Any:
    """The model's outputs, as it returns them."""
    return model(**inputs) if isinstance(inputs, Keywords) else model(inputs)


def scores(outputs: Any) -> Any:
    """The `logits` of outputs that have them, and otherwise the outputs themselves."""
    if isinstance(outputs, Tensor):
        return outputs
    if isinstance(outputs, Mapping):
        return outputs.get("logits", outputs)
    return getattr(outputs, "logits", outputs)


def call_loss(function: Callable[..., Any], outputs: Any, targets: Any) -> Any:
    """A user's loss gets the whole outputs, or their `logits` if it takes only a tensor."""
    try:
        return function(outputs, targets)
    except (TypeError, AttributeError, KeyError):
        if scores(outputs) is outputs:
            raise
        return function(scores(outputs), targets)


def is_users(method: Any) -> bool:
    """Whether a hook or a step is other than Lightning's default."""
    home = getattr(method, "__module__", None) or ""
    return not home.startswith(("pytorch_lightning.core.", "lightning.pytorch.core."))


def own_ways_to_predict(module: Any) -> list[str]:
    """The user's methods and hooks by which a module may predict otherwise than by `forward`."""
    module = getattr(module, "_orig_mod", module)  # if it is compiled
    found = (name for name in _PREDICTING if callable(getattr(type(module), name, None)))
    return [name for name in found if is_users(getattr(module, name))]


def own_way_notes(module: Any) -> list[str]:
    own = own_ways_to_predict(module)
    note = (
        f"The module has its own {', '.join(own)}. The certificate is about forward, or about the "
        "loss that you gave, and covers other ways to predict only if they give the same."
    )
    return [note] * bool(own)


def eagerly() -> AbstractContextManager[Any]:
    """Run compiled modules as plain Python, where hooks and `vmap` can follow them."""
    # Nothing can be compiled before torch has imported its compiler, which is slow to import.
    compiler = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if compiler else nullcontext()


def fields(value: Any) -> dict[Any, Any] | None:
    """The parts of a mapping, list, tuple or dataclass, by key; None for anything else."""
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def with_fields(value: Any, parts: dict[Any, Any]) -> Any:
    """A container of the type of `value` that holds `parts`."""
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(list(parts.values()))
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return parts
    result = copy.copy(value)
    assign = operator.setitem if isinstance(value, Mapping) else object.__setattr__
    for key, part in parts.items():
        assign(result, key, part)
    return result


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to all that is no container. A list of texts or numbers is one leaf."""
    parts = None if isinstance(value, Tensor) or _is_column(value) else fields(value)
    if parts is None:
        return function(value)
    return with_fields(value, {key: map_leaves(function, part) for key, part in parts.items()})


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Apply `function` to each tensor in `value`. Types and other fields stay as they are."""
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, value)


def leaves(value: Any) -> list[Any]:
    parts = None if isinstance(value, Tensor) or _is_column(value) else fields(value)
    return [value] if parts is None else [x for part in parts.values() for x in leaves(part)]


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def with_tensors(value: Any, tensors: Any) -> Any:
    """`value` with its tensors replaced, in the order of `tensors_in`."""
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), value)


def _is_column(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(
        isinstance(item, str | bytes | int | float | None) for item in value
    )


def runs_over(leaf: Any, count: int) -> bool:
    """Whether a leaf has one entry for each of `count` examples."""
    if isinstance(leaf, Tensor | np.ndarray):
        return leaf.shape[:1] == (count,)
    return isinstance(leaf, list | tuple) and len(leaf) == count


def can_vectorize(batch: Any, count: int) -> bool:
    """Whether the tensors in `batch`, and nothing else in it, run over the examples."""
    return all(isinstance(leaf, Tensor) == runs_over(leaf, count) for leaf in leaves(batch))


def count_examples(targets: Any) -> int:
    """The size of a batch, from its targets."""
    sized = tensors_in(targets) or [x for x in leaves(targets) if hasattr(x, "__len__")]
    if not sized or getattr(sized[0], "ndim", 1) == 0:
        raise InputError("the targets of a batch must have one entry for each example")
    return len(sized[0])


def take_rows(batch: Any, rows: slice, count: int) -> Any:
    """Those rows of a batch of `count` examples. What they all share is kept whole."""
    return map_leaves(lambda leaf: leaf[rows] if runs_over(leaf, count) else leaf, batch)


def one_by_one(batch: Any, count: int) -> Iterator[Any]:
    """Each of the `count` examples of `batch`, as a batch of one."""
    return (take_rows(batch, slice(i, i + 1), count) for i in range(count))
