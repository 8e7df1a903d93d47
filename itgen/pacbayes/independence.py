"""Whether a prior and its feature map are independent of the rows that are to be certified."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from itgen.data.overlap import Sketch, Values
from itgen.errors import InputError
from itgen.pacbayes.posteriors.base import Posterior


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


def check_unseen(model: Posterior, ids: np.ndarray | None) -> None:
    """Refuse rows that the prior or the feature map saw, or may have seen."""
    if not model.seen.size:
        return
    if ids is None:
        raise InputError(
            "the prior was learned, so the certified rows need ids to show that it never saw "
            "them: pass the rows that learn_prior returned, or (inputs, labels, ids)"
        )
    if count := int(np.isin(ids, model.seen).sum()):
        raise InputError(
            f"the prior or the feature map saw {count:,} of these {len(ids):,} rows, so they "
            "can't be certified: pass only rows that neither saw"
        )
