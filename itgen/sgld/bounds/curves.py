"""The ledger's steps under the names that the record and the dashboard use."""

import numpy as np

from itgen.sgld.bounds.information import Tally, unit_gaps

_STATISTICS = ("lr", "noise_std", "loss", "gradient_norm", "clipped_share", "batch_size")


def step_curves(
    tally: Tally, *, n: int, sub_gaussian: float, picked: bool = False
) -> dict[str, np.ndarray]:
    """The steps that `tally` has not seen yet. A curve that is NaN throughout is left out.

    For a run that was `picked` among candidates only the certificate's divergence is kept.
    """
    stretch = tally.advance()
    rows = stretch.rows
    curves = {f"train/{name}": rows[name] for name in _STATISTICS}
    if picked:
        curves["information/certificate"] = stretch.totals["folds"]
    else:
        gaps = unit_gaps(rows, stretch.totals, tally.ledger.setup, n)
        for name, total in stretch.totals.items():
            curves[f"information/{name}"] = total
            curves[f"information_step/{name}"] = stretch.increments[name] + 0 * total
            curves[f"gap_bound/{name}"] = gaps[name] * sub_gaussian
    return {"step": rows["step"]} | {k: v for k, v in curves.items() if not np.isnan(v).all()}
