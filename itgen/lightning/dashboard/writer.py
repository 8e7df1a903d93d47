"""Sending a run's figures to its loggers."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter

from itgen.lightning.dashboard import cards, hparams
from itgen.lightning.dashboard.charts import Charts
from itgen.lightning.dashboard.placement import Placement
from itgen.theory import Report


def _add(writer: SummaryWriter, summaries: Iterable[tuple[int, Summary]]) -> None:
    file = writer._get_file_writer()
    for step, summary in summaries:
        file.add_summary(summary, step)


def _writer_of(logger: Any) -> SummaryWriter | None:
    writer = getattr(logger, "experiment", logger)
    return writer if isinstance(writer, SummaryWriter) else None


def _arrays(columns: Mapping[str, Any]) -> dict[str, np.ndarray]:
    return {tag: np.atleast_1d(np.asarray(x, dtype=np.float64)) for tag, x in columns.items()}


class Dashboard:
    """Writes with explicit step numbers; `self.log` would skip steps and average running totals.

    Args:
        loggers: Lightning loggers or `SummaryWriter`s; none on ranks other than the first.
        steps: the last step that is planned, if known.
        every: the steps between the points that `steps` adds to a chart.
        placement: for loggers that carry none.
    """

    def __init__(
        self,
        loggers: Iterable[Any],
        *,
        steps: int | None = None,
        every: int = 1,
        placement: Placement | None = None,
    ) -> None:
        self._boards: list[tuple[SummaryWriter, Charts, Placement]] = []
        self._others: list[Any] = []
        self._every = every
        self._last_step: dict[str, np.ndarray] = {}
        for logger in loggers:
            if (writer := _writer_of(logger)) is None:
                self._others.append(logger)
                continue
            own = vars(logger).get("placement")
            own = own if isinstance(own, Placement) else placement or Placement()
            self._boards.append((writer, Charts(str(writer.get_logdir()), own, steps), own))

    @staticmethod
    def announce(trainer: Any, tags: Iterable[str]) -> None:
        """Before Lightning logs the hyperparameters: keep columns for these final figures."""
        metrics = [f"final/{tag}" for tag in tags]
        for logger in trainer.loggers if trainer.is_global_zero else []:
            if (writer := _writer_of(logger)) is not None:
                columns = hparams.columns_before_lightning(trainer, logger, metrics)
                _add(writer, [] if columns is None else [(0, columns)])

    def steps(self, columns: Mapping[str, Any]) -> None:
        """Like `scalars`, for the figures of every step, of which the charts get only some."""
        if (self._boards or self._others) and len(columns["step"]):
            self._log(rows := _arrays(columns))
            self.draw(rows, self._every)
            self._last_step = {tag: values[-1:] for tag, values in rows.items()}

    def scalars(self, columns: Mapping[str, Any]) -> None:
        """Log each column beside `step` under its tag, and draw the charts made of them."""
        if self._boards or self._others:
            self._log(rows := _arrays(columns))
            self.draw(rows)

    def draw(self, columns: Mapping[str, Any], every: int = 1) -> None:
        """Only the charts, without the tags themselves."""
        for writer, charts, _ in self._boards:
            _add(writer, charts.draw(_arrays(columns), every))

    def level(self, figures: Mapping[str, float]) -> None:
        """Draw a part of a comparison that has only final figures."""
        for writer, charts, _ in self._boards:
            _add(writer, charts.level(_arrays(figures)))

    def _log(self, columns: Mapping[str, np.ndarray]) -> None:
        tags = [tag for tag in columns if tag != "step"]
        table = np.stack([columns[tag] for tag in ("step", *tags)], axis=1).tolist()
        for step, *values in table:
            row = {tag: x for tag, x in zip(tags, values, strict=True) if not math.isnan(x)}
            self._log_row(int(step), row)
            for logger in self._others:
                logger.log_metrics(row, step=int(step))

    def _log_row(self, step: int, row: Mapping[str, float]) -> None:
        # One event for the whole step: an event for each scalar costs as much as a step does.
        summary = Summary()
        for tag, value in row.items():
            summary.value.add(tag=tag, simple_value=value)
        for writer, *_ in self._boards:
            _add(writer, [(step, summary)])

    def hyperparameters(self, settings: Mapping[str, Any]) -> None:
        """TensorBoard gets them from `conclude`, beside the final figures."""
        for logger in self._others if settings else ():
            logger.log_hyperparams(hparams.plain(settings))

    def histograms(self, histograms: Sequence[tuple[int, str, torch.Tensor]]) -> None:
        for writer, *_ in self._boards:
            for step, tag, values in histograms:
                writer.add_histogram(tag, values.cpu().numpy(), step, bins=30)

    def card(self, text: str, step: int) -> None:
        for writer, *_ in self._boards:
            writer.add_text("bounds", text, step)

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
        for writer, _, placement in self._boards:
            _add(writer, [(0, summary) for summary in hparams.row(settings, final, placement)])
        self._log_row(report.steps, final)
        self.flush()

    def flush(self) -> None:
        for writer, *_ in self._boards:
            writer.flush()
