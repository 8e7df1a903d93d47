"""Telling rows in their original units from the encoded rows that a model reads."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from itgen.data.encoding.encoder import Encoder
from itgen.data.encoding.features import CategoryFeature, NumberFeature
from itgen.data.source import Column
from itgen.data.text import quoted
from itgen.errors import InputError, warn

_SAMPLE = 1000
_FEWEST_FOR_SPREAD = 20
_BEYOND_ENCODING = 30  # a value would have to lie 10^11 deviations out
_FIX = "pass them through encoder.encode, or use predict_file"


def check_encoded(encoder: Encoder, inputs: Any) -> None:
    """Refuse rows that `encoder` cannot have produced, and warn of those that it hardly has."""
    if hasattr(inputs, "columns") and tuple(inputs.columns) != encoder.feature_names:
        raise InputError(f"these rows are a table, and not encoded: {_FIX}")
    rows = np.asarray(inputs[:: 1 + len(inputs) // _SAMPLE])
    if encoder.text is not None:
        if rows.dtype.kind not in "OUT" or rows.shape[1:] != encoder.input_shape:
            raise InputError(f"encoded rows end in their text, and these do not: {_FIX}")
        try:
            rows = rows[:, :-1].astype(np.float64)
        except (TypeError, ValueError):
            raise InputError(f"these rows hold words beside their text: {_FIX}") from None
        encoder = replace(encoder, text=None)
        if not encoder.features:
            return
    if rows.dtype.kind not in "biuf" or rows.shape[1:] != encoder.input_shape:
        raise InputError(
            f"encoded rows are numbers shaped {encoder.input_shape}, and these are {rows.dtype} "
            f"shaped {rows.shape[1:]}. If they are in their original units, {_FIX}"
        )
    if len(rows) and (cause := _sign_of_raw_rows(encoder, rows.astype(np.float64))):
        raise InputError(
            f"these rows look as if they were not encoded ({cause}): {_FIX}. If "
            "they are encoded, pass check=False"
        )


def _sign_of_raw_rows(encoder: Encoder, rows: NDArray[np.float64]) -> str | None:
    if encoder.image_shape:
        within = rows.min() >= -1e-3 and rows.max() <= 1 + 1e-3
        return None if within else f"pixels from {rows.min():g} to {rows.max():g}, not 0 to 1"
    columns = dict(zip(encoder.feature_names, np.unique(rows, axis=0).T, strict=True))
    for feature in encoder.features:
        for name in feature.names[not isinstance(feature, CategoryFeature) :]:
            if np.any((columns[name] < 0) | (columns[name] > 1)):
                return f"{quoted(name)} is not within 0 and 1"
    numbers = [feature for feature in encoder.features if isinstance(feature, NumberFeature)]
    if not numbers:
        return None
    given = np.stack([columns[feature.column] for feature in numbers])
    size, far = np.median(np.abs(given), axis=1), 2 + 6 / math.sqrt(given.shape[1])
    cause = f"{quoted(numbers[size.argmax()].column)} is about {size.max():.3g}, not near 0"
    if size.max() > _BEYOND_ENCODING:
        return cause
    # Features are sorted by name, but raw rows are likely to be in the file's order.
    place = {name: k for k, name in enumerate(encoder.layout)}
    in_file = sorted(numbers, key=lambda feature: place.get(feature.column, 0))
    for order in dict.fromkeys([tuple(numbers), tuple(in_file)]):
        # Encoding raw rows makes them typical, whereas encoding them twice moves them far out.
        again = np.stack([_encoded(*pair) for pair in zip(order, given, strict=True)])
        size_again = np.median(np.abs(again), axis=1)
        if size.max() > far > size_again.max() and size.mean() > 2 * size_again.mean():
            return cause
        if given.shape[1] >= _FEWEST_FOR_SPREAD and _misfit(given) > 0.3 and _misfit(again) < 0.1:
            warn(f"These rows are distributed like rows that were not encoded. If so, {_FIX}.")
            break
    return None


def _encoded(feature: NumberFeature, values: NDArray[np.float64]) -> NDArray[np.float32]:
    out = np.zeros((len(values), len(feature.names)), np.float32)
    feature.write(Column(feature.column, values), out)
    return out[:, 0]


def _misfit(columns: NDArray[Any]) -> float:
    """How far the columns are from a mean of 0 and a deviation of 1."""
    return float(np.mean(columns.mean(1) ** 2 + (columns.std(1) - 1) ** 2))
