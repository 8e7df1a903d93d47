"""Weka's ARFF files, dense or sparse."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import arff

from itgen.data.readers.opening import open_text
from itgen.data.tables.grid import USUAL_TARGETS, Grid, Hints, arrow_column, check_size, typed_grid
from itgen.data.text import fold, printable, tidy
from itgen.errors import InputError

_ATTRIBUTE = re.compile(r"""(?i)(\s*@attribute)\s+('.*?'|".*?"|[^\s{]+)\s*(.*)""")


def read(path: Path, name: str, hints: Hints) -> Grid:
    with open_text(path, name, hints.encoding) as lines:
        try:
            content = arff.load(_with_plain_types(lines))
        except arff.ArffException as error:
            raise InputError(
                f"{name} is no valid ARFF file: {printable(str(error), 200)} Correct that line, or "
                "copy the file again if it is truncated"
            ) from None
    attributes = [(tidy(title), kind) for title, kind in content["attributes"]]
    check_size(name, len(content["data"]), len(attributes))
    columns = [arrow_column(list(cells)) for cells in zip(*content["data"], strict=True)]
    titles = [title for title, _ in attributes]
    grid = typed_grid(name, titles if columns else [], columns)
    grid.nominal = {x: tuple(map(tidy, kind)) for x, kind in attributes if isinstance(kind, list)}
    grid.target = next((title for title in titles if fold(title) in USUAL_TARGETS), titles[-1])
    return grid


def _with_plain_types(lines: Iterable[str]) -> Iterator[str]:
    """The library reads no dates, and would cut a fraction in an `integer` column short."""
    for line in lines:
        if match := _ATTRIBUTE.match(line):
            kind = re.sub(r"(?i)^date\b.*", "string", match[3].strip())
            kind = re.sub(r"(?i)^(integer|real|numeric)\b.*", "numeric", kind)
            line = f"{match[1]} {match[2]} {kind}"
        yield line.strip()
