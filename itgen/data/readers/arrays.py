"""NumPy archives: embeddings or images, with their labels."""

import math
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from itgen.data import limits
from itgen.data.config import DataConfig
from itgen.data.groups import names_groups
from itgen.data.identity import image_hashes, table_hashes
from itgen.data.labels import labelled
from itgen.data.lazy import LazyRows, select
from itgen.data.readers.formats import file_format, refusing_damage, shown_name
from itgen.data.source import Column, Source, Words, array_columns, unnamed
from itgen.data.text import counted, find_name, listed, number_key, quoted, tidy
from itgen.errors import InputError

Array = NDArray[Any]
Shapes = Mapping[str, tuple[int, ...]]

_INPUT_NAMES = ("x", "inputs", "features", "images", "embeddings", "data", "x_train")
_LABEL_NAMES = ("y", "labels", "label", "targets", "target", "y_train")
_SAVE = "Save it with numpy.savez(path, X=inputs, y=labels)"


class Labelled(NamedTuple):
    """Inputs with their labels as text, and as numbers if they are such.

    Attributes:
        layout: the names of a matrix's columns and of its target, if that was one of them.
        contents: the rows' hashes, for inputs on disk.
    """

    inputs: Array | LazyRows
    labels: Words
    numbers: Array | None
    groups: Words | None = None
    layout: tuple[str, ...] = ()
    contents: Array | None = None

    def followed_by(self, other: "Labelled") -> "Labelled":
        both = self.numbers is not None and other.numbers is not None
        return self._replace(
            inputs=np.concatenate([self.inputs, other.inputs]),
            labels=self.labels.followed_by(other.labels),
            numbers=np.append(self.numbers, other.numbers) if both else None,  # type: ignore[arg-type]
            groups=self.groups and other.groups and self.groups.followed_by(other.groups),
        )


def source(path: Path, config: DataConfig) -> Source:
    found = _archives(path, config)
    unused = [key for key in _shapes(path) if config.group is None and key != found.target]
    doubts = [
        f"{shown_name(path)} holds an array {quoted(key)}. If rows with one value there belong "
        "together, they are not independent and THE BOUNDS DO NOT HOLD: name it in data.group."
        for key in filter(names_groups, unused)
    ]
    return replace(found, warnings=[*found.warnings, *doubts])


def _archives(path: Path, config: DataConfig) -> Source:
    """An archive, followed by the one of `config.test_path` or by its own x_test and y_test."""
    name, shapes = shown_name(path), _shapes(path)
    data, target = _examples(path, config.target, config.group)
    keys = {key.lower(): key for key in shapes}
    if config.test_path is not None:
        test_path = Path(config.test_path).expanduser()
        if file_format(test_path).name != "npz":
            raise InputError(f"{name} is an npz file, so data.test_path must be one too")
        test = _examples(test_path, target if target in _shapes(test_path) else None, config.group)
        return labelled_source(data, target, config, [name, shown_name(test_path)], test[0])
    if target.lower() == "y_train" and {"x_test", "y_test"} <= set(keys):
        if config.group is not None:
            raise InputError(f"{name}: x_test has no groups; save it apart, for data.test_path")
        pair = _pair(path, keys["x_test"], keys["y_test"])
        return labelled_source(data, target, config, [name, f"{name} (x_test)"], pair)
    return labelled_source(data, target, config, [name])


def labelled_source(
    data: Labelled,
    target: str,
    config: DataConfig,
    places: Sequence[str],
    test: Labelled | None = None,
) -> Source:
    """`places` names where `data` and `test` come from."""
    name, own = places[0], len(data.inputs)
    brightest = 255 if data.inputs.dtype == np.uint8 else None
    if test is not None:
        if test.inputs.shape[1:] != data.inputs.shape[1:]:
            raise InputError(
                f"the rows of {places[1]} are shaped {test.inputs.shape[1:]}, and those of {name} "
                f"{data.inputs.shape[1:]}: save both the same way"
            )
        if data.inputs.ndim > 2:
            check_same_scale(np.asarray(test.inputs), brightest or 1, places[1])
        data = data.followed_by(test)
    inputs, rows = data.inputs, labelled(data.labels, config)
    if not len(rows) or rows[0] >= own:
        raise InputError(f"{name} has no row with a label in {quoted(target)}. {_SAVE}")
    warnings = []
    if len(rows) < len(inputs):
        warnings.append(f"Dropped {counted(len(inputs) - len(rows), 'row')} without a label.")
        inputs = select(inputs, rows)

    def where(row: int) -> str:
        file, index = (0, rows[row]) if rows[row] < own else (1, rows[row] - own)
        return f"{places[file]}, index {index}"

    flat = inputs.ndim == 2
    layout = data.layout or (*unnamed(inputs.shape[1] if flat else 0), target)
    columns = []
    if data.contents is not None:
        contents = data.contents[rows]
    elif flat:
        columns = array_columns(np.asarray(inputs), [x for x in layout if x != target])
        contents = table_hashes(columns, len(rows))
    else:
        contents = image_hashes(np.asarray(inputs))
    numbers = None if data.numbers is None else Column(target, data.numbers[rows].astype(float))
    return Source(
        name=name,
        labels=data.labels.take(rows),
        contents=contents,
        columns=[column.without(config.missing) for column in columns],
        images=None if flat else inputs,
        matrix=inputs if flat and isinstance(inputs, LazyRows) else None,
        numbers=numbers and numbers.without(config.missing),
        groups=data.groups and data.groups.take(rows),
        brightest=brightest,
        target=target,
        layout=layout,
        held_out=int(np.sum(rows >= own)),
        where=where,
        lines=rows,
        warnings=warnings,
    )


def read_inputs(path: Path) -> Array:
    """The inputs alone, shaped (N, features) or (N, channels, height, width)."""
    key = _choose_inputs(_shapes(path), shown_name(path))
    return checked_inputs(_load(path, key), key, shown_name(path))


def check_same_scale(images: Array, brightest: float, name: str) -> None:
    """Refuse images within [0, 1] where whole pixel values were trained on."""
    if brightest > 8 and images.max() <= 1 and np.any(images != np.floor(images)):
        raise InputError(
            f"the pixels of {name} lie within [0, 1], but those trained on run up to "
            f"{brightest:g}: save them on that scale"
        )


def _shapes(path: Path) -> Shapes:
    """Each array's shape, from its header alone."""
    shapes = {}
    with refusing_damage(shown_name(path), "npz"), zipfile.ZipFile(path) as archive:
        for member in archive.namelist():
            with archive.open(member) as file:
                old = np.lib.format.read_magic(file) == (1, 0)
                formats = np.lib.format
                read = formats.read_array_header_1_0 if old else formats.read_array_header_2_0
                shapes[member.removesuffix(".npy")] = read(file)[0]
    return shapes


def _load(path: Path, key: str) -> Array:
    name = shown_name(path)
    size = math.prod(_shapes(path)[key])
    limits.check_limit(size, limits.VALUES, f"values in {name}", "Save a random sample")
    with refusing_damage(name, "npz"), np.load(path, allow_pickle=False) as archive:
        try:
            return np.asarray(archive[key])
        except ValueError as error:
            if "allow_pickle" not in str(error):
                raise
            raise pickled(key, name) from None


def pickled(key: str, name: str) -> InputError:
    return InputError(
        f"{name}: {quoted(key)} holds Python objects, which could run code when loaded. Save it as "
        "numbers or text, with .astype(float) or .astype(str)"
    )


def _choose(shapes: Shapes, fitting: Sequence[str], usual: Sequence[str]) -> str | None:
    named = [key for name in usual for key in shapes if key.lower() == name]
    return named[0] if named else fitting[0] if len(fitting) == 1 else None


def _choose_inputs(shapes: Shapes, name: str) -> str:
    key = _choose(shapes, [key for key, shape in shapes.items() if len(shape) > 1], _INPUT_NAMES)
    if key is None:
        raise InputError(f"{name}: which of {listed(shapes)} holds the inputs is unclear. {_SAVE}")
    return key


def _examples(
    path: Path, target: str | int | None, group: str | int | None
) -> tuple[Labelled, str]:
    name, shapes, group_key = shown_name(path), dict(_shapes(path)), None
    keys = list(shapes)
    if group is not None:
        del shapes[group_key := keys[find_name(group, keys, "data.group", "array")]]
    label_key = _choose(shapes, [k for k, s in shapes.items() if len(s) == 1], _LABEL_NAMES)
    if target is not None:
        label_key = keys[find_name(target, keys, "data.target", "array")]
    if label_key is None:
        raise InputError(
            f"{name}: which of {listed(shapes)} holds the labels is unclear. Name it in "
            f"data.target. {_SAVE}"
        )
    others = {key: shape for key, shape in shapes.items() if key != label_key}
    data = _pair(path, _choose_inputs(others or shapes, name), label_key)
    if group_key is not None:
        groups = as_words(_load(path, group_key), len(data.inputs), group_key, name)
        data = data._replace(groups=groups)
    return data, label_key


def _pair(path: Path, input_key: str, label_key: str) -> Labelled:
    inputs = checked_inputs(_load(path, input_key), input_key, shown_name(path))
    return with_labels(inputs, _load(path, label_key), label_key, shown_name(path))


def with_labels(inputs: Array | LazyRows, labels: Array, key: str, name: str) -> Labelled:
    words = as_words(labels, len(inputs), key, name)
    return Labelled(inputs, words, labels.ravel() if labels.dtype.kind in "iuf" else None)


def as_words(array: Array, rows: int, key: str, name: str) -> Words:
    """One label or group for each row."""
    if array.shape not in ((rows,), (rows, 1)) or array.dtype.kind not in "biufUS":
        raise InputError(
            f"{name}: {quoted(key)} is {array.dtype} of shape {array.shape}, where {rows:,} rows "
            "need one number or text each. For one-hot labels save y.argmax(1)"
        )
    values, codes = np.unique(array.ravel(), return_inverse=True)
    empty = Words(np.zeros(0, np.int32), [])
    return empty.followed_by(Words(codes.astype(np.int32), list(map(_label, values))))


def _label(value: Any) -> str:
    if isinstance(value, np.floating):
        return number_key(float(str(value)))
    return tidy(value.decode(errors="replace") if isinstance(value, bytes) else str(value))


def check_shape(array: Array, key: str, name: str) -> None:
    if array.dtype.kind not in "biuf" or not 1 <= array.ndim <= 4 or not array.size:
        raise InputError(
            f"{name}: {quoted(key)} is {array.dtype} of shape {array.shape}, where the inputs must "
            "be numbers shaped (rows, features), (rows, height, width) or (rows, channels, height, "
            "width). Save text and categories as a table"
        )
    if array.ndim == 2:
        limits.check_limit(array.shape[1], limits.COLUMNS, f"columns in {name}", "Save fewer")


def checked_inputs(array: Array, key: str, name: str) -> Array:
    check_shape(array, key, name)
    if (
        array.ndim > 2
        and array.dtype.kind == "f"
        and not np.abs([array.min(), array.max()]).max() < 1e37
    ):
        row = np.flatnonzero(~(np.abs(array).max(axis=tuple(range(1, array.ndim))) < 1e37))[0]
        raise InputError(
            f"{name}, index {row}: the image holds NaN or an infinite value. Replace it, or "
            "remove the image"
        )
    return channels_first(array)


def channels_first(array: Array) -> Array:
    """Shaped (rows, features) or (rows, channels, height, width)."""
    if array.ndim < 4:
        return array if array.ndim == 2 else array[:, None]
    channels_last = array.shape[3] <= 4 < array.shape[1]
    return array.transpose(0, 3, 1, 2) if channels_last else array
