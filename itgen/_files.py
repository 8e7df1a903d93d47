"""Writing a file so that no reader ever sees half of it."""

import contextlib
import os
import uuid
from pathlib import Path

PARTIAL = ".partial"


def write_bytes(path: Path, *parts: bytes | memoryview, cache: bool = False) -> None:
    """Replace `path` in one step. On any failure the old file stays as it was.

    A `cache` may have several writers at once, and has checksums in place of a wait for the disk.
    """
    name = f"{uuid.uuid4().hex}{PARTIAL}{path.suffix}" if cache else f".{path.name}{PARTIAL}"
    partial = path.with_name(name)
    try:
        with partial.open("wb") as file:
            file.writelines(parts)
            if not cache:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
