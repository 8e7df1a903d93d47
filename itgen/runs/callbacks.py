"""What a run adds to the Trainer: its checkpoints, a clean stop, and a progress bar."""

import time
from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from itgen.core.ranks import Ranks
from itgen.runs.signals import SignalFlag
from itgen.theory.bound import format_bound

_SAVE_FAILED = 1000


class Keeper(pl.Callback):
    """Saves between steps, and has all ranks stop together for a signal or a failed save."""

    def __init__(self, save: Callable[[], None], *, seconds: float) -> None:
        self._save, self._seconds = save, seconds
        self._saved_at = time.monotonic()
        self._group: Any = None
        self.flag = SignalFlag()
        self.stopped_by = 0

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        # Lightning is about to set a handler that would talk to the other ranks out of turn. Ours
        # replaces it at once, and is set before it too, so as to restore the user's in the end.
        connector = vars(trainer)["_signal_connector"]
        register = connector.register_signal_handlers

        def register_ours() -> None:
            self.flag.install()
            register()
            self.flag.install()

        connector.register_signal_handlers = register_ours

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if Ranks.current().size > 1 and dist.get_backend() != "gloo":
            # The flag then travels between hosts, without waiting for a device.
            self._group = dist.new_group(backend="gloo")

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        last = pl_module.steps_done >= pl_module.steps
        due = last or time.monotonic() - self._saved_at >= self._seconds
        stop = self._agree(trainer, save=due, status=self.flag.received)
        if stop:
            self._agree(trainer, save=True, status=0)
            self.stopped_by = stop
            pl_module.interrupted = trainer.should_stop = True

    def _agree(self, trainer: Any, *, save: bool, status: int) -> int:
        failure = None
        if save and trainer.is_global_zero:
            try:
                self._save()
            except OSError as error:
                failure, status = error, _SAVE_FAILED
            self._saved_at = time.monotonic()
        if trainer.world_size > 1:
            shared = torch.tensor(status)
            dist.all_reduce(shared, dist.ReduceOp.MAX, group=self._group)
            status = int(shared)
        if status == _SAVE_FAILED:
            raise failure or OSError("the first rank could not save the checkpoint")
        return status


class ProgressBar(pl.Callback):
    """Counts the whole run's steps, across resumes, and shows the tightest bounds."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._progress = Progress(
            TextColumn("{task.description}"),
            BarColumn(bar_width=16),
            MofNCompleteColumn(),
            TimeRemainingColumn(elapsed_when_finished=True, compact=True),
            TextColumn("{task.fields[bounds]}"),
            console=Console(stderr=True),
            refresh_per_second=4,
        )

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._task = self._progress.add_task(
            self._label, total=pl_module.steps, completed=pl_module.steps_done, bounds=""
        )
        self._progress.start()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        figures = trainer.progress_bar_metrics
        bounds = "  ".join(f"{label} {format_bound(x, 3)}" for label, x in figures.items())
        self._progress.update(self._task, completed=pl_module.steps_done, bounds=bounds)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._progress.stop()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._progress.live.is_started:
            self._progress.stop()
