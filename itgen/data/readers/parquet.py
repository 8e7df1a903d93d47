"""Parquet files."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet

from itgen.data import limits
from itgen.data.tables.grid import Grid, Hints, check_size, typed_grid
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
    # The others are the row labels of a pandas frame.
    kept = [k for k, x in enumerate(table.column_names) if not x.startswith("__index_level_")]
    table = table.select(kept)
    return typed_grid(name, list(map(tidy, table.column_names)), table.columns)
