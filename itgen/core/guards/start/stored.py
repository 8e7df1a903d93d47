"""Finding what a model has stored beside its weight matrices, and may have learned from rows."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from itgen.core.calling import map_tensors, tensors_in

_PRODUCTS = {"linear", "matmul", "rmatmul", "mm", "mv", "addmm", "einsum", "inner", "tensordot"}
_PRODUCTS |= {"bmm", "dot", "linalg_vecdot", "cosine_similarity", "cdist"}
_LOOKUPS = {"getitem", "embedding", "embedding_bag", "gather", "index_select", "take"}
_BARE = nn.Module()
_MOST_ITEMS = 100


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
        if 0 < len(value) <= _MOST_ITEMS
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
