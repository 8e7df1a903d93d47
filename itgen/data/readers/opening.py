"""From a file, which may be compressed, to its bytes and its text."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, Any

from itgen.data import limits
from itgen.errors import InputError

Opener = Callable[[], IO[bytes]]

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_BLOCK_BYTES = 2**22


def _open_zstandard(path: Path) -> IO[bytes]:
    import pyarrow as pa

    return io.BufferedReader(pa.input_stream(str(path), compression="zstd"))


def _open_member(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        return archive.open(members(archive)[0])


_PACKINGS: dict[bytes, Callable[[Path], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\(\xb5/\xfd": _open_zstandard,
    rb"PK\x03\x04": _open_member,
}


def members(archive: zipfile.ZipFile) -> list[str]:
    """Its files, without those that macOS adds."""
    return [x for x in archive.namelist() if not re.search(r"/$|^__MACOSX/|\.DS_Store$", x)]


def unpacker(start: bytes) -> Callable[[Path], Any] | None:
    """What opens a compressed file that begins with these bytes."""
    return next((open_ for mark, open_ in _PACKINGS.items() if re.match(mark, start)), None)


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        unpack = unpacker(file.read(8))
    return unpack(path) if unpack else path.open("rb")


def open_text(path: Path, name: str, legacy: str | None) -> IO[str]:
    encoding, _ = find_encoding(partial(open_bytes, path), name, legacy)
    return io.TextIOWrapper(open_bytes(path), encoding)


def check_bytes(count: int, name: str) -> None:
    limits.check_limit(count, limits.FILE_BYTES, f"bytes in {name}", "Save a random sample")


def find_encoding(opener: Opener, name: str, legacy: str | None) -> tuple[str, bool]:
    """The file's encoding, and whether its last line has no line end."""
    with opener() as file:
        start = file.read(4096)
    candidates = [encoding for mark, encoding in _BYTE_ORDER_MARKS if start.startswith(mark)][:1]
    if not candidates and start.count(0) > len(start) // 3:
        candidates = ["utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"]
    for encoding in candidates or ["utf-8-sig", *([legacy] if legacy else ["cp1252", "latin-1"])]:
        decoder, last, size = codecs.getincrementaldecoder(encoding)(), "\n", 0
        try:
            with opener() as file:
                while block := file.read(_BLOCK_BYTES):
                    check_bytes(size := size + len(block), f"{name} when unpacked")
                    last = decoder.decode(block)[-64:] or last
        except UnicodeError:
            continue
        shown = start.decode(encoding, "ignore")
        if len(re.findall(r"[\x00-\x08\x0e-\x19]", shown)) > len(shown) // 20 + 2:
            break
        if decoder.getstate()[0] and encoding == "utf-8-sig" and start.isascii():
            continue  # a last letter in a legacy encoding
        if decoder.getstate()[0] or last.endswith("\0" * 64):
            raise InputError(f"{name} is truncated or corrupt at its end: save or copy it again")
        return encoding, not last.endswith(("\n", "\r"))
    raise InputError(
        f"{name} is not a text file{f' in {legacy}' if legacy else ''}, or it is corrupt. Save it "
        "as CSV in UTF-8, xlsx, Parquet or npz, or set data.encoding"
    )
