"""Many runs: the measured gap beside its bounds, plans made before training, and sweeps."""

from typing import TYPE_CHECKING

from itgen._lazy import lazy_exports

if TYPE_CHECKING:
    from itgen.studies.gap import measure_gap
    from itgen.studies.gap_result import GapStudy, Interval
    from itgen.studies.gap_runs import run_gap
    from itgen.studies.learners import Snapshot
    from itgen.studies.plan import TrainingPlan, plan_training
    from itgen.studies.sweep import run_sweep
    from itgen.studies.workers import RunsFailedError

__all__ = [
    "GapStudy",
    "Interval",
    "RunsFailedError",
    "Snapshot",
    "TrainingPlan",
    "measure_gap",
    "plan_training",
    "run_gap",
    "run_sweep",
]

__getattr__ = lazy_exports(
    __name__,
    {
        ".gap": ["measure_gap"],
        ".gap_result": ["GapStudy", "Interval"],
        ".gap_runs": ["run_gap"],
        ".learners": ["Snapshot"],
        ".plan": ["TrainingPlan", "plan_training"],
        ".sweep": ["run_sweep"],
        ".workers": ["RunsFailedError"],
    },
)
