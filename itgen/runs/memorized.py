"""The rows that a run memorized most, by their numbers in the user's file or by their images."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path

from itgen._files import write_bytes
from itgen._spreadsheets import as_cell
from itgen.data import Split

_MOST_ROWS = 1000


def write_memorized(path: Path, memorized: Sequence[tuple[int, float]], split: Split) -> None:
    """`memorized` has positions in the training rows. Without any, an earlier file is removed."""
    if not memorized or split.train_lines is None:
        return path.unlink(missing_ok=True)
    writer = csv.writer(buffer := io.StringIO(), lineterminator="\n")
    writer.writerow(["row", "target", "information_nats"])
    # A row whose label is no class had no gradient, and so is left out here.
    for position, nats in (entry for entry in memorized[:_MOST_ROWS] if entry[1] > 0):
        target = split.train.targets[position]
        shown = as_cell(split.classes[target]) if split.classes else float(target)
        writer.writerow([as_cell(str(split.train_lines[position])), shown, f"{nats:.6g}"])
    write_bytes(path, buffer.getvalue().encode())
