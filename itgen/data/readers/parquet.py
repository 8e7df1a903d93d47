"""Parquet files."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from itgen.data import limits
from itgen.data.tables.grid import Grid, Hints, check_size
from itgen.data.text import tidy


def read(path: Path, name: str, hints: Hints) -> Grid:
    with pa.OSFile(str(path)) as handle:
        file = pyarrow.parquet.ParquetFile(handle)
        check_size(name, file.metadata.num_rows, file.metadata.num_columns)
        unpacked = (file.metadata.row_group(i) for i in range(file.metadata.num_row_groups))
        limits.check_limit(
            sum(group.total_byte_size for group in unpacked),
            limits.FILE_BYTES,
            f"bytes in {name} when unpacked",
            "Save a random sample",
        )
        table = file.read(use_threads=False)
    columns = [
        part
        for title, cells in zip(table.column_names, table.columns, strict=True)
        if not title.startswith("__index_level_")  # the row labels of a pandas frame
        for part in _flattened(tidy(title), cells, name)
    ]
    check_size(name, len(table), len(columns))
    titles, cells = [title for title, _ in columns], [cells for _, cells in columns]
    return Grid(name, titles, cells, np.arange(1, len(table) + 1))


def _flattened(title: str, cells: Any, name: str) -> list[tuple[str, Any]]:
    """One column, or one for each entry of a column of equally long lists (an embedding)."""
    kind = cells.type
    if pa.types.is_dictionary(kind):
        return [(title, cells.cast(kind.value_type))]
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        lengths = pc.unique(pc.list_value_length(cells)).drop_null().to_pylist()
        if len(lengths) == 1 and lengths[0]:
            check_size(name, len(cells), lengths[0])
            return [(f"{title}_{i}", pc.list_element(cells, i)) for i in range(lengths[0])]
    return [(title, cells)]
