"""Checks of the conditions that every bound on a model and a dataset rests on."""

from itgen.core.guards.edits import EDITED, RowWatch
from itgen.core.guards.mixing import MixingError, check_examples_stay_apart
from itgen.core.guards.objective import check_objective
from itgen.core.guards.repeats import check_repeats, check_shared_rows, row_marks
from itgen.core.guards.start import check_start
from itgen.core.guards.state import (
    check_layers,
    check_modes_keep_weights,
    evaluation_mode,
    trial_weights,
)
from itgen.core.guards.targets import check_targets_stay_out

__all__ = [
    "EDITED",
    "MixingError",
    "RowWatch",
    "check_examples_stay_apart",
    "check_layers",
    "check_modes_keep_weights",
    "check_objective",
    "check_repeats",
    "check_shared_rows",
    "check_start",
    "check_targets_stay_out",
    "evaluation_mode",
    "row_marks",
    "trial_weights",
]
