"""The logger of a run in its folder."""

from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import Logger

from itgen.lightning.dashboard.events import EventFile
from itgen.lightning.dashboard.placement import Placement


class PlacedLogger(Logger):
    """Tells a `Dashboard` where to write. Lightning itself logs nothing in such a run."""

    def __init__(self, folder: Path, placement: Placement) -> None:
        super().__init__()
        self.experiment, self.placement = EventFile(str(folder)), placement

    @property
    def name(self) -> str:
        return self.placement.title

    @property
    def version(self) -> str:
        return ""

    def log_metrics(self, *_: Any, **__: Any) -> None:
        pass

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        pass
