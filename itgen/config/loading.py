"""From YAML files and dotted overrides to a `Config`, and back."""

import codecs
import dataclasses
import difflib
import os
import re
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from itgen.config.schema import Config
from itgen.config.yaml_text import dump_yaml, parse_yaml
from itgen.errors import InputError

FORMAT = 1
MAX_BYTES = 2**20
_STORED_HEADING = "# The settings of this run, written by itgen.\n"


def _leaves(schema: Any, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field[Any]]]:
    for field in dataclasses.fields(schema):
        if dataclasses.is_dataclass(field.type):
            yield from _leaves(field.type, f"{prefix}{field.name}.")
        elif "help" in field.metadata:
            yield prefix + field.name, field


KEYS = dict(_leaves(Config))
_SECTIONS = {f.name: f.type for f in dataclasses.fields(Config) if dataclasses.is_dataclass(f.type)}


def _types(key: str) -> set[Any]:
    hint = KEYS[key].type
    options = typing.get_args(hint) if typing.get_origin(hint) not in (list, dict) else ()
    return {typing.get_origin(option) or option for option in options or [hint]}


def unknown_key(key: str) -> InputError:
    same_ending = [known for known in KEYS if known.endswith("." + key.rpartition(".")[2])]
    nearest = difflib.get_close_matches(key, KEYS, n=1, cutoff=0.8) or same_ending
    nearest = nearest or difflib.get_close_matches(key, KEYS, n=1)
    hint = f"did you mean {nearest[0]}?" if nearest else "`itgen train --help` lists the keys"
    return InputError(f"unknown config key {key!r}; {hint}")


def parse_value(key: str, text: str) -> Any:
    """The value of `--key=text`. Where a key takes text, the text stays as it was typed."""
    types = _types(key) if key in KEYS else set()
    mapping = dict in types and text.startswith("{")
    if str in types and list not in types and text != "null" and not mapping:
        return text
    value = parse_yaml(text, f"--{key}")
    if isinstance(value, dict) and any(":" in str(k) and v is None for k, v in value.items()):
        raise InputError(f"--{key} needs a space after each colon, as in '{{kind: cosine}}'")
    return value


def _coerce(key: str, value: Any) -> Any:
    types = _types(key)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if (
        isinstance(value, str)
        and value == "None"
        and type(None) in types
        and not types & {str, list}
    ):
        raise InputError(f"{key} is the word None; write null for no value")
    if isinstance(value, str) and list in types and re.fullmatch(r"\d+(, ?\d+)+", value):
        raise InputError(f"{key} is a list, which needs brackets: [{value}]")
    if isinstance(value, tuple):
        return list(value)
    if types <= {list, type(None)} and isinstance(value, str | int | float):
        return [value]
    if isinstance(value, float) and value.is_integer() and int in types and float not in types:
        return int(value)
    if types <= {str, type(None)} and not isinstance(value, str | None):
        if isinstance(value, list | dict):
            raise InputError(f"{key} must be text; got {value!r}")
        return str(value)
    if bool in types and isinstance(value, str):
        return {"yes": True, "on": True, "no": False, "off": False}.get(value.lower(), value)
    return value


def _assign(settings: dict[str, Any], key: str, value: Any) -> set[str]:
    """Returns the keys that were set."""
    if key in KEYS:
        settings[key] = _coerce(key, value)
        return {key}
    if key in _SECTIONS:
        if not isinstance(value, Mapping | None):
            raise InputError(f"{key} is a section, which holds keys; got {value!r}")
        items = (value or {}).items()
        return {own for name, item in items for own in _assign(settings, f"{key}.{name}", item)}
    if owner := next((k for k in KEYS if key.startswith(k + ".") and dict in _types(k)), None):
        # One entry of a mapping, as in --sgld.lr.start=0.1
        entries = settings.get(owner)
        entries = entries if isinstance(entries, dict) else {}
        settings[owner] = {**entries, key.removeprefix(owner + "."): value}
        return {owner}
    raise unknown_key(key)


def _read(path: Path) -> Mapping[str, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise InputError(f"the config {path} is larger than {MAX_BYTES:,} bytes")
    except OSError as error:
        raise InputError(f"cannot read the config {path}: {error.strerror}") from None
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")
    content = parse_yaml(text, str(path))
    if not isinstance(content, dict):
        raise InputError(f"the config {path} must hold keys and values, such as `seed: 0`")
    if (version := content.pop("format", FORMAT)) != FORMAT:
        raise InputError(f"the config {path} has format {version!r}; upgrade itgen to read it")
    return content


def load_config(*sources: "str | os.PathLike[str] | Mapping[str, Any] | Config") -> Config:
    """Make a config from the defaults, overridden by each source in turn.

    Args:
        *sources: paths of YAML files, mappings, or other configs. A mapping's keys may be nested or
            dotted.

    Returns:
        The checked config.

    Raises:
        InputError: if a key is unknown, or a value is not allowed.

    Examples:
        >>> itgen.runs.load_config({"sgld.steps": 50, "data": {"name": "breast-cancer"}}).sgld.steps
        50
    """
    settings: dict[str, Any] = {}
    named: set[str] = set()
    for source in sources:
        if isinstance(source, Config):
            for key, value in flatten(source).items():
                _assign(settings, key, value)
            named |= source.named
            continue
        for key, value in (source if isinstance(source, Mapping) else _read(Path(source))).items():
            named |= _assign(settings, str(key), value)
    values = {key: value for key, value in settings.items() if "." not in key}
    for name, section in _SECTIONS.items():
        own = {k.partition(".")[2]: v for k, v in settings.items() if k.startswith(name + ".")}
        values[name] = typing.cast(type, section)(**own)
    return Config(**values, named=frozenset(named))


def flatten(config: Config) -> dict[str, Any]:
    """Every setting, by its dotted key."""
    nested = dataclasses.asdict(config)
    paths = {key: key.partition(".") for key in KEYS}
    return {key: nested[a][b] if b else nested[a] for key, (a, _, b) in paths.items()}


def config_text(config: Config, sections: tuple[str, ...]) -> str:
    """The top-level keys and the named sections, as YAML that `load_config` reads back."""
    nested = dataclasses.asdict(config)
    kept = {key: value for key, value in nested.items() if key in KEYS or key in sections}
    return _STORED_HEADING + dump_yaml({"format": FORMAT, **kept})


def is_stored_config(path: Path) -> bool:
    """Whether `config_text` wrote this file, so that a resume may write it again."""
    with path.open("rb") as file:
        return file.readline().strip() == _STORED_HEADING.strip().encode()
