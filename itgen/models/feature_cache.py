"""Blocks of costly features on disk, named by a hash of all that they depend on.

The cache only saves time. A block that is missing or damaged is computed again, and a folder that
can't be written is done without.
"""

import contextlib
import hashlib
import json
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from itgen._files import write_bytes
from itgen.data.readers.cache import cache_folder

_MOST_BYTES = 4 * 2**30


def cached_block(
    compute: Callable[[np.ndarray], np.ndarray],
    rows: np.ndarray,
    *,
    settings: object,
    shape: tuple[int, ...],
) -> np.ndarray:
    """`compute(rows)`, which is float32, has this `shape`, and depends on `settings` besides."""
    rows = np.ascontiguousarray(rows)
    digest = hashlib.sha256(json.dumps([settings, rows.shape, rows.dtype.str, shape]).encode())
    digest.update(rows.data)
    try:
        path = cache_folder() / "features" / f"{digest.hexdigest()}.block"
    except RuntimeError:  # no home folder
        return compute(rows)
    block = _read(path, shape)
    if block is None:
        block = np.ascontiguousarray(compute(rows), dtype=np.float32)
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_bytes(path, block.data, _checksum(path, block), cache=True)
            _drop_oldest(path.parent)
    return block


def _checksum(path: Path, block: np.ndarray) -> bytes:
    """It covers the name too, so that a whole block under another's name is refused."""
    return zlib.crc32(block.data, zlib.crc32(path.name.encode())).to_bytes(4, "big")


def _read(path: Path, shape: tuple[int, ...]) -> np.ndarray | None:
    block = np.empty(shape, dtype=np.float32)
    try:
        with path.open("rb") as file:
            whole = file.readinto(block.data) == block.nbytes
            if not whole or file.read(5) != _checksum(path, block):
                return None
    except OSError:
        return None
    with contextlib.suppress(OSError):
        path.touch()
    return block


def _drop_oldest(folder: Path) -> None:
    """Every seed splits the rows anew, so without a limit the cache would fill the disk."""
    files = {path: path.stat() for path in folder.glob("*.block")}
    excess = sum(status.st_size for status in files.values()) - _MOST_BYTES
    for path in sorted(files, key=lambda path: files[path].st_mtime_ns):
        if excess <= 0:
            break
        path.unlink(missing_ok=True)
        excess -= files[path].st_size
