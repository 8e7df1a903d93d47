"""Embeddings on disk, each under a hash of its row, so that every split reuses them.

The store only saves time. A damaged entry or file is computed again, and a folder that can't be
written is done without. SQLite keeps it whole through a kill, and among several writers.
"""

import contextlib
import hashlib
import json
import sqlite3
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from itgen.data.readers.cache import cache_folder

_WAIT_SECONDS = 30
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class EmbeddingStore:
    """The embeddings that depend on `settings`. Close it after use."""

    def __init__(self, settings: object) -> None:
        self._name = hashlib.sha256(json.dumps(settings).encode()).hexdigest()
        self._database: sqlite3.Connection | None = None
        with contextlib.suppress(OSError, RuntimeError):  # RuntimeError: no home folder
            self._path = cache_folder() / "embeddings" / f"{self._name}.sqlite"
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._connect()

    def get(self, key: bytes) -> NDArray[np.float32] | None:
        try:
            query = "SELECT vector, checksum FROM embeddings WHERE key = ?"
            found = self._database and self._database.execute(query, [key]).fetchone()
        except sqlite3.Error as error:
            self._give_up(error)
            return None
        if not found or not isinstance(found[0], bytes) or found[1] != self._sum(key, found[0]):
            return None
        return np.frombuffer(found[0], "<f4")

    def put(self, vectors: Mapping[bytes, NDArray[np.float32]]) -> None:
        if self._database is None:
            return
        raw = {key: vector.astype("<f4").tobytes() for key, vector in vectors.items()}
        entries = [(key, content, self._sum(key, content)) for key, content in raw.items()]
        try:
            with self._database:
                self._database.executemany("REPLACE INTO embeddings VALUES (?, ?, ?)", entries)
        except sqlite3.Error as error:
            self._give_up(error)

    def clear(self) -> None:
        try:
            if self._database is not None:
                with self._database:
                    self._database.execute("DELETE FROM embeddings")
        except sqlite3.Error:
            self.close()

    def close(self) -> None:
        if self._database is not None:
            self._database.close()
            self._database = None

    def _connect(self, *, again: bool = False) -> None:
        try:
            self._database = _open(self._path)
        except sqlite3.Error as error:
            if not again:
                self._give_up(error)

    def _give_up(self, error: sqlite3.Error) -> None:
        """Start a damaged file anew. After any other error, what can be read still serves."""
        if getattr(error, "sqlite_errorcode", 0) & 0xFF in _DAMAGED:
            self.close()
            with contextlib.suppress(OSError):
                self._path.unlink(missing_ok=True)
                self._connect(again=True)

    def _sum(self, key: bytes, content: bytes) -> int:
        """It covers the names too, so that a whole entry in another's place is refused."""
        return zlib.crc32(content, zlib.crc32(self._name.encode() + key))


def _open(path: Path) -> sqlite3.Connection:
    database = sqlite3.connect(path, timeout=_WAIT_SECONDS)
    try:
        database.executescript(
            "PRAGMA synchronous = OFF; PRAGMA page_size = 16384; CREATE TABLE IF NOT EXISTS "
            "embeddings (key BLOB PRIMARY KEY, vector BLOB, checksum INTEGER)"
        )
    except sqlite3.Error:
        database.close()
        raise
    return database
