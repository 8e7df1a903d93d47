"""Sending a run's figures to its loggers."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter, summary

from itgen.lightning.dashboard import cards, hparams
from itgen.lightning.dashboard.charts import Charts
from itgen.lightning.dashboard.events import EventFile, LoggersFile
from itgen.lightning.dashboard.placement import Placement
from itgen.theory import Report


def _file_of(logger: Any) -> EventFile | LoggersFile | None:
    target = getattr(logger, "experiment", logger)
    if isinstance(target, SummaryWriter):
        return LoggersFile(target)
    return target if isinstance(target, EventFile) else None


def _scalars(row: Mapping[str, float]) -> Summary:
    """One event for the whole step: an event for each scalar costs as much as a step does."""
    scalars = Summary()
    for tag, value in row.items():
        scalars.value.add(tag=tag, simple_value=value)
    return scalars


def _arrays(columns: Mapping[str, Any]) -> dict[str, np.ndarray]:
    return {tag: np.array(x, dtype=np.float64, ndmin=1, copy=None) for tag, x in columns.items()}


class Dashboard:
    """Writes with explicit step numbers; `self.log` would skip steps and average running totals.

    Args:
        loggers: Lightning loggers or `SummaryWriter`s; none on ranks other than the first.
        steps: the last step that is planned, if known.
        every: the steps between the points that `steps` adds to a chart.
    """

    def __init__(
        self,
        loggers: Iterable[Any],
        *,
        steps: int | None = None,
        every: int = 1,
    ) -> None:
        self._boards: list[tuple[EventFile | LoggersFile, Charts, Placement]] = []
        self._others: list[Any] = []
        self._every = every
        self._first_step: dict[str, float] = {}
        self._last_step: dict[str, np.ndarray] = {}
        for logger in loggers:
            if (file := _file_of(logger)) is None:
                self._others.append(logger)
            else:
                placement = logger.placement if isinstance(file, EventFile) else Placement()
                self._boards.append((file, Charts(file.folder, placement, steps), placement))

    @staticmethod
    def announce(trainer: Any, tags: Iterable[str]) -> None:
        """Before Lightning logs the hyperparameters: keep columns for these final figures."""
        metrics = [f"final/{tag}" for tag in tags]
        for logger in trainer.loggers if trainer.is_global_zero else []:
            columns = hparams.columns_before_lightning(trainer, logger, metrics)
            if columns is not None and (file := _file_of(logger)) is not None:
                file.write([(0, columns)])

    def steps(self, columns: Mapping[str, Any]) -> None:
        """Like `scalars`, for the figures of every step, of which the charts get only some."""
        if (self._boards or self._others) and len(columns["step"]):
            self._log(rows := _arrays(columns), self._every)
            if rows["step"][0] == 1 and "train/noise_std" in rows:
                self._first_step[hparams.FIRST_NOISE] = float(rows["train/noise_std"][0])
            self._last_step = {tag: values[-1:] for tag, values in rows.items()}

    def scalars(self, columns: Mapping[str, Any]) -> None:
        """Log each column beside `step` under its tag, and draw the charts made of them."""
        if self._boards or self._others:
            self._log(_arrays(columns), 1)

    def draw(self, columns: Mapping[str, Any], every: int = 1) -> None:
        """Only the charts, without the tags themselves."""
        for file, charts, _ in self._boards:
            file.write(charts.draw(_arrays(columns), every))

    def level(self, figures: Mapping[str, float]) -> None:
        """Draw a part of a comparison that has only final figures."""
        for file, charts, _ in self._boards:
            file.write(charts.level(_arrays(figures)))

    def _log(self, columns: Mapping[str, np.ndarray], every: int) -> None:
        tags, summaries = [tag for tag in columns if tag != "step"], []
        table = np.array([columns[tag] for tag in ("step", *tags)]).T.tolist()
        for step, *values in table:
            row = {tag: x for tag, x in zip(tags, values, strict=True) if not math.isnan(x)}
            summaries.append((int(step), _scalars(row)))
            for logger in self._others:
                logger.log_metrics(row, step=int(step))
        for file, charts, _ in self._boards if summaries else ():
            file.write([*summaries, *charts.draw(columns, every)])

    def hyperparameters(self, settings: Mapping[str, Any]) -> None:
        """TensorBoard gets them from `conclude`, beside the final figures."""
        for logger in self._others if settings else ():
            logger.log_hyperparams(hparams.plain(settings))

    def histograms(self, histograms: Sequence[tuple[int, str, torch.Tensor]]) -> None:
        for file, *_ in self._boards:
            file.write([(step, summary.histogram(tag, x.cpu(), 30)) for step, tag, x in histograms])

    def card(self, text: str, step: int, tag: str = "bounds") -> None:
        for file, *_ in self._boards:
            file.write([(step, summary.text(tag, text))])

    def conclude(
        self, report: Report, settings: Mapping[str, Any], figures: Mapping[str, float]
    ) -> None:
        """The text card, and the hyperparameters with the final figures."""
        if not self._boards:
            return
        if self._last_step:  # A run may stop between two points of its charts.
            self.draw(self._last_step)
        tables = cards.tables_of(report, figures.get("error/test"))
        self.card(cards.text_card(report, tables=tables), report.steps)
        final = hparams.final_figures(report, figures)
        for file, _, placement in self._boards:
            row = hparams.row(report, {**settings, **self._first_step}, final, placement)
            file.write([*((0, part) for part in row), (report.steps, _scalars(final))])
        self.flush()

    def flush(self) -> None:
        for file, *_ in self._boards:
            file.flush()
