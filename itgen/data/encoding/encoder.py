"""The fitted preprocessing, stored as plain JSON and applied to new files."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from itgen.data import limits
from itgen.data.encoding.features import KNEE, CategoryFeature, Feature, NumberFeature
from itgen.data.lazy import LazyRows
from itgen.data.source import Column, Indices, array_columns
from itgen.errors import InputError, check_integer, check_number

_FORMAT = 1
_FULL_SCALES, _NEARLY_WHITE = (1, 16), 240  # The built-in digits run to 16.
_BLOCK_VALUES = 2**22


@dataclass(frozen=True, kw_only=True)
class Encoder:
    """Turns rows in their original units into a model's inputs.

    Take one from `Split.encoder` or `Predictor.encoder`, and use its methods and properties. The
    fields are the stored form, and may change with its format.

    Attributes:
        features: how each column of a table is encoded.
        text: the column of free text, if there is one.
        image_shape: (channels, height, width) for images, and otherwise empty.
        resized: whether the images were resized to that shape.
        darkest: the pixel value that becomes 0.
        brightest: the pixel value that becomes 1.
        layout: the file's columns, in order.
        target: the name of the target column.
        reading: the options with which the table was read.

    Examples:
        >>> rows = [f"{age},{age * 7 % 31},{age > 50}" for age in range(100)]
        >>> with open("people.csv", "w") as file:
        ...     print("age,dose,ill", *rows, sep="\\n", file=file)
        >>> config = itgen.data.DataConfig(path="people.csv", target="ill", classes="all")
        >>> encoder = itgen.data.load_split(config, seed=0).encoder
        >>> encoder.feature_names, encoder.axes, encoder.input_shape
        (('age', 'dose'), ('age', 'dose'), (2,))
        >>> encoder.original_units(encoder.encode([[40, 12]])).round().tolist()
        [[40.0, 12.0]]
        >>> itgen.data.Encoder.from_dict(encoder.to_dict()).encode_file("people.csv").shape
        (100, 2)
    """

    features: tuple[Feature, ...] = ()
    text: str | None = None
    image_shape: tuple[int, ...] = ()
    resized: bool = False
    darkest: float = 0.0
    brightest: float = 1.0
    layout: tuple[str, ...] = ()
    target: str = "label"
    reading: Mapping[str, Any] | None = None

    @property
    def feature_names(self) -> tuple[str, ...]:
        """The name of each input; empty for images."""
        names = tuple(name for feature in self.features for name in feature.names)
        return names if self.text is None else (*names, self.text)

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one encoded row."""
        return self.image_shape or (len(self.feature_names),)

    @property
    def axes(self) -> tuple[str, str] | None:
        """The two columns' names, if the inputs are exactly two numbers; otherwise None."""
        names = self.feature_names
        if len(names) == 2 and [feature.kind for feature in self.features] == ["number"] * 2:
            return names[0], names[1]
        return None

    def original_units(self, inputs: ArrayLike) -> NDArray[np.float64]:
        """Undo the encoding of two numeric columns, as for the axes of a plot.

        Args:
            inputs: encoded points, shaped (..., 2).

        Returns:
            The same points in the units of the columns that `axes` names.
        """
        points = np.asarray(inputs, np.float64)
        if self.axes is None or points.shape[-1:] != (2,):
            raise InputError("original_units needs exactly two numeric features, shaped (..., 2)")
        numeric = [feature for feature in self.features if isinstance(feature, NumberFeature)]
        return np.stack([f.original(points[..., i]) for i, f in enumerate(numeric)], axis=-1)

    def encode_file(self, path: str | os.PathLike[str]) -> Any:
        """Encode every data row of a file.

        Columns are matched by name in any order, or by position if there is no header. The target
        may be absent. Images come from a folder, an image file, an npz file, or a table with one
        pixel a column.

        Args:
            path: the file, or the folder of images.

        Returns:
            The inputs, in the file's order. Very many rows stay on disk, so index the result, or
            call `np.asarray` on it.
        """
        from itgen.data.encoding.new_rows import on_disk  # Arrow is slow to import
        from itgen.data.images.folders import image_files, read_new_images

        file = Path(path).expanduser()
        if self.image_shape and (names := image_files(file)):
            images = read_new_images(file, names, self.image_shape)
            encode = partial(encode_images, replace(self, brightest=self._white_in_files()))
            return images.map(encode) if isinstance(images, LazyRows) else encode(images)
        if (rows := on_disk(file, self.layout, self.target)) is None:
            return self._encode(file)
        self._encode(rows[:1])  # Refuses another shape.
        return rows.map(self._encode if self.image_shape else MatrixEncoder(self))

    def encode(self, rows: Any) -> NDArray[np.float32]:
        """Encode rows that are in memory.

        A data frame's columns are matched by name, and an array's by position, without the target.
        Where text is the only input, a list of texts will do.

        Args:
            rows: an array or a data frame, in the original units.

        Returns:
            The inputs, shaped (rows, `*input_shape`).
        """
        from itgen.data.readers.memory import as_rows, is_list_of_texts

        if self.text is not None and not self.features and is_list_of_texts(rows):
            rows = {self.text: list(rows)}
        return self._encode(as_rows(rows))

    def _white_in_files(self) -> float:
        """The 8-bit value of an image file that stands for `brightest`."""
        if self.darkest == 0 and self.brightest in _FULL_SCALES:
            return 255.0
        if self.darkest == 0 and _NEARLY_WHITE <= self.brightest <= 255:
            return self.brightest
        raise InputError(
            f"the run was trained on pixels from {self.darkest:g} to {self.brightest:g}, and itgen "
            "cannot tell how image files map to that scale: save the new images as an npz file, "
            "on the scale of the training images"
        )

    def _encode(self, rows: Any) -> NDArray[np.float32]:
        from itgen.data.encoding.new_rows import read_images, read_table

        if self.image_shape:
            images = read_images(rows, self.image_shape, self.darkest, self.brightest, self.target)
            return encode_images(self, images)
        columns = read_table(rows, self.features, self.layout, self.target, self.reading or {})
        return encode_columns(self, columns, np.arange(len(next(iter(columns.values())).numbers)))

    def to_dict(self) -> dict[str, Any]:
        """The encoder as plain values.

        Returns:
            A dict that is strict JSON, and that `from_dict` reads back.
        """
        return {"format": _FORMAT, **json.loads(json.dumps(asdict(self)))}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Rebuild a stored encoder.

        Args:
            stored: what `to_dict` returned.

        Returns:
            An encoder that gives the same inputs.
        """
        if not isinstance(stored, Mapping) or stored.get("format") != _FORMAT:
            raise InputError(
                f"the stored encoder is not in format {_FORMAT}: use the version of itgen that "
                "wrote the run"
            )
        try:
            darkest = check_number("darkest", stored["darkest"])
            encoder = cls(
                features=tuple(map(_stored_feature, stored["features"])),
                image_shape=tuple(check_integer("a size", size) for size in stored["image_shape"]),
                text=None if stored.get("text") is None else str(stored["text"]),
                resized=bool(stored.get("resized")),
                darkest=darkest,
                brightest=check_number("brightest", stored["brightest"], above=darkest),
                layout=tuple(map(str, stored["layout"])),
                target=str(stored["target"]),
                reading=stored["reading"] and dict(stored["reading"]),
            )
            if len(encoder.image_shape) != (0 if encoder.feature_names else 3):
                raise ValueError("it has neither features nor the shape of an image")
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"the stored encoder is damaged ({error!r}): restore the run, or train it again"
            ) from None
        return encoder


def encode_columns(encoder: Encoder, columns: Mapping[str, Column], rows: Indices) -> NDArray[Any]:
    inputs: NDArray[Any] = _allocate(encoder, len(rows))
    start = 0
    for feature in encoder.features:
        stop = start + len(feature.names)
        feature.write(columns[feature.column].take(rows), inputs[:, start:stop])
        start = stop
    if encoder.text is not None:
        inputs, texts = inputs.astype(object), columns[encoder.text].take(rows).as_written()
        inputs[:, -1] = texts.lookup(texts.values, "", object)
    return inputs


class MatrixEncoder:
    """`encode_columns` for a block of a matrix. Plain numbers are encoded all at once."""

    def __init__(self, encoder: Encoder) -> None:
        self._names = [name for name in encoder.layout if name != encoder.target]
        self._encoder, self._missing = encoder, (encoder.reading or {}).get("missing", ())
        numbers = [f for f in encoder.features if isinstance(f, NumberFeature)]
        self._plain = len(numbers) == len(encoder.features) and not self._missing
        place = {name: k for k, name in enumerate(self._names)}
        self._places = [place[feature.column] for feature in numbers]
        self._scales = np.array([(f.median, f.spread, f.mean, f.deviation) for f in numbers]).T
        self._flagged = np.flatnonzero([feature.flags_missing for feature in numbers])

    def __call__(self, block: NDArray[Any]) -> NDArray[np.float32]:
        if not self._plain:
            columns = {c.name: c.without(self._missing) for c in array_columns(block, self._names)}
            return encode_columns(self._encoder, columns, np.arange(len(block)))
        exact = np.result_type(block.dtype, np.float32)
        median, spread, mean, deviation = self._scales.astype(exact)
        units = block.take(self._places, axis=1).astype(exact, copy=False)
        missing = np.isnan(units)
        with np.errstate(over="ignore"):
            units -= median
            units /= spread
        units[missing] = 0
        flat = units.reshape(-1)
        far = np.flatnonzero(np.abs(flat) > KNEE)
        beyond = np.minimum(np.abs(flat[far]), np.finfo(exact).max) - KNEE
        flat[far] = np.sign(flat[far]) * (KNEE + np.log1p(beyond))
        units -= mean
        units /= deviation
        if len(self._flagged):
            units = np.insert(units, self._flagged + 1, missing[:, self._flagged], axis=1)
        return units.astype(np.float32, copy=False)


def encode_images(
    encoder: Encoder, images: NDArray[Any], rows: Indices | None = None
) -> NDArray[np.float32]:
    rows = np.arange(len(images)) if rows is None else rows
    inputs = _allocate(encoder, len(rows))
    step = max(1, _BLOCK_VALUES // math.prod(encoder.image_shape))
    for start in range(0, len(rows), step):
        inputs[start : start + step] = images[rows[start : start + step]]
    inputs -= encoder.darkest
    inputs /= encoder.brightest - encoder.darkest
    return np.clip(inputs, 0, 1, out=inputs)


def _allocate(encoder: Encoder, rows: int) -> NDArray[np.float32]:
    limits.check_limit(
        rows * math.prod(encoder.input_shape),
        limits.VALUES,
        "values after encoding (rows × features)",
        "Use fewer rows (data.train_size) or columns (data.drop)",
    )
    return np.zeros((rows, *encoder.input_shape), np.float32)


def _stored_feature(stored: Mapping[str, Any]) -> Feature:
    column, kind = str(stored["column"]), str(stored["kind"])
    if "categories" in stored:
        categories = tuple(map(str, stored["categories"]))
        exact = bool(stored.get("exact", False))
        return CategoryFeature(column=column, kind=kind, categories=categories, exact=exact)
    return NumberFeature(
        column=column,
        kind=kind,
        median=check_number("median", stored["median"]),
        spread=check_number("spread", stored["spread"], above=0),
        mean=check_number("mean", stored["mean"]),
        deviation=check_number("deviation", stored["deviation"], above=0),
        flags_missing=bool(stored["flags_missing"]),
    )
