"""Noticing features that were learned from the rows, whatever reads them afterwards."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from itgen.core.calling import map_tensors, tensors_in

_RIVALS = 12
_SIGNIFICANT = 4.0  # standard errors
_MOST_COLUMNS, _MOST_OPERATIONS = 100, 2e9
_PRODUCTS = {"linear", "matmul", "rmatmul", "mm", "mv", "addmm", "einsum", "inner", "tensordot"}
_PRODUCTS |= {"bmm", "dot", "linalg_vecdot", "cosine_similarity", "cdist"}
_LOOKUPS = {"getitem", "embedding", "embedding_bag", "gather", "index_select", "take"}
_BARE = nn.Module()
_FAR_OUT = 5  # times the rows' median distance from the middle


class ReadParameters(TorchFunctionMode):
    """Also finds those of a layer that is kept in a plain list or a closure."""

    def __init__(self) -> None:
        super().__init__()
        self.parameters: list[nn.Parameter] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # To ask a weight for its device or its dtype is not to read it.
        given = args[:1] if func in (Tensor.to, Tensor.type_as) else (args, kwargs)
        if tensors_in(result):
            self.parameters += [t for t in tensors_in(given) if isinstance(t, nn.Parameter)]
        return result


def telling_rows(n: int, weights: int, *, at_least: int) -> int:
    """How many of n rows show that so many weights were fitted to them.

    Few weights hold little of each row, so they need many rows, and those are then quick to run.
    """
    return min(n, max(at_least, 400 * n // max(1, weights)))


def target_columns(targets: Tensor) -> np.ndarray | None:
    """Centred columns to regress on: one for each class, or the numbers themselves."""
    values = targets.detach().cpu().double().reshape(len(targets), -1).numpy()
    if values.shape[1] == 1 and not targets.is_floating_point():
        classes, counts = np.unique(values, return_counts=True)
        values = (values == classes[np.argsort(-counts)[:_MOST_COLUMNS]]).astype(float)
    if values.shape[1] > _MOST_COLUMNS:
        return None
    centred = _centred(values)
    return centred if centred.std(0).any() else None


def _centred(table: np.ndarray) -> np.ndarray:
    """An entry that is not finite counts as its column's mean, and far rows are drawn in.

    Otherwise a few rows with a code such as -9999 would drown all the others.
    """
    finite = np.isfinite(table)
    few = np.ma.masked_invalid(table[:: max(1, len(table) // 64)])  # enough for a rough middle
    table = np.where(finite, table - np.ma.median(few, 0).filled(0), 0)
    if (distances := np.linalg.norm(table, axis=1)).any():
        limit = _FAR_OUT * np.median(distances[distances > 0])
        table *= limit / np.maximum(limit, distances)[:, None]
    means = np.where(finite, table, 0).sum(0) / np.maximum(1, finite.sum(0))
    return np.where(finite, table - means, 0)


def stored_tensors(model: nn.Module) -> list[tuple[nn.Module, str, Tensor]]:
    """Buffers and tensor attributes that may have been computed from rows, with their places."""
    return [
        (module, name, tensor)
        for module in model.modules()
        for name, tensor in (*module.named_buffers(recurse=False), *vars(module).items())
        if _may_hold_numbers(tensor) and not name.startswith("running_")
    ]


def shuffled(tensor: Tensor) -> Tensor:
    return tensor.flatten()[torch.randperm(tensor.numel())].view_as(tensor)


class _Coefficients(TorchFunctionMode):
    """The memory of tensors that are used as learned ones are, and not as a shift or a scale."""

    def __init__(self) -> None:
        super().__init__()
        self.places: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, used = getattr(func, "__name__", "").strip("_"), []
        given = [t for t in tensors_in((args, kwargs)) if type(t) in (Tensor, nn.Parameter)]
        given = [t for t in given if t.layout == torch.strided and not t.is_nested]
        if name in _PRODUCTS:
            used = given[:2] if name == "linear" else given  # The third is a bias.
        elif name in _LOOKUPS and len(given) > 1:
            used = given
        elif name in ("mul", "rmul"):
            vectors = [t for t in given if t.is_floating_point() and t.squeeze().ndim == 1]
            used = [t for t in vectors if (t < 0).any()]
        self.places |= {t.data_ptr() for t in used}
        return func(*args, **(kwargs or {}))


def own_vectors(model: nn.Module) -> list[Tensor]:
    """Parameters of at most one dimension, other than the biases and scales of torch's layers."""
    return [
        p
        for module in model.modules()
        if isinstance(module, nn.ParameterList | nn.ParameterDict) or not _is_torchs(module)
        for p in module.parameters(recurse=False)
        if p.squeeze().ndim <= 1 and p.is_floating_point()
    ]


def _is_torchs(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn")


def _stored_collections(model: nn.Module) -> list[tuple[nn.Module, str, Any]]:
    """Plain lists, tuples and dicts of tensors among the attributes, with their places."""
    return [
        (module, name, value)
        for module in model.modules()
        for name, value in vars(module).items()
        if type(value) in (list, tuple, dict) and name not in vars(_BARE) and not _is_torchs(module)
        if 0 < len(value) <= _MOST_COLUMNS
        if all(map(_may_hold_numbers, value.values() if isinstance(value, dict) else value))
    ]


def _may_hold_numbers(tensor: Any) -> bool:
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided
    return is_plain and tensor.is_floating_point() and tensor.numel() > 1


@contextmanager
def copied_tables(model: nn.Module, run: Callable[[], object]) -> Iterator[list[Tensor]]:
    """Inside this block the model's stored matrices, such as class means, may be overwritten.

    Masks and vectors of scales are left out, since a model may break if they are shuffled. A
    vector counts if `run` uses it as coefficients or looks values up in it.
    """
    stored, used = stored_tensors(model) + _stored_collections(model), _Coefficients()
    vectors = [p for p in own_vectors(model) if p.ndim == 1 and len(p) > 1]
    if vectors or any(t.squeeze().ndim == 1 for *_, value in stored for t in tensors_in(value)):
        with used:
            run()
    tables = [p.data for p in vectors if p.data_ptr() in used.places]

    def is_table(tensor: Tensor) -> bool:
        if tensor.squeeze().ndim == 1:
            return tensor.data_ptr() in used.places
        return bool(((tensor > tensor.min()) & (tensor < tensor.max())).any())

    def copied(tensor: Tensor) -> Tensor:
        if not is_table(tensor):
            return tensor
        tables.append(tensor.detach().clone(memory_format=torch.contiguous_format))
        return tables[-1]

    with ExitStack() as restore:
        for table in tables:
            restore.callback(table.copy_, table.clone())
        for module, name, value in stored:
            is_blind = getattr(module, "_reads_no_labels", False)  # A PCA beats a random map too.
            if not is_blind and any(map(is_table, tensors_in(value))):
                restore.callback(setattr, module, name, value)
                setattr(module, name, map_tensors(copied, value))
        yield tables


def features_know(
    features: Callable[[], Tensor],
    weights: Sequence[Tensor],
    tables: Sequence[Tensor],
    columns: np.ndarray,
) -> bool:
    """Whether the features tell the targets, and far better than under random weights.

    Any features tell the targets of an easy task, so the rivals set the standard. It overwrites
    the weights and shuffles the tables, so call it inside `trial_weights` and `copied_tables`.
    """
    own = _left_out_errors(features(), columns)
    rivals, sizes = [columns[: len(own)]], [p.norm() for p in weights]
    while _far_below(own, rivals[-1]):
        if len(rivals) > _RIVALS:
            # In few dimensions one random map is much luckier than another.
            logs = np.array([_log_error(rival) for rival in rivals[1:]])
            return bool(_log_error(own) < logs.min() - logs.std())
        for p, size in zip(weights, sizes, strict=True):
            direction = torch.randn_like(p)
            p.data.copy_(direction * (size / direction.norm()))
        for table in tables:
            table.copy_(shuffled(table))
        rivals.append(_left_out_errors(features(), columns[: len(own)]))
    return False


def _log_error(residuals: np.ndarray) -> float:
    return math.log(np.square(residuals).sum(1).mean() + 1e-9)


def _far_below(own: np.ndarray, rival: np.ndarray) -> bool:
    """Whether these residuals are smaller than the rival's, by more than chance explains."""
    change, level = rival - own, rival + own
    gains = (change * level).sum(1)
    # Gains on a rare class vary widely just because they are real. Had the change nothing to do
    # with the targets, their variance would be this one.
    by_chance = ((change.T @ change) * (level.T @ level)).sum() / len(gains) ** 2
    spread = math.sqrt(min(gains.var(), abs(by_chance)))
    return bool(gains.mean() * math.sqrt(len(gains)) > _SIGNIFICANT * spread)


def _left_out_errors(features: Tensor, columns: np.ndarray) -> np.ndarray:
    """Each row's residuals under a ridge regression on all the others."""
    width = features[0].numel()
    count = min(len(columns), max(512, int(_MOST_OPERATIONS / width**2)))
    centred = _centred(features[:count].reshape(-1, width).double().cpu().numpy())
    columns = columns[:count]
    ridge = np.square(centred).sum() / len(centred) or 1
    if len(centred) <= width:
        inverse = np.linalg.inv(centred @ centred.T + ridge * np.eye(len(centred)))
        return inverse @ columns / np.diag(inverse)[:, None]
    solved = np.linalg.solve(centred.T @ centred + ridge * np.eye(width), centred.T)
    residuals = columns - centred @ (solved @ columns)
    return residuals / (1 - (centred * solved.T).sum(1))[:, None]
