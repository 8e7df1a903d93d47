"""Which kind of file a path holds, judged by its content, and the refusal of a broken one."""

import contextlib
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path

from itgen.data import limits
from itgen.data.text import printable
from itgen.errors import InputError

_SAVE = "Save the data as CSV, TSV, xlsx, Parquet or npz"
_SAMPLE = "Save a random sample"
_EXTENSIONS = {".xlsx": "xlsx", ".xlsm": "xlsx", ".npz": "npz", ".parquet": "Parquet"}
_OTHER_FORMATS = {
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


def file_format(path: Path) -> str:
    """'text', 'xlsx', 'Parquet' or 'npz'."""
    name = shown_name(path)
    if not os.path.isfile(path):
        cause = "is a folder or a pipe" if os.path.exists(path) else "does not exist"
        raise InputError(
            f"{printable(str(path), 300)} {cause}: give the path of a CSV, TSV, xlsx, Parquet or "
            "npz file"
        )
    expected = _EXTENSIONS.get(path.suffix.lower())
    with refusing_damage(name, expected or "data"):
        limits.check_limit(path.stat().st_size, limits.FILE_BYTES, f"bytes in {name}", _SAMPLE)
        with path.open("rb") as file:
            start = file.read(8)
        if start.startswith(b"PK\x03\x04"):
            return _archive_format(path, name)
    if not start:
        raise InputError(f"{name} is empty: export it again")
    if start.startswith(b"PAR1\x15") or (expected and start.startswith(b"PAR1")):
        return "Parquet"
    for signature, description in _OTHER_FORMATS.items():
        if start.startswith(signature):
            raise InputError(f"{name} is {description}. {_SAVE}")
    if expected:
        raise InputError(
            f"{name} is not a valid {expected} file: it is corrupt, or has the wrong extension. "
            "Save or copy it again"
        )
    return "text"


def _archive_format(path: Path, name: str) -> str:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    unpacked = sum(member.file_size for member in members)
    limits.check_limit(unpacked, limits.FILE_BYTES, f"bytes in {name} when unpacked", _SAMPLE)
    if any(member.filename.endswith("workbook.xml") for member in members):
        return "xlsx"
    if all(member.filename.endswith(".npy") for member in members):
        return "npz"
    raise InputError(f"{name} is a zip archive, but no xlsx or npz file. {_SAVE}")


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
