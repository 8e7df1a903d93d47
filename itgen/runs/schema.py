"""Reading stored JSON into dataclasses, with every value checked against its annotation."""

import dataclasses
import functools
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

from itgen.errors import InputError, check_choice, check_integer, check_number

T = TypeVar("T")
_hints = functools.cache(typing.get_type_hints)


def parse(schema: type[T], content: Any, path: Path) -> T:
    """`content`, which came from `path`. Keys that the schema does not know are passed over."""
    try:
        return _parse(schema, content, "its content")
    except InputError as error:
        raise damaged(path, error) from None


def damaged(path: Path, cause: object) -> InputError:
    return InputError(
        f"{path} is damaged, or is from a newer itgen ({cause}); restore it, or write it again "
        "with --resume"
    )


def _parse(hint: Any, value: Any, name: str) -> Any:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is types.UnionType:
        return None if value is None else _parse(parts[0], value, name)
    if origin is Literal:
        check_choice(name, value, parts)
        return value
    if hint in (int, float):
        return check_integer(name, value, at_least=0) if hint is int else check_number(name, value)
    nested = isinstance(hint, type) and dataclasses.is_dataclass(hint)
    stored_as = dict if nested or origin is Mapping else list if origin is tuple else hint
    if hint is not Any and not isinstance(value, stored_as):
        raise InputError(f"{name} is no {stored_as.__name__}")
    if origin is tuple:
        return tuple(_parse(parts[0], item, f"an entry of {name}") for item in value)
    if origin is Mapping:
        return {key: _parse(parts[1], item, key) for key, item in value.items()}
    if not nested:
        return value
    for field in dataclasses.fields(hint):
        if field.name not in value and field.default is field.default_factory:
            raise InputError(f"it lacks {field.name!r}")
    return hint(**{k: _parse(x, value[k], k) for k, x in _hints(hint).items() if k in value})
