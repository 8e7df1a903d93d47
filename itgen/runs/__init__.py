"""One run of each method, from a config to a run folder."""

from typing import TYPE_CHECKING

from itgen._lazy import lazy_exports

if TYPE_CHECKING:
    from itgen.config.loading import load_config
    from itgen.config.schema import Config
    from itgen.runs.compare import run_comparison
    from itgen.runs.folder import RunFolder
    from itgen.runs.in_folder import run_pacbayes, run_sgld
    from itgen.runs.predictor import Predictor
    from itgen.runs.signals import StoppedError

__all__ = [
    "Config",
    "Predictor",
    "RunFolder",
    "StoppedError",
    "load_config",
    "run_comparison",
    "run_pacbayes",
    "run_sgld",
]

__getattr__ = lazy_exports(
    __name__,
    {
        ".compare": ["run_comparison"],
        "itgen.config.schema": ["Config"],
        "itgen.config.loading": ["load_config"],
        ".folder": ["RunFolder"],
        ".predictor": ["Predictor"],
        ".in_folder": ["run_pacbayes", "run_sgld"],
        ".signals": ["StoppedError"],
    },
)
