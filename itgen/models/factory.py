"""A user's own network, named in the config as `module:function`."""

import functools
import importlib
import inspect
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from itgen.core import provenance
from itgen.core.examples import like_of
from itgen.errors import InputError
from itgen.models.copying import independent_copy


def call_factory(factory: str, input_shape: tuple[int, ...], classes: int) -> nn.Module:
    """Import `module:function` and call it. Errors in the user's code keep their traceback."""
    module_name, _, function_name = factory.partition(":")
    with _current_folder_on_path():
        try:
            module = importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            raise InputError(
                f"model.factory is {factory!r}, but there is no module {error.name!r}; install "
                "it, or run from the folder that holds it"
            ) from error
        try:
            function = functools.reduce(getattr, function_name.split("."), module)
        except AttributeError as error:
            raise InputError(
                f"model.factory is {factory!r}, but {module!r} has no {function_name!r}; "
                "name a function that it defines"
            ) from error
        if not callable(function) or not _accepts(function, input_shape, classes):
            raise InputError(
                f"model.factory {factory!r} must be a function that can be called as "
                f"{function_name}(input_shape, classes)"
            )
        network = function(input_shape, classes)
    if not isinstance(network, nn.Module):
        raise InputError(
            f"model.factory {factory!r} must return a torch.nn.Module; "
            f"it returned {type(network).__name__}"
        )
    _check_fit(factory, network, input_shape, classes)
    # A factory may return the same layers at every call, and one run must not train another's.
    own = independent_copy(network)
    if provenance.was_trained(list(network.parameters())):
        provenance.mark_trained(own.parameters())
    return own


def _check_fit(factory: str, network: nn.Module, shape: tuple[int, ...], classes: int) -> None:
    """One pass on zeros, which also gives lazy layers their weights."""
    wanted = f"model.factory {factory!r} must map rows shaped {shape} to {classes} logits each"
    if next(network.parameters(), None) is None:
        raise InputError(f"model.factory {factory!r} returned a network with no weights to train")
    like, modes = like_of(network), {module: module.training for module in network.modules()}
    try:
        with torch.no_grad():
            outputs = network.eval()(torch.zeros(2, *shape, dtype=like.dtype, device=like.device))
    except (RuntimeError, ValueError, IndexError) as error:
        raise InputError(f"{wanted}, but fails on them: {error}") from error
    finally:
        for module, training in modes.items():
            module.training = training
    found = tuple(outputs.shape) if isinstance(outputs, torch.Tensor) else type(outputs).__name__
    if found != (2, classes):
        raise InputError(f"{wanted}, but for two rows it gave {found}")


def _accepts(function: object, *arguments: object) -> bool:
    try:
        inspect.signature(function).bind(*arguments)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return False
    return True


@contextmanager
def _current_folder_on_path() -> Iterator[None]:
    """Search the current folder first, as `python -m itgen` does and a console script does not."""
    folder = os.getcwd()
    sys.path.insert(0, folder)
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(folder)
