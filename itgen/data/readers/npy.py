"""Single NumPy arrays. One that is large stays on disk, and is read a block at a time."""

import itertools
import math
import os
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from itgen.data import limits
from itgen.data.config import DataConfig
from itgen.data.identity import block_hashes
from itgen.data.lazy import LazyRows, blocks
from itgen.data.readers import arrays
from itgen.data.readers.arrays import Array, Labelled
from itgen.data.readers.formats import file_format, refusing_damage, shown_name
from itgen.data.source import Indices, Source, unnamed
from itgen.data.text import find_name
from itgen.errors import InputError


def source(path: Path, config: DataConfig) -> Source:
    """The labels, and any groups, are columns of the array or npy files of their own."""
    name = shown_name(path)
    if config.target is None:
        raise InputError(
            f"{name} is a single array: set data.target to an npy file with its labels, or to the "
            "position of their column (-1 is the last)"
        )
    data, target, group = _labelled(path, config)
    files = {key: _beside(path, getattr(config, key)) for key in ("target", "group")}
    test, places = None, [name]
    if config.test_path is not None:
        test_path = Path(config.test_path).expanduser()
        if any(files.values()) or file_format(test_path).name != "npy":
            raise InputError(
                "data.test_path needs two npy files that hold their labels in a column: save two "
                "npz files instead, or leave it out"
            )
        test, places = _labelled(test_path, config)[0], [name, shown_name(test_path)]
        if data.contents is not None or test.contents is not None:
            raise InputError("an npy file too large for memory takes no data.test_path: remove it")
    read = arrays.labelled_source(data, target, config, places, test)
    notes = [f"{name} stays on disk; the ranges above are those of the reserved rows."]
    return replace(
        read,
        columns=[column for column in read.columns if column.name != group],
        group=group,
        notes=notes if read.matrix is not None else [],
        resolved={key: os.path.abspath(file) for key, file in files.items() if file},
    )


def read_inputs(path: Path) -> Array:
    return arrays.checked_inputs(np.array(_mapped(path)), "the array", shown_name(path))


def checked_on_disk(path: Path) -> LazyRows | None:
    """The inputs, if they are too many for `read_inputs`."""
    if _mapped(path).size <= limits.VALUES_IN_MEMORY:
        return None
    _scan(rows := _on_disk(path), [], shown_name(path))
    return rows


def _beside(path: Path, setting: str | int | None) -> Path | None:
    """The npy file that a setting names, from the working folder or else from that of `path`."""
    if not (isinstance(setting, str) and setting.lower().endswith(".npy")):
        return None
    file = Path(setting).expanduser()
    file = path.parent / file if not file.exists() and (path.parent / file).exists() else file
    file_format(file)
    return file


def _labelled(path: Path, config: DataConfig) -> tuple[Labelled, str, str | None]:
    """The rows, and the names of their target and of any column of groups."""
    name, small = shown_name(path), _mapped(path).size <= limits.VALUES_IN_MEMORY
    array = read_inputs(path) if small else _on_disk(path)
    layout = unnamed(array.shape[1]) if array.ndim == 2 else []
    wanted = {key: x for key in ("target", "group") if (x := getattr(config, key)) is not None}
    files = {key: file for key, x in wanted.items() if (file := _beside(path, x))}
    if len(files) < len(wanted) and not layout:
        raise InputError(f"{name} holds images, which have no columns: name npy files for them")
    places = {x: find_name(wanted[x], layout, f"data.{x}") for x in wanted if x not in files}
    values = {key: np.array(_mapped(file)) for key, file in files.items()}
    contents = None
    if isinstance(array, LazyRows):
        contents, columns = _scan(array, list(places.values()), name)
    else:
        columns = array[:, list(places.values())]
    values |= dict(zip(places, columns.T, strict=False))
    target = "label"
    if "target" in places:
        target, drop = layout[places["target"]], partial(np.delete, obj=places["target"], axis=1)
        array = array.map(drop) if isinstance(array, LazyRows) else drop(array)
    data = arrays.with_labels(array, values["target"], str(wanted["target"]), name)
    if "group" in values:
        groups = arrays.as_words(values["group"], len(array), str(wanted["group"]), name)
        data = data._replace(groups=groups)
    data = data._replace(layout=tuple(layout) if "target" in places else (), contents=contents)
    return data, target, layout[places["group"]] if "group" in places else None


def _mapped(path: Path) -> Any:
    name = shown_name(path)
    with refusing_damage(name, "npy"):
        try:
            return np.lib.format.open_memmap(path, mode="r")
        except ValueError as error:
            if "Python objects" not in str(error):
                raise
            raise arrays.pickled("the array", name) from None


def _on_disk(path: Path) -> LazyRows:
    mapped, name = _mapped(path), shown_name(path)
    if not mapped.flags.c_contiguous:
        raise InputError(
            f"{name} is stored column by column, which cannot be read a few rows at a time: save "
            "numpy.ascontiguousarray(X)"
        )
    arrays.check_shape(mapped, "the array", name)
    file = _File(path.resolve(), mapped.offset, mapped.shape[1:], mapped.dtype, _stamp(path))
    stored = LazyRows(file, np.arange(len(mapped)), mapped.shape[1:], mapped.dtype)
    return stored.map(arrays.channels_first)


def _stamp(file: Path | int) -> tuple[int, int]:
    status = os.stat(file)
    return status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class _File:
    """Reads rows at their offsets. Pages read through the map would stay in resident memory."""

    path: Path
    offset: int
    row_shape: tuple[int, ...]
    dtype: np.dtype[Any]
    stamp: tuple[int, int]

    def __call__(self, rows: Indices) -> Array:
        block = np.empty((len(rows), *self.row_shape), self.dtype)
        size = math.prod(self.row_shape) * self.dtype.itemsize
        raw = block.reshape(-1).view(np.uint8).data
        starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1).tolist()
        with refusing_damage(shown_name(self.path), "npy"), self.path.open("rb", 0) as file:
            for row, (start, stop) in zip(
                rows[starts].tolist(), itertools.pairwise([*starts, len(rows)]), strict=True
            ):
                file.seek(self.offset + row * size)
                file.readinto(raw[start * size : stop * size])
            if _stamp(file.fileno()) != self.stamp:
                raise InputError(f"{shown_name(self.path)} changed while in use: start again")
        return block.astype(self.dtype.newbyteorder("="), copy=False)


def _scan(array: LazyRows, places: list[int], name: str) -> tuple[Array, Array]:
    """One pass for each row's hash and its values at `places`, which refuses what is not finite."""
    contents, start = np.empty(len(array), np.uint64), 0
    columns = np.empty((len(array), len(places)), array.dtype)
    for block in blocks(array):
        flat, rows = block.reshape(len(block), -1), slice(start, start + len(block))
        if (faulty := np.isinf(flat) if block.ndim == 2 else ~np.isfinite(flat)).any():
            raise InputError(
                f"{name}, index {start + faulty.any(1).argmax()} holds an infinite value, or is an "
                "image with NaN. Replace it by a number, or remove the row"
            )
        contents[rows], columns[rows], start = block_hashes(flat), flat[:, places], rows.stop
    return contents, columns
