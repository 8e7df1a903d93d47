"""Published files: from the user's folder, or by a checked download into the cache."""

import contextlib
import gzip
import hashlib
import http.client
import io
import logging
import os
import tarfile
import urllib.request
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, TypeVar

from itgen._files import write_bytes
from itgen.errors import InputError

_LARGEST = 64 * 2**20  # above every published file, packed or not
_TIMEOUT_SECONDS = 30
_FAILURES = (OSError, EOFError, http.client.HTTPException, tarfile.TarError, zlib.error)

Content = TypeVar("Content")


def cache_folder() -> Path:
    """$ITGEN_CACHE, or else `itgen` in the XDG cache folder. It may not exist yet."""
    if chosen := os.environ.get("ITGEN_CACHE"):
        return Path(chosen).expanduser()
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (base if base.is_absolute() else Path.home() / ".cache") / "itgen"


def published_file(
    name: str, *, sha256: str, subfolder: str, mirrors: Sequence[str], root: str | None
) -> bytes:
    """The unpacked bytes of a published file, whose SHA-256 must be `sha256`.

    The same file goes round in several gzip encodings, so the sum is that of the unpacked bytes.
    With a `root`, nothing is downloaded or written.
    """
    if root is not None:
        return _from_root(Path(root).expanduser(), name, sha256, subfolder)
    path = cache_folder() / subfolder / name
    if (content := _cached(path, sha256)) is not None:
        return content

    def keep(response: IO[bytes]) -> bytes | None:
        if (content := _checked(packed := response.read(_LARGEST), sha256)) is not None:
            _store(path, packed)
        return content

    return _download(name, mirrors, keep)


def published_members(
    archive: str,
    *,
    sums: Mapping[str, str],
    subfolder: str,
    mirrors: Sequence[str],
    root: str | None,
) -> list[bytes]:
    """`published_file` for each name in `sums`, where they come in a `subfolder` of one tar file.

    A `root` may hold the archive itself. No path in an archive is ever written to.
    """

    def unpack(stream: IO[bytes]) -> list[bytes] | None:
        found = {}
        with tarfile.open(fileobj=stream, mode="r|gz") as members:
            for member in members:
                name = member.name.rpartition("/")[2]
                if name in sums and member.isfile() and (file := members.extractfile(member)):
                    found[name] = _checked(file.read(_LARGEST), sums[name])
        return _all([found.get(name) for name in sums])

    if root is not None:
        folder = Path(root).expanduser()
        if os.path.isfile(folder / archive) and not os.path.isdir(folder / subfolder):
            with contextlib.suppress(*_FAILURES), (folder / archive).open("rb") as stream:
                if contents := unpack(stream):
                    return contents
            raise InputError(
                f"{folder / archive} is not the published file: it is unreadable, damaged or "
                "incomplete. Replace it, or remove data.root to download it"
            )
        return [_from_root(folder, name, sha256, subfolder) for name, sha256 in sums.items()]
    folder = cache_folder() / subfolder
    if not (contents := _all([_cached(folder / name, sha256) for name, sha256 in sums.items()])):
        contents = _download(archive, mirrors, unpack)
        for name, content in zip(sums, contents, strict=True):
            _store(folder / name, content)
    return contents


def _all(contents: Sequence[bytes | None]) -> list[bytes] | None:
    whole = [content for content in contents if content is not None]
    return whole if len(whole) == len(contents) else None


def _cached(path: Path, sha256: str) -> bytes | None:
    contents = (_read(copy, sha256) for copy in _copies(path))
    return next((content for content in contents if content is not None), None)


def _download(
    name: str, mirrors: Sequence[str], read: Callable[[IO[bytes]], Content | None]
) -> Content:
    """What `read` makes of the first mirror's file that it accepts."""
    failures = []
    for mirror in mirrors:
        logging.getLogger("itgen").warning("Downloading %s%s", mirror, name)
        try:
            with urllib.request.urlopen(mirror + name, timeout=_TIMEOUT_SECONDS) as response:
                content = read(response)
        except _FAILURES as error:
            failures.append(f"{mirror}{name} ({error})")
            continue
        if content is not None:
            return content
        failures.append(f"{mirror}{name} (wrong SHA-256)")
    raise InputError(
        f"could not download {'; '.join(failures)}. Fetch the set's files another way, and set "
        "data.root to their folder"
    )


def _from_root(root: Path, name: str, sha256: str, subfolder: str) -> bytes:
    found = [*_copies(root / name), *_copies(root / subfolder / name)]
    for copy in found:
        if (content := _read(copy, sha256)) is not None:
            return content
    if found:
        raise InputError(
            f"{found[0]} is not the published {subfolder} file: it is unreadable, damaged or from "
            "another set (wrong SHA-256). Replace it, or remove data.root to download it"
        )
    raise InputError(
        f"data.root: {root} holds no {name}. Name the folder with the {subfolder} files, or "
        "remove data.root to download them"
    )


def _copies(path: Path) -> list[Path]:
    plain = path.name.removesuffix(".gz")
    return [p for p in (path.with_name(plain + ".gz"), path.with_name(plain)) if os.path.isfile(p)]


def _read(path: Path, sha256: str) -> bytes | None:
    try:
        with path.open("rb") as file:
            return _checked(file.read(_LARGEST), sha256)
    except OSError:
        return None


def _checked(content: bytes, sha256: str) -> bytes | None:
    if content.startswith(b"\x1f\x8b"):
        try:
            content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(_LARGEST)
        except (OSError, EOFError, zlib.error):
            return None
    return content if hashlib.sha256(content).hexdigest() == sha256 else None


def _store(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_bytes(path, content, cache=True)
    except OSError as error:
        raise InputError(
            f"cannot write to the cache {path.parent} ({error.strerror}): set ITGEN_CACHE to a "
            "folder that you can write to"
        ) from None
