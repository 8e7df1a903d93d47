"""A study's folder: what it was started with, and each run as soon as it has finished."""

import contextlib
import json
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from itgen.config.loading import flatten
from itgen.config.schema import Config
from itgen.errors import InputError
from itgen.runs import folder

STUDY, RUNS, FAILURES = "study.json", "runs", "failures.txt"


def _check_unchanged(
    path: Path, stored: Mapping[str, Any], settings: Mapping[str, Any], may_grow: Collection[str]
) -> None:
    if stored.get("study") != settings["study"]:
        raise InputError(f"{path} holds a {stored.get('study')} study; choose another --out")
    # A key that is newer than the study had its default there.
    defaults = flatten(Config())
    for key in dict.fromkeys([*settings, *stored]):
        old, new = stored.get(key, defaults.get(key)), settings.get(key)
        grown = key in may_grow and isinstance(old, int) and isinstance(new, int) and new > old
        if key == "format" or new == old or grown:
            continue
        change = "on other data" if key == "data" else f"with {key}={old!r}, not {new!r}"
        raise InputError(
            f"cannot resume: the study in {path} was started {change}. Give it what it began "
            "with, or start a new one in another --out"
        )


@contextlib.contextmanager
def open_study(
    path: Path,
    settings: Mapping[str, Any],
    *,
    resume: bool,
    may_grow: Collection[str] = (),
    check: Callable[[], None] | None = None,
) -> Iterator[None]:
    """Hold the folder for a study with these settings, and refuse to mix it with another.

    Args:
        settings: plain values; `study` names the kind of study, and `data` is a fingerprint.
        may_grow: counts that a resume may raise.
        check: a further test of a resume, made before anything is written.
    """
    try:
        settings = json.loads(json.dumps(settings, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"a study's settings must be plain values that JSON holds: {error}"
        ) from None
    with folder.claim(path, resume=resume):
        if (path / STUDY).is_file():
            _check_unchanged(path, folder.read_json(path / STUDY), settings, may_grow)
            if check is not None:
                check()
        elif names := folder.contents(path):
            raise InputError(
                f"{path} holds {names[0]} but no study to resume; choose another --out"
            )
        folder.write_json(path / STUDY, settings)
        (path / RUNS).mkdir(exist_ok=True)
        yield


def write_failures(path: Path, tracebacks: Mapping[str, str]) -> None:
    """The tracebacks of the latest attempt. The file goes once no run fails any more."""
    if tracebacks:
        text = "\n".join(f"== {name} ==\n{trace}" for name, trace in tracebacks.items())
        folder.write_bytes(path / FAILURES, text.encode(errors="replace"))
    else:
        (path / FAILURES).unlink(missing_ok=True)
