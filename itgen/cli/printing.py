"""What the terminal shows when a run has finished."""

import contextlib
import dataclasses
import os
import shlex
import sys
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from itgen.errors import collected_warnings
from itgen.runs.folder import MEMORIZED, RunFolder

if TYPE_CHECKING:
    from itgen.runs.result import Result, RunResult
    from itgen.studies import GapStudy
    from itgen.theory import Report

T = TypeVar("T", "Report", "GapStudy")
_shown: list[str] = []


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


@contextlib.contextmanager
def plain_warnings() -> Iterator[None]:
    """Hold back itgen's warnings. Those that no verdict came to show are printed at the end."""
    _shown.clear()
    with collected_warnings() as warnings:
        try:
            yield
        finally:
            for warning in warnings:
                if speaks() and not any(warning in text for text in _shown):
                    print(textwrap.fill(f"Warning: {warning}", 88), file=sys.stderr)


def without_cautions(report: T, *later: str) -> T:
    """A report or a study, less what `print_cautions` says, and the notes that come `later`."""
    from itgen.runs.result import TUNED

    notes = tuple(note for note in report.notes if note not in (TUNED, *later))
    return dataclasses.replace(report, notes=notes, warnings=())


def print_cautions(*results: "Result") -> None:
    """Beside the verdict, which they may overturn."""
    from itgen.runs.result import TUNED, distinct

    _shown.extend(warnings := distinct(*(result.all_warnings for result in results)))
    for warning in warnings:
        say(f"Warning: {warning}")
    if any(TUNED in result.notes for result in results):
        say(TUNED)


def print_run(run: RunFolder) -> None:
    from itgen.runs.result import RunResult

    result = RunResult.read(run)
    print(f"\n{without_cautions(result.report, result.weakness)}\n")
    say(f"{verdict(result)} {result.weakness}".rstrip())
    print_cautions(result)
    if result.test_error is not None:
        count = result.test_rows or result.data.test_size
        rows = "one test row" if count == 1 else f"{count:,} test rows"
        print(f"Measured: {result.test_error:.2%} errors on {rows}.")
    for name, estimate in result.estimates.items():
        print(f"Estimated without test rows: {estimate.risk:.2%} errors ({name}, no bound).")
    if (run.path / MEMORIZED).is_file():
        print(f"The rows that it memorized most: {run.path / MEMORIZED}")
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
        if result.weakness:
            say(f"{result.trained_by.words.label}: {result.weakness}")
    say(
        f"Each certified risk bounds that method's error on new examples with probability "
        f"{100 * (1 - delta):.10g}%. If you pick the best of the {len(results)} afterwards, it "
        f"holds with probability {100 * max(0, 1 - len(results) * delta):.10g}%. Only the "
        "held-out bound needs the test rows."
    )
    print_cautions(*results)
    print(f"Report: {page}\nCurves: tensorboard --logdir {shlex.quote(str(page.parent))}")
