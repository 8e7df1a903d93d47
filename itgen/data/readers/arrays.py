"""NumPy archives: embeddings or images, with their labels."""

import math
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from itgen.data import limits
from itgen.data.config import DataConfig
from itgen.data.identity import image_hashes, table_hashes
from itgen.data.labels import labelled
from itgen.data.readers.formats import refusing_damage, shown_name
from itgen.data.source import Source, Words, array_columns, unnamed
from itgen.data.text import counted, find_name, listed, number_key, quoted, tidy
from itgen.errors import InputError

Array = NDArray[Any]
Shapes = Mapping[str, tuple[int, ...]]

_INPUT_NAMES = ("x", "inputs", "features", "images", "embeddings", "data", "x_train")
_LABEL_NAMES = ("y", "labels", "label", "targets", "target", "y_train")
_SAVE = "Save it with numpy.savez(path, X=inputs, y=labels)"


def array_source(path: Path, config: DataConfig) -> Source:
    """An archive, followed by the one of `config.test_path` or by its own x_test and y_test."""
    name, shapes = shown_name(path), _shapes(path)
    inputs, labels, target = _examples(path, config.target)
    places = [name]
    keys = {key.lower(): key for key in shapes}
    test = None
    if config.test_path is not None:
        test_path = Path(config.test_path).expanduser()
        test = _examples(test_path, target if target in _shapes(test_path) else None)[:2]
        places.append(shown_name(test_path))
    elif target.lower() == "y_train" and {"x_test", "y_test"} <= set(keys):
        test = _pair(path, keys["x_test"], keys["y_test"])
        places.append(f"{name} (x_test)")
    return _source(inputs, labels, target, config, places, test)


def memory_source(inputs: Any, targets: Any, config: DataConfig) -> Source:
    """Arrays that no file holds."""
    pair = _checked_pair(np.asarray(inputs), np.asarray(targets), "X", "y", "the data")
    return _source(*pair, "y", config, ["the data"], None)


def _source(
    inputs: Array,
    labels: Words,
    target: str,
    config: DataConfig,
    places: Sequence[str],
    test: tuple[Array, Words] | None,
) -> Source:
    name, own = places[0], len(inputs)
    brightest = 255 if inputs.dtype == np.uint8 else None
    if test is not None:
        if test[0].shape[1:] != inputs.shape[1:]:
            raise InputError(
                f"the rows of {places[1]} are shaped {test[0].shape[1:]}, and those of {name} "
                f"{inputs.shape[1:]}: save both the same way"
            )
        if inputs.ndim > 2:
            check_same_scale(test[0], brightest or 1, places[1])
        inputs, labels = np.concatenate([inputs, test[0]]), labels.followed_by(test[1])
    rows = labelled(labels, config)
    if not len(rows) or rows[0] >= own:
        raise InputError(f"{name} has no row with a label in {quoted(target)}. {_SAVE}")
    warnings = []
    if len(rows) < len(inputs):
        warnings.append(f"Dropped {counted(len(inputs) - len(rows), 'row')} without a label.")
        inputs, labels = inputs[rows], labels.take(rows)

    def where(row: int) -> str:
        file, index = (0, rows[row]) if rows[row] < own else (1, rows[row] - own)
        return f"{places[file]}, index {index}"

    columns = array_columns(inputs) if inputs.ndim == 2 else []
    return Source(
        name=name,
        labels=labels,
        contents=table_hashes(columns, len(rows)) if columns else image_hashes(inputs),
        columns=[column.without(config.missing) for column in columns],
        images=None if columns else inputs,
        brightest=brightest,
        target=target,
        layout=(*unnamed(len(columns)), target),
        held_out=int(np.sum(rows >= own)),
        where=where,
        warnings=warnings,
    )


def read_inputs(path: Path) -> Array:
    """The inputs alone, shaped (N, features) or (N, channels, height, width)."""
    key = _choose_inputs(_shapes(path), shown_name(path))
    return _inputs(_load(path, key), key, shown_name(path))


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
            raise InputError(
                f"{name}: {quoted(key)} holds Python objects, which could run code when loaded. "
                "Save it as numbers or text, with .astype(float) or .astype(str)"
            ) from None


def _choose(shapes: Shapes, fitting: Sequence[str], usual: Sequence[str]) -> str | None:
    named = [key for name in usual for key in shapes if key.lower() == name]
    return named[0] if named else fitting[0] if len(fitting) == 1 else None


def _choose_inputs(shapes: Shapes, name: str) -> str:
    key = _choose(shapes, [key for key, shape in shapes.items() if len(shape) > 1], _INPUT_NAMES)
    if key is None:
        raise InputError(f"{name}: which of {listed(shapes)} holds the inputs is unclear. {_SAVE}")
    return key


def _examples(path: Path, target: str | int | None) -> tuple[Array, Words, str]:
    name, shapes = shown_name(path), _shapes(path)
    label_key = _choose(shapes, [k for k, s in shapes.items() if len(s) == 1], _LABEL_NAMES)
    if target is not None:
        label_key = list(shapes)[find_name(target, list(shapes), "data.target", "array")]
    if label_key is None:
        raise InputError(
            f"{name}: which of {listed(shapes)} holds the labels is unclear. Name it in "
            f"data.target. {_SAVE}"
        )
    others = {key: shape for key, shape in shapes.items() if key != label_key}
    return *_pair(path, _choose_inputs(others or shapes, name), label_key), label_key


def _pair(path: Path, input_key: str, label_key: str) -> tuple[Array, Words]:
    inputs, labels = _load(path, input_key), _load(path, label_key)
    return _checked_pair(inputs, labels, input_key, label_key, shown_name(path))


def _checked_pair(
    inputs: Array, labels: Array, input_key: str, label_key: str, name: str
) -> tuple[Array, Words]:
    inputs = _inputs(inputs, input_key, name)
    if labels.shape not in ((len(inputs),), (len(inputs), 1)) or labels.dtype.kind not in "biufUS":
        raise InputError(
            f"{name}: the labels {quoted(label_key)} are {labels.dtype} of shape {labels.shape}, "
            f"where {len(inputs):,} rows need one number or text each. For one-hot labels save "
            "y.argmax(1)"
        )
    values, codes = np.unique(labels.ravel(), return_inverse=True)
    empty = Words(np.zeros(0, np.int32), [])
    return inputs, empty.followed_by(Words(codes.astype(np.int32), list(map(_label, values))))


def _label(value: Any) -> str:
    if isinstance(value, np.floating):
        return number_key(float(str(value)))
    return tidy(value.decode(errors="replace") if isinstance(value, bytes) else str(value))


def _inputs(array: Array, key: str, name: str) -> Array:
    if array.dtype.kind not in "biuf" or not 1 <= array.ndim <= 4 or not array.size:
        raise InputError(
            f"{name}: {quoted(key)} is {array.dtype} of shape {array.shape}, where the inputs must "
            "be numbers shaped (rows, features), (rows, height, width) or (rows, channels, height, "
            "width). Save text and categories as a table"
        )
    if array.ndim <= 2:
        array = array.reshape(len(array), -1)
        limits.check_limit(array.shape[1], limits.COLUMNS, f"columns in {name}", "Save fewer")
        return array
    if array.dtype.kind == "f" and not np.abs([array.min(), array.max()]).max() < 1e37:
        row = np.flatnonzero(~(np.abs(array).max(axis=tuple(range(1, array.ndim))) < 1e37))[0]
        raise InputError(
            f"{name}, index {row}: the image holds NaN or an infinite value. Replace it, or "
            "remove the image"
        )
    if array.ndim == 3:
        return array[:, None]
    channels_last = array.shape[3] <= 4 < array.shape[1]
    return array.transpose(0, 3, 1, 2) if channels_last else array
