"""Which kind of file a path holds, judged by its content, and the refusal of a broken one."""

import codecs
import contextlib
import importlib
import os
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from itgen.data.readers.opening import check_bytes, members, open_bytes, unpacker
from itgen.data.text import printable
from itgen.errors import InputError


class Format(NamedTuple):
    """A kind of file, and the module beside this one that reads it.

    That module has `read(path, name, hints) -> Grid`; or, if the file holds `arrays`,
    `source(path, config)` and `read_inputs(path)`. `signature` matches the file's first bytes, or
    "PK" and the names in a zip archive, one on each line. A `text` may be compressed.
    """

    name: str
    module: str
    signature: bytes
    suffixes: tuple[str, ...] = ()
    arrays: bool = False
    text: bool = False

    def reader(self) -> ModuleType:
        return importlib.import_module(f"{__package__}.{self.module}")


_COMMENTS = rb"(?:\s*+[%#].*+)*+\s*+"
_NUMBER = rb"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"
# What a table of clock times does not show: a value that is no minute, an index that is no hour,
# or the indices 1 and 2 in a row.
_NO_CLOCK = rb"\d:(?![0-5]\d\b(?!\.))[-+.\d]|\b(?:2[5-9]|[3-9]\d|\d{3,}):|\b1:\d+\s+2:"
# After any rows that are all 0, a line with nothing but a label, a query and index:value pairs.
_LIBSVM = _COMMENTS + (
    rb"(?:N[ \t]*\n)*+(?:N[ \t]+)?(?:qid:\d+[ \t]+)?(?=(?s:.*?)(?:%s))" % _NO_CLOCK
    + rb"(?:\d+:N[ \t]*)++(?:[#\n]|\S*\Z)"
).replace(b"N", _NUMBER)
FORMATS = (
    Format("xlsx", "workbook", rb"(?sm)PK\n.*workbook\.xml$", (".xlsx", ".xlsm")),
    Format("npz", "arrays", rb"PK\n(.*\.npy\n)*\Z", (".npz",), arrays=True),
    Format("npy", "npy", rb"\x93NUMPY", (".npy",), arrays=True),
    Format("Parquet", "parquet", rb"PAR1\x15", (".parquet",)),
    Format("ARFF", "arff", _COMMENTS + rb"(?i:@relation)\s", (".arff",), text=True),
    Format("LIBSVM", "libsvm", _LIBSVM, (".libsvm", ".svmlight"), text=True),
    Format("JSON Lines", "json_lines", rb'\s*\{[ \t]*"', (".jsonl", ".ndjson"), text=True),
)
_TEXT = Format("text", "delimited", b"", text=True)
_KNOWN = ", ".join(["CSV", *(kind.name for kind in FORMATS[:-1])]) + f" or {FORMATS[-1].name}"
_START_BYTES = 2**16
_OTHER_FORMATS = {
    b"PK\n": "a zip archive of several files: unpack it first",
    b"\xd0\xcf\x11\xe0": "an old (xls) or password-protected workbook",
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
        raise InputError(f"{printable(str(path), 300)} {cause}: give the path of a {_KNOWN} file")
    expected = next((kind for kind in FORMATS if path.suffix.lower() in kind.suffixes), _TEXT)
    with refusing_damage(name, "data" if expected is _TEXT else expected.name):
        start, packed = _start(path, name)
    if not start:
        raise InputError(f"{name} is empty: export it again")
    for kind in FORMATS:
        if re.match(kind.signature, start):
            if packed and not kind.text:
                raise InputError(f"{name} is a compressed {kind.name} file: unpack it first")
            return kind
    for signature, description in _OTHER_FORMATS.items():
        if start.startswith(signature):
            raise InputError(f"{name} is {description}. Save the data as {_KNOWN}")
    if not expected.text:
        raise InputError(
            f"{name} is not a valid {expected.name} file: it is corrupt, or has the wrong "
            "extension. Save or copy it again"
        )
    return expected


def _start(path: Path, name: str) -> tuple[bytes, bool]:
    """What a signature is matched against, and whether that had to be unpacked."""
    with path.open("rb") as file:
        first = file.read(8)
    if not first.startswith(b"\x93NUMPY"):  # which need not fit into memory
        check_bytes(path.stat().st_size, name)
    if first.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(path) as archive:
            check_bytes(sum(x.file_size for x in archive.infolist()), f"{name} when unpacked")
            if len(names := members(archive)) != 1 or names[0].endswith(".npy"):
                return "\n".join(["PK", *names, ""]).encode(), False
    with open_bytes(path) as file:
        start = file.read(_START_BYTES)
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        start = start.decode("utf-16", "ignore").encode()
    start = re.sub(rb"\r\n?", b"\n", start.removeprefix(codecs.BOM_UTF8))
    return start.replace(b"PK\n", b"PK "), unpacker(first) is not None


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
