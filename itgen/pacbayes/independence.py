"""Whether a prior and its feature map are independent of the rows that are to be certified."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from itgen.data.overlap import Sketch, Values
from itgen.errors import InputError


def compare_rows(
    sketches: Sequence[Sketch], values: Values, ids: np.ndarray, *, prior: str
) -> tuple[list[Sketch], bool]:
    """Refuse edited copies of the rows in `sketches`, among the first rows of `values`.

    Returns the sketches with these `ids` cleared, and whether such copies are ruled out.
    """
    compared, ruled_out = [], True
    for sketch in sketches:
        if len(rows := np.flatnonzero(~np.isin(ids, sketch.cleared))):
            if count := sketch.copies(values, rows):
                raise InputError(
                    f"{prior} saw about {count:,} of these {len(ids):,} rows, before their columns "
                    "or labels were changed, so they can't be certified: use rows that it never "
                    "saw, or learn a new prior on a part of these"
                )
            ruled_out = ruled_out and sketch.rules_out(values, rows)
        compared.append(dataclasses.replace(sketch, cleared=np.union1d(sketch.cleared, ids)))
    return compared, ruled_out
