"""LIBSVM (SVMlight) files: a label, then index:value for each value other than 0."""

import io
from pathlib import Path

import numpy as np
from sklearn.datasets import load_svmlight_file

from itgen.data.readers import delimited
from itgen.data.readers.opening import open_text
from itgen.data.tables.grid import Grid, Hints, arrow_column, check_size, typed_grid
from itgen.data.text import printable
from itgen.errors import InputError

_PREFIX = "feature_"


def read(path: Path, name: str, hints: Hints) -> Grid:
    if hints.rules == 1:
        return delimited.read(path, name, hints)
    with open_text(path, name, hints.encoding) as lines:
        # Rows to predict on may lack their label.
        text = [f"nan {x}" if ":" in "".join(x.partition("#")[0].split()[:1]) else x for x in lines]
    try:
        matrix, labels, queries = _parse(text)
    except ValueError as error:
        raise InputError(
            f"{name}, line {_first_faulty(text)} is not in the LIBSVM format "
            f"({printable(str(error), 100)}): write a label, then index:value pairs in rising order"
        ) from None
    # A column that a short file never mentions is 0 there.
    known = [int(x.removeprefix(_PREFIX)) for x in hints.known_names if x.startswith(_PREFIX)]
    indices = np.union1d(matrix.indices, np.array(known, int))
    check_size(name, len(labels), len(indices) + 1)
    matrix.resize(len(labels), max([0, *indices]) + 1)
    columns = {"label": labels} | ({"qid": queries} if len(queries) == len(labels) else {})
    values = matrix[:, indices].toarray(order="F").T
    columns |= {f"{_PREFIX}{index}": cells for index, cells in zip(indices, values, strict=True)}
    return typed_grid(name, list(columns), list(map(arrow_column, columns.values())))


def _parse(lines: list[str]) -> tuple:
    file = io.BytesIO("".join(lines).encode())
    return load_svmlight_file(file, zero_based=True, query_id=True)


def _first_faulty(lines: list[str]) -> int:
    """The library names no line, so it is found by halving."""
    low, high = 0, len(lines)
    while high - low > 1:
        try:
            _parse(lines[low : (middle := (low + high) // 2)])
            low = middle
        except ValueError:
            high = middle
    return low + 1
