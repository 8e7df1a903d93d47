"""What a run shows in TensorBoard. Other loggers get the same scalars."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from itgen.theory.bound import ESTIMATE_MEANING, KIND_MEANINGS, Report, format_bound

_USEFUL = "(?!pensia$|gradient_norm$).*"
LAYOUT = {
    "Generalization": {
        "Certified risk and measured errors": [
            "Multiline",
            ["^certificate/risk$", "^error/t.*", "^leave_one_out/risk$"],
        ],
        "Gap bounds and measured gap": [
            "Multiline",
            [f"^gap_bound/{_USEFUL}", "^measured_gap$", "^leave_one_out/gap$"],
        ],
        "With the textbook bounds": ["Multiline", ["^gap_bound/.*", "^measured_gap$"]],
        "Information in nats": ["Multiline", [f"^information/{_USEFUL}"]],
    }
}


def as_markdown_text(text: str) -> str:
    """`text` as entities, which neither Markdown nor HTML will interpret."""
    return re.sub(r"[^A-Za-z0-9 ,.;]", lambda m: f"&#{ord(m[0])};", " ".join(text.split()))


def text_card(report: Report) -> str:
    # Sentences go below the table, where they cannot squeeze its numbers.
    table = ["| bound | kind | nats | expected gap | risk |", "|---" * 5 + "|"]
    for name, bound in report.bounds.items():
        figures = [format_bound(x) for x in (bound.information, bound.gap, bound.risk)]
        kind = bound.kind + " (vacuous)" * bound.vacuous
        kind += "" if bound.delta is None else f", δ = {bound.delta:g}"
        table.append(f"| {' | '.join(map(as_markdown_text, [name, kind, *figures]))} |")
    for name, estimate in report.estimates.items():
        cells = [name, "no bound", "-", f"{estimate.gap:.4g}", f"{estimate.risk:.4g}"]
        table.append(f"| {' | '.join(map(as_markdown_text, cells))} |")
    lists = {
        "Conditions": {name: bound.conditions for name, bound in report.bounds.items()},
        "Unavailable": report.unavailable,
        "Kinds": KIND_MEANINGS | ({"no bound": ESTIMATE_MEANING} if report.estimates else {}),
    }
    parts = [*(f"**Warning:** {as_markdown_text(x)}" for x in report.warnings), "\n".join(table)]
    for title, entries in lists.items():
        items = [f"- {as_markdown_text(f'{name}: {text}.')}" for name, text in entries.items()]
        parts += [f"**{title}**", "\n".join(items)] if items else []
    return "\n\n".join([*parts, *map(as_markdown_text, report.notes)])


def _plain(settings: Mapping[str, Any]) -> dict[str, Any]:
    plain = {k: v if isinstance(v, int | float | str) else str(v) for k, v in settings.items()}
    return {k: v for k, v in plain.items() if settings[k] is not None and v != "[]"}


def _add_summary(writer: SummaryWriter, summary: Summary, step: int | None = None) -> None:
    writer._get_file_writer().add_summary(summary, step)


class Dashboard:
    """Writes with explicit step numbers; `self.log` would skip steps and average running totals.

    Args:
        loggers: Lightning loggers or `SummaryWriter`s; none on ranks other than the first.
    """

    def __init__(self, loggers: Iterable[Any]) -> None:
        self._writers: list[SummaryWriter] = []
        self._others: list[Any] = []
        for logger in loggers:
            writer = getattr(logger, "experiment", logger)
            if isinstance(writer, SummaryWriter):
                self._writers.append(writer)
                writer.add_custom_scalars(LAYOUT)
            else:
                self._others.append(logger)

    def scalars(self, columns: Mapping[str, Any]) -> None:
        if not (self._writers or self._others):
            return
        tags = [tag for tag in columns if tag != "step"]
        table = np.stack([columns[tag] for tag in ("step", *tags)], axis=1).tolist()
        for step, *values in table:
            row = {tag: x for tag, x in zip(tags, values, strict=True) if not math.isnan(x)}
            # One event for the whole step: an event for each scalar costs as much as a step does.
            summary = Summary()
            for tag, value in row.items():
                summary.value.add(tag=tag, simple_value=value)
            for writer in self._writers:
                _add_summary(writer, summary, int(step))
            for logger in self._others:
                logger.log_metrics(row, step=int(step))

    def hyperparameters(self, settings: Mapping[str, Any]) -> None:
        """TensorBoard gets them from `conclude`, beside the final figures."""
        for logger in self._others if settings else ():
            logger.log_hyperparams(_plain(settings))

    def histograms(self, histograms: Sequence[tuple[int, str, torch.Tensor]]) -> None:
        for writer in self._writers:
            for step, tag, values in histograms:
                writer.add_histogram(tag, values.cpu().numpy(), step, bins=30)

    def conclude(
        self, report: Report, settings: Mapping[str, Any], figures: Mapping[str, float]
    ) -> None:
        """The text card, and the hyperparameters with the final figures."""
        final = {f"final/{tag}": x for tag, x in figures.items()}
        final |= {
            f"final/gap_bound/{k}": b.gap for k, b in report.bounds.items() if b.gap is not None
        }
        for writer in self._writers:
            writer.add_text("bounds", text_card(report), report.steps)
            for summary in hparams(_plain(settings), final):
                _add_summary(writer, summary)
            for tag, value in final.items():
                writer.add_scalar(tag, value, report.steps)
        self.flush()

    def flush(self) -> None:
        for writer in self._writers:
            writer.flush()
