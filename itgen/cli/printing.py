"""What the terminal shows when a run has finished."""

import os
import shlex
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from itgen.runs.folder import RunFolder

if TYPE_CHECKING:
    from itgen.runs.result import Result, RunResult


def speaks() -> bool:
    """Whether this is the first of the processes that a launcher started, or the only one."""
    if "RANK" in os.environ:
        return os.environ["RANK"] == "0"
    return all(
        os.environ.get(key, "0") == "0" for key in ("LOCAL_RANK", "NODE_RANK", "SLURM_PROCID")
    )


def say(text: str) -> None:
    print(textwrap.fill(text, 88))


def percent(risk: float | None) -> str:
    from itgen.theory.bound import format_bound

    return "none" if risk is None else f"{format_bound(100 * risk, 3)}%"


def verdict(result: "RunResult") -> str:
    if (bound := result.certificate) is None:
        return f"No certificate: {result.unavailable['certificate']}."
    assert bound.delta is not None
    return (
        f"Certified: with probability {100 * (1 - bound.delta):.10g}%, "
        f"{result.trained_by.words.short_subject} errs on at most {percent(bound.risk)} of new "
        "examples from the same source."
    )


def print_warnings(result: "Result") -> None:
    """Beside the verdict, which a fault in the data may overturn."""
    for warning in result.all_warnings:
        say(f"Warning: {warning}")


def print_run(run: RunFolder) -> None:
    from itgen.runs.result import RunResult

    result = RunResult.read(run)
    print(f"\n{result.report}\n")
    say(verdict(result))
    print_warnings(result)
    if result.test_error is not None:
        count = result.test_rows or result.data.test_size
        rows = "one test row" if count == 1 else f"{count:,} test rows"
        print(f"Measured: {result.test_error:.2%} errors on {rows}.")
    if result.gradient_path is not None:
        say(f"Per-example gradients: {result.gradient_path}.")
    print(f"Saved in {run.path}. Curves: tensorboard --logdir {shlex.quote(str(run.path))}")


def note(text: str) -> None:
    if speaks():
        print(f"Note: {text}", file=sys.stderr)


def print_comparison(parts: Sequence[RunFolder], page: Path) -> None:
    from itgen.runs.result import RunResult

    results = [RunResult.read(part) for part in parts]
    row = "{:<12}{:>16}{:>12}{:>16}".format
    print("\n" + row("method", "training error", "test error", "certified risk"))
    for result in results:
        errors = (f"{error:.2%}" for error in (result.train_error, result.test_error))
        risk = percent(result.certificate.risk if result.certificate else None)
        print(row(result.trained_by.words.label, *errors, risk))
    delta = results[0].delta
    print()
    for result in results:
        if reason := result.unavailable.get("certificate"):
            say(f"{result.trained_by.words.label} has no certificate: {reason}.")
    say(
        f"Each certified risk bounds that method's error on new examples with probability "
        f"{100 * (1 - delta):.10g}%. If you pick the best of the {len(results)} afterwards, it "
        f"holds with probability {100 * max(0, 1 - len(results) * delta):.10g}%. Only the "
        "held-out bound needs the test rows."
    )
    print_warnings(results[0])
    print(f"Report: {page}\nCurves: tensorboard --logdir {shlex.quote(str(page.parent))}")
