"""JSON Lines: one object on each line."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from itgen.data.readers.opening import open_text
from itgen.data.tables.grid import Grid, Hints, arrow_column, typed_grid
from itgen.data.text import tidy


def read(path: Path, name: str, hints: Hints) -> Grid:
    # A copy that Arrow owns: its reading thread can abort Python at exit if it holds ours.
    copy, numbers, problems, longest = pa.BufferOutputStream(), [], list[str](), 0
    with open_text(path, name, hints.encoding) as lines:
        for number, line in enumerate(lines, 1):
            if line.strip():
                longest = max(longest, copy.write(line.strip().encode() + b"\n"))
                numbers.append(number)
    text, table = copy.getvalue(), None
    options = pyarrow.json.ReadOptions(use_threads=False, block_size=max(2**24, 2 * longest))
    with contextlib.suppress(pa.ArrowException):
        table = pyarrow.json.read_json(pa.BufferReader(text), options)
    if table is None or len(table) != len(numbers):
        rows = dict(_objects(text.to_pybytes().splitlines(), numbers, name, problems))
        keys, numbers = dict.fromkeys(key for row in rows.values() for key in row), list(rows)
        table = pa.table({x: arrow_column([row.get(x) for row in rows.values()]) for x in keys})
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    grid = typed_grid(name, list(map(tidy, table.column_names)), table.columns)
    grid.lines, grid.unit, grid.problems = np.array(numbers, np.int64), "line", problems
    return grid


def _objects(
    lines: list[bytes], numbers: list[int], name: str, problems: list[str]
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Line by line, since Arrow takes no key whose values differ in type, and names no line."""
    for number, line in zip(numbers, lines, strict=True):
        try:
            if isinstance(row := json.loads(line), dict):
                yield number, row
                continue
            cause = "it holds another kind of value"
        except json.JSONDecodeError as error:
            cause = f"{error.msg} at character {error.colno}"
        problems.append(
            f"{name}, line {number} is no JSON object ({cause}): write each row as one object on "
            "one line, or copy the file again if it is truncated"
        )
