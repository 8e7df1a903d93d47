"""The run folder: reading it, and writing to it so that nothing is lost or half written."""

import contextlib
import errno
import hashlib
import io
import json
import os
import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from itgen._files import PARTIAL, write_bytes
from itgen.config.limits import lacks_memory
from itgen.config.loading import config_text, is_stored_config, load_config
from itgen.config.schema import Config
from itgen.data.config import RULES
from itgen.errors import InputError

if TYPE_CHECKING:
    import numpy as np

FORMAT = 1
CONFIG, RESULT, CHECKPOINT, MODEL = "config.yaml", "result.json", "checkpoint.pt", "model.pt"
STEPS, EVALUATIONS, POINTS, EVENTS = "steps.npz", "evaluations.npz", "points.npz", "tensorboard"
MEMORIZED = "memorized.csv"
_LOCK = ".lock"
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)


class RunFolder:
    """A run on disk. Reading one never executes code from it.

    Args:
        path: the folder that a run wrote to. It is kept as the attribute `path`.

    Examples:
        >>> config = itgen.runs.load_config({"data.name": "breast-cancer", "sgld.steps": 2})
        >>> run = itgen.runs.RunFolder(itgen.runs.run_sgld(config, "run").path)
        >>> run.config().sgld.steps, run.result()["method"]
        (2, 'sgld')
        >>> len(run.steps()["step"]), "certificate/risk" in run.evaluations()
        (2, True)
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"RunFolder({str(self.path)!r})"

    def config(self) -> Config:
        """Read `config.yaml`.

        Returns:
            The run's settings, with every default filled in.
        """
        path = existing(self, CONFIG)
        try:
            return load_config(path)
        except InputError as error:
            raise InputError(f"{path} is damaged ({error}); {_next_step(path)}") from None

    def result(self) -> dict[str, Any]:
        """Read `result.json`, which only a finished run has.

        Returns:
            Its contents. The certified risk is at `["bounds"]["certificate"]["risk"]`.
        """
        return read_json(existing(self, RESULT))

    def steps(self) -> dict[str, "np.ndarray"]:
        """Read the figures that were recorded at every step.

        Returns:
            The column `step`, and a float64 column for each TensorBoard tag.
        """
        return read_arrays(existing(self, STEPS))

    def evaluations(self) -> dict[str, "np.ndarray"]:
        """Read the figures that were recorded at every evaluation, such as the certificate.

        Returns:
            Columns in the same form as those of `steps`.
        """
        return read_arrays(existing(self, EVALUATIONS))


def existing(run: RunFolder, name: str) -> Path:
    if (run.path / name).is_file():
        return run.path / name
    if (run.path / CONFIG).is_file() and not (run.path / RESULT).is_file():
        raise InputError(f"the run in {run.path} has not finished; continue it with --resume")
    raise InputError(f"{run.path} has no {name}; give the folder that a run wrote to")


def _next_step(path: Path) -> str:
    if path.name in (RESULT, MODEL, STEPS, EVALUATIONS, POINTS):
        return "restore it, or write it again with --resume"
    if path.suffix == ".npz":
        return "delete it, and resume to repeat that run"
    return "restore it from a copy, or start afresh in another --out"


@contextlib.contextmanager
def reading(path: Path, fault: str = "is not itgen's") -> Iterator[None]:
    """Blame `path` for what goes wrong inside. Damaged bytes can make a parser raise anything."""
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError) or lacks_memory(error):
            raise
        if isinstance(error, PermissionError):
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        if isinstance(error, pickle.UnpicklingError):
            fault = "holds more than tensors and plain values"
        raise InputError(
            f"{path} is damaged, or {fault} ({type(error).__name__}); {_next_step(path)}"
        ) from None


def _checked(content: Any, path: Path) -> dict[str, Any]:
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise InputError(f"{path} was not written by itgen; {_next_step(path)}")
    if content["format"] > FORMAT:
        raise InputError(f"{path} has format {content['format']}; upgrade itgen to read it")
    return content


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        return _checked(json.loads(path.read_bytes()), path)


def read_arrays(path: Path) -> dict[str, "np.ndarray"]:
    import numpy as np

    with reading(path), np.load(path, allow_pickle=False) as stored:
        arrays = dict(stored)
        _checked({"format": int(arrays.pop("format"))}, path)
        return arrays


def read_tensors(path: Path) -> dict[str, Any]:
    import torch

    with reading(path):
        # torch does not check the archive's own checksums.
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:
                raise zipfile.BadZipFile
        return _checked(torch.load(path, map_location="cpu", weights_only=True), path)


def read_checkpoint(folder: Path) -> dict[str, Any]:
    content = read_tensors(path := folder / CHECKPOINT)
    with reading(path, "is no checkpoint"):
        return {key: content[key] for key in ("method", "planned_steps", "data", "state")}


def resumed_config(folder: Path) -> Config:
    """The stored settings, if they are whole. A file that was cut short is still valid YAML."""
    if not (path := folder / CONFIG).is_file():
        raise InputError(f"{path} is missing; {_next_step(path)}")
    config = RunFolder(folder).config()
    # The last of the keys that shape a single run.
    if not re.search(rb"precision: \d\d", path.read_bytes()):
        raise InputError(f"{path} is cut short, or is not a run's own; {_next_step(path)}")
    return config


def read_model(folder: RunFolder) -> dict[str, Any]:
    """The stored predictor, if it is the one that the result certifies."""
    expected, path = folder.result().get("model_sha256"), existing(folder, MODEL)
    if hashlib.sha256(path.read_bytes()).hexdigest() != expected:
        raise InputError(
            f"{path} is not the model that {RESULT} certifies; restore it, or write both again "
            "with --resume"
        )
    return read_tensors(path)


def check_factory(stored: str | None, given: str | None) -> None:
    """A run folder never makes itgen import anything; only the user does."""
    if stored is not None and given is None:
        raise InputError(
            f"this run's network is built by {stored!r}, and itgen runs no code on a folder's "
            "word; if you trust that function, name it with --model.factory"
        )


def write_config(path: Path, config: Config, sections: tuple[str, ...]) -> None:
    config = load_config(config, {"data.rules": config.data.rules or RULES})
    write_bytes(path / CONFIG, config_text(config, sections).encode())


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    text = json.dumps({"format": FORMAT, **content}, indent=2, allow_nan=False)
    write_bytes(path, (text + "\n").encode())


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    import numpy as np

    np.savez(buffer := io.BytesIO(), format=FORMAT, **arrays)
    write_bytes(path, buffer.getvalue())


def write_tensors(path: Path, content: Mapping[str, Any]) -> str:
    """Save plain values and tensors, and return the file's SHA-256."""
    import torch

    torch.save({"format": FORMAT, **content}, buffer := io.BytesIO())
    write_bytes(path, buffer.getvalue())
    return hashlib.sha256(buffer.getvalue()).hexdigest()


@contextlib.contextmanager
def writing_events(path: Path) -> Iterator[None]:
    """Make a failed write of TensorBoard's events an error that names `path`."""
    try:
        yield
    except OSError as error:
        if error.filename is not None or error.errno not in _DISK_FULL:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None


def contents(path: Path) -> list[str]:
    """The names in a folder, without what a run that never started may have left."""
    names = sorted(os.listdir(path)) if path.is_dir() else []
    return [name for name in names if name != _LOCK and not name.endswith(PARTIAL)]


@contextlib.contextmanager
def claim(path: Path, *, resume: bool) -> Iterator[None]:
    """Be the only writer of `path`, which must be new or empty unless its run is resumed.

    A claim that wrote nothing leaves no folder behind.
    """
    import filelock

    def check_contents() -> None:
        names = contents(path)
        if resume and CONFIG in names and not is_stored_config(path / CONFIG):
            raise InputError(f"itgen did not write {path / CONFIG}; choose another --out")
        if names and not resume:
            raise InputError(
                f"{path} already holds another run or other files ({names[0]}); choose another "
                "--out, or add --resume to continue the run"
            )

    created, had_lock = not path.exists(), (path / _LOCK).exists()
    try:
        if not had_lock:
            check_contents()
        path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(path / _LOCK, blocking=False)
        lock.acquire()
    except filelock.Timeout:
        raise InputError(
            f"another run is writing to {path}; wait, or choose another --out"
        ) from None
    except OSError as error:
        raise InputError(
            f"cannot write to {path}: {error.strerror}; choose another --out"
        ) from None
    try:
        check_contents()
        yield
    finally:
        if created and not contents(path):
            with contextlib.suppress(OSError):
                (path / _LOCK).unlink()
                path.rmdir()
        lock.release()
