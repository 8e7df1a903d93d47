"""Putting the report's files in place, and replacing only what an earlier report wrote."""

import contextlib
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from itgen.errors import InputError
from itgen.report import board
from itgen.runs import folder

MANIFEST = ".report.json"
_OWN_NAME = re.compile(rf"((figures|tables|{board.FOLDER})/)?\w[\w.-]*", re.ASCII)
_ELSEWHERE = "or write the report to another folder with itgen report --out"


def write_files(out: Path, files: Mapping[str, bytes]) -> None:
    """Write all of `files` or, if one is refused or the disk is full, none. Order is kept.

    The manifest lists the SHA-256 of each file written, so a file that someone has edited since
    is theirs, and stays.
    """
    try:
        known = check_replaceable(out, files)
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", ".report-", out) as staging:
            staged = {name: Path(staging, str(number)) for number, name in enumerate(files)}
            for name, content in files.items():
                folder.write_bytes(staged[name], content)
            new = {name: [_digest(content)] for name, content in files.items()}
            # Both versions are ours until the last file is in place, whenever this is cut short.
            both = {name: known.get(name, []) + new.get(name, []) for name in known | new}
            folder.write_json(out / MANIFEST, {"files": both})
            for name, path in staged.items():
                (out / name).parent.mkdir(exist_ok=True)
                path.replace(out / name)
        for name in known.keys() - files.keys():
            if _is_ours(out / name, known[name]):
                (out / name).unlink()
        folder.write_json(out / MANIFEST, {"files": new})
    except OSError as error:
        raise InputError(
            f"cannot write the report to {out}: {error.strerror}; fix that, {_ELSEWHERE}"
        ) from None


def check_replaceable(out: Path, names: Iterable[str]) -> dict[str, list[str]]:
    """Refuse if someone else's file has one of these names; else return the manifest."""
    known = _read_manifest(out / MANIFEST)
    for name in names:
        path = out / name
        if os.path.lexists(path.parent) and not path.parent.is_dir():
            raise InputError(f"{path.parent} is not a folder; move it away, {_ELSEWHERE}")
        if os.path.lexists(path) and not _is_ours(path, known.get(name, [])):
            cause = "was changed after itgen wrote it" if name in known else "is not itgen's"
            raise InputError(f"{path} {cause}, and would be lost; move it away, {_ELSEWHERE}")
    return known


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _is_ours(path: Path, digests: list[str]) -> bool:
    with contextlib.suppress(OSError):
        return path.is_file() and not path.is_symlink() and _digest(path.read_bytes()) in digests
    return False


def _read_manifest(path: Path) -> dict[str, list[str]]:
    if not os.path.lexists(path):
        return {}
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        files = json.loads(path.read_bytes())["files"]
        if all(_OWN_NAME.fullmatch(name) and isinstance(x, list) for name, x in files.items()):
            return files
    raise InputError(
        f"{path} should list the files of an earlier report, but is damaged; remove it and that "
        f"report, {_ELSEWHERE}"
    )
