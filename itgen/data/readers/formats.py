"""Which kind of file a path holds, judged by its content, and the refusal of a broken one."""

import contextlib
import os
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from itgen.data import limits
from itgen.data.text import printable
from itgen.errors import InputError


class Format(NamedTuple):
    """A kind of file, and the module beside this one that reads it.

    That module has `read(path, name, hints) -> Grid`, unless the file holds `arrays`. `signature`
    matches the file's first bytes, or "PK" and the names in a zip archive, one on each line.
    """

    name: str
    module: str
    signature: bytes
    suffixes: tuple[str, ...] = ()
    arrays: bool = False


FORMATS = (
    Format("xlsx", "workbook", rb"(?sm)PK\n.*workbook\.xml$", (".xlsx", ".xlsm")),
    Format("npz", "arrays", rb"PK\n(.*\.npy\n)*\Z", (".npz",), arrays=True),
    Format("Parquet", "parquet", rb"PAR1\x15", (".parquet",)),
)
_TEXT = Format("text", "delimited", b"")
_SAVE = "Save the data as CSV, TSV, xlsx, Parquet or npz"
_SAMPLE = "Save a random sample"
_OTHER_FORMATS = {
    b"PK\n": "a zip archive, but no xlsx or npz file",
    b"\xd0\xcf\x11\xe0": "an old (xls) or password-protected workbook",
    b"\x1f\x8b": "compressed with gzip: unpack it first",
    b"\xfd7zXZ": "compressed with xz: unpack it first",
    b"\x93NUMPY": "a single array, where numpy.savez(path, X=inputs, y=labels) is needed",
    b"\x89HDF": "an HDF5 file",
    b"%PDF": "a PDF",
    b"\x80\x04\x95": "a pickle, which could run code when loaded",
    b"\x80\x05\x95": "a pickle, which could run code when loaded",
}


def shown_name(path: Path) -> str:
    return printable(path.name, 120)


def file_format(path: Path) -> Format:
    name = shown_name(path)
    if not os.path.isfile(path):
        cause = "is a folder or a pipe" if os.path.exists(path) else "does not exist"
        raise InputError(
            f"{printable(str(path), 300)} {cause}: give the path of a CSV, TSV, xlsx, Parquet or "
            "npz file"
        )
    expected = next((f.name for f in FORMATS if path.suffix.lower() in f.suffixes), None)
    with refusing_damage(name, expected or "data"):
        start = _start(path, name)
    if not start:
        raise InputError(f"{name} is empty: export it again")
    for candidate in FORMATS:
        if re.match(candidate.signature, start):
            return candidate
    for signature, description in _OTHER_FORMATS.items():
        if start.startswith(signature):
            raise InputError(f"{name} is {description}. {_SAVE}")
    if expected:
        raise InputError(
            f"{name} is not a valid {expected} file: it is corrupt, or has the wrong extension. "
            "Save or copy it again"
        )
    return _TEXT


def _start(path: Path, name: str) -> bytes:
    limits.check_limit(path.stat().st_size, limits.FILE_BYTES, f"bytes in {name}", _SAMPLE)
    with path.open("rb") as file:
        if not (start := file.read(8)).startswith(b"PK\x03\x04"):
            return start.replace(b"PK\n", b"PK ")
    with zipfile.ZipFile(path) as archive:
        unpacked = sum(member.file_size for member in archive.infolist())
        limits.check_limit(unpacked, limits.FILE_BYTES, f"bytes in {name} when unpacked", _SAMPLE)
        return "\n".join(["PK", *archive.namelist(), ""]).encode()


@contextlib.contextmanager
def refusing_damage(name: str, kind: str) -> Iterator[None]:
    """Turn whatever a library raises on a damaged file into one message."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except PermissionError:
        raise InputError(f"{name} cannot be read: close it, or check its permissions") from None
    except Exception as error:  # zip, XML, zlib, Thrift and NumPy errors share no base class
        raise InputError(
            f"{name} is a truncated or corrupt {kind} file ({printable(str(error), 100)}): save "
            "or copy it again"
        ) from error
