"""A report's figures, where Lightning's callbacks and checkpoints find them."""

import math
import re
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from itgen.core.checksums import digest
from itgen.theory import Report

CERTIFICATE = "certificate/risk"
_NAMED_BOUND = re.compile(r"\{((?:certificate|risk_estimate|gap_bound|information)/\w+)")
_STOPPED = (
    "Your code stopped the run through trainer.should_stop. If it chose that step by the results, "
    "THE BOUNDS ON THE EXPECTED GAP DO NOT HOLD, since they need a fixed number of steps. A "
    "certificate holds at every step."
)


def report_figures(report: Report) -> dict[str, float]:
    """The training error and each bound's risk, by tag."""
    figures = {} if report.train_error is None else {"error/train": report.train_error}
    for name, bound in report.bounds.items():
        if bound.risk is not None:
            tag = CERTIFICATE if bound.kind == "certificate" else f"risk_estimate/{name}"
            figures[tag] = bound.risk
    return figures


def followers(trainer: Any) -> list[Any]:
    """The callbacks that stop a run, or pick its checkpoint, by a metric."""
    callbacks = [*trainer.early_stopping_callbacks, *trainer.checkpoint_callbacks]
    return [c for c in callbacks if getattr(c, "monitor", None) not in (None, "step", "epoch")]


def stop_warnings(trainer: Any) -> list[str]:
    """For a run that has ended early. A timer reads no results, and `EarlyStopping` is known."""
    timers = (c for c in trainer.callbacks if hasattr(c, "time_remaining"))
    timed_out = any((left := c.time_remaining()) is not None and left <= 0 for c in timers)
    return [_STOPPED] * (
        trainer.should_stop and not (timed_out or trainer.early_stopping_callbacks)
    )


def named_bounds(callback: Any) -> set[str]:
    """The tags of bounds in a checkpoint's pattern for file names."""
    return set(_NAMED_BOUND.findall(getattr(callback, "filename", None) or ""))


def blank_named_bounds(trainer: Any) -> None:
    """Lightning would name a file by an earlier step's value, or by 0 if it has none."""
    for callback in trainer.checkpoint_callbacks:
        for tag in named_bounds(callback):
            trainer.callback_metrics[tag] = torch.tensor(math.nan, dtype=torch.float64)


def checkpoint_is_due(trainer: Any, tags: Container[str] | None = None) -> bool:
    """Whether a checkpoint is saved now that names a bound, or follows any metric or `tags`."""
    readers = [c for c in followers(trainer) if tags is None or c.monitor in tags]
    readers += filter(named_bounds, trainer.checkpoint_callbacks)
    periods = (vars(callback).get("_every_n_train_steps") for callback in readers)
    return any(period and trainer.global_step % period == 0 for period in periods)


def publish(trainer: Any, figures: Mapping[str, float], before: Mapping[str, float]) -> None:
    """Replace the figures of `before` in `callback_metrics`. `self.log` would round and average."""
    followed = {callback.monitor for callback in followers(trainer)}
    for tag in {*before, CERTIFICATE} - set(figures):
        trainer.callback_metrics.pop(tag, None)
        if tag in followed:  # A withdrawn figure stops EarlyStopping, and is never the best.
            trainer.callback_metrics[tag] = torch.tensor(math.nan, dtype=torch.float64)
    blank_named_bounds(trainer)
    for tag, value in figures.items():
        trainer.callback_metrics[tag] = torch.tensor(value, dtype=torch.float64)


def checkpoint_entry(report: Report, about: str) -> dict[str, Any]:
    """The certificate in plain values, which `torch.load(weights_only=True)` accepts."""
    bound = report.bounds.get("certificate")
    entry = {
        "risk": None if bound is None or bound.risk is None else float(bound.risk),
        "about": about,
        "n": int(report.n),
        "steps": int(report.steps),
        "train_error": None if report.train_error is None else float(report.train_error),
        "warnings": list(report.warnings),
    }
    if bound is None or bound.delta is None:
        return entry | {"unavailable": report.unavailable.get("certificate", "")}
    return entry | {"delta": float(bound.delta), "conditions": bound.conditions}


def has_weights(saved: Mapping[str, Any], module: nn.Module, trained: Container[str]) -> bool:
    """The `trained` entries may have been renamed, and the others left out."""
    digests = {name: digest([x]) for name, x in saved.items() if isinstance(x, Tensor)}
    for name, value in module.state_dict(keep_vars=True).items():
        if not (isinstance(value, Tensor) and (name in saved or name in trained)):
            continue
        if digest([value]) not in ([digests.get(name)] if name in saved else digests.values()):
            return False
    return True
