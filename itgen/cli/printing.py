"""What the terminal shows when a run has finished."""

import contextlib
import dataclasses
import itertools
import os
import shlex
import sys
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from itgen.errors import collected_warnings
from itgen.runs.folder import MEMORIZED, RESULT, RunFolder

if TYPE_CHECKING:
    from itgen.runs.compared import Comparison
    from itgen.runs.result import Result, RunResult
    from itgen.studies import GapStudy
    from itgen.tasks import TaskFacts
    from itgen.theory import Report

T = TypeVar("T", "Report", "GapStudy")
_shown: list[str] = []

_CAPPED = " That risk is the mean absolute error, with each error capped at {:,.15g}."
_GROUPED = " Each group counts once, whatever its size, so the mean over all rows may be higher."


def speaks() -> bool:
    """Whether this is the first of the processes that a launcher started, or the only one."""
    if "RANK" in os.environ:
        return os.environ["RANK"] == "0"
    return all(
        os.environ.get(key, "0") == "0" for key in ("LOCAL_RANK", "NODE_RANK", "SLURM_PROCID")
    )


def say(text: str) -> None:
    print(textwrap.fill(text, 88))


def certified(risk: float | None, task: "TaskFacts") -> str:
    """A bound, rounded up: a share, or for a regression a number in the target's units."""
    from itgen.theory.bound import format_bound

    if risk is None:
        return "none"
    return f"{format_bound(100 * risk, 3)}%" if task.cap is None else format_bound(risk)


def measured(error: float | None, task: "TaskFacts") -> str:
    from itgen.theory.bound import format_measure

    return f"{error:.2%}" if task.cap is None and error is not None else format_measure(error)


def verdict(result: "RunResult") -> str:
    if (bound := result.certificate) is None:
        return f"No certificate: {result.unavailable['certificate']}."
    task, most = result.task, certified(bound.risk, result.task)
    statement = f"errs on at most {most} of"
    if task.cap is not None:
        statement = f"has {task.an_error} of at most {most} on"
    return (
        f"Certified: with probability {100 * (1 - result.delta):.10g}%, "
        f"{result.trained_by.words.short_subject} {statement} {task.new_examples} from the same "
        f"source{', and every claim holds too' * bool(result.claims)}."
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
    from itgen.runs.result import CAUTIONS

    notes = tuple(note for note in report.notes if note not in (*CAUTIONS, *later))
    return dataclasses.replace(report, notes=notes, warnings=())


def print_cautions(*results: "Result") -> None:
    """Beside the verdict, which they may overturn."""
    from itgen.runs.result import CAUTIONS, distinct

    _shown.extend(warnings := distinct(*(result.all_warnings for result in results)))
    for warning in warnings:
        say(f"Warning: {warning}")
    for caution in CAUTIONS:
        if any(caution in result.notes for result in results):
            say(caution)


def print_run(run: RunFolder) -> None:
    from itgen.runs.result import RunResult

    result = RunResult.read(run)
    print(f"\n{without_cautions(result.report, result.weakness)}\n")
    say(f"{verdict(result)} {result.weakness}".rstrip())
    print_cautions(result)
    task = result.task

    def errors(value: float) -> str:
        figure = measured(value, task)
        return f"{figure} errors" if task.cap is None else f"a capped error of {figure}"

    if result.test_error is not None:
        count = result.test_rows or result.data.test_size
        rows = f"one test {task.unit[:-1]}" if count == 1 else f"{count:,} test {task.unit}"
        print(f"Measured: {errors(result.test_error)} on {rows}.")
    if task.on_constant:
        print(task.on_constant)
    for name, estimate in result.estimates.items():
        print(f"Estimated without test rows: {errors(estimate.risk)} ({name}, no bound).")
    if (run.path / MEMORIZED).is_file():
        print(f"The {task.unit} that it memorized most: {run.path / MEMORIZED}")
    if result.gradient_path is not None:
        say(f"Per-example gradients: {result.gradient_path}.")
    print(f"Saved in {run.path}. Curves: tensorboard --logdir {shlex.quote(str(run.path))}")


def note(text: str) -> None:
    if speaks():
        print(f"Note: {text}", file=sys.stderr)


def note_predictions(run: RunFolder, *, vote: bool) -> None:
    """Which certificate covers what `predict` wrote."""
    from itgen.theory.bound import format_bound

    result = run.result()
    bounds = result.get("bounds", {})
    if (bound := bounds.get("vote" if vote else "certificate")) is None:
        return note("this run has no certificate for these predictions.")
    drawn = "each row gets a classifier of its own, drawn from the posterior (see --vote); "
    warned = result.get("warnings") or result.get("data", {}).get("warnings")
    task = result.get("task") or {}
    about = [_CAPPED.format(task["cap"])] if task.get("cap") else []
    unit = "groups" if task.get("grouped") else "rows"
    about += [_GROUPED] * bool(task.get("grouped"))
    note(
        f"{drawn * ('vote' in bounds and not vote)}on {unit} from the source of the training rows, "
        f"the risk of {'the vote' if vote else 'these predictions'} is certified to be at most "
        f"{format_bound(bound['risk'])}, at δ = {bound['delta']:g}."
        + "".join(about)
        + f" The warnings in {run.path / RESULT} may overturn that." * bool(warned)
    )


def _print_claims(results: Mapping[str, "RunResult"]) -> None:
    from itgen.data.text import printable

    if not (names := next(iter(results.values())).task.claims):
        return
    width = max(12, *(len(printable(name)) + 2 for name in names))
    row = f"{{:<{width}}}{{:<{max(map(len, results))}}}{{:>8}}  {{}}".format
    print("\n" + row("claim", "method", "test", "certified"))
    for name, (label, result) in itertools.product(names, results.items()):
        if (claim := result.claims.get(name)) is not None:
            test = "-" if claim.measured is None else f"{claim.measured:.4f}"
            print(row(printable(name), label, test, claim))


def _print_table(results: Mapping[str, "RunResult"]) -> None:
    row = f"{{:<{max(map(len, results))}}}{{:>10}}{{:>16}}{{:>12}}{{:>16}}".format
    print("\n" + row("method", "n", "training error", "test error", "certified risk"))
    for label, result in results.items():
        errors = (measured(error, result.task) for error in (result.train_error, result.test_error))
        risk = certified(result.certificate.risk if result.certificate else None, result.task)
        print(row(label, f"{result.certified_rows:,}", *errors, risk))


def _tightest(results: Mapping[str, "RunResult"]) -> str | None:
    bounds = {label: x.certificate for label, x in results.items() if x.certificate}
    risks = {label: x.risk for label, x in bounds.items() if x.risk is not None and not x.vacuous}
    return min(risks, key=lambda label: risks[label], default=None)


def _best(results: Mapping[str, "RunResult"], delta: float) -> str:
    """The verdict on the smallest certificate, at the `delta` of all of them together."""
    if (label := _tightest(results)) is None:
        return "Nothing is certified: every certificate is vacuous or missing."
    if delta >= 1:
        return "No winner can be named: the δ of these runs add up to 1 or more."
    sentence = verdict(dataclasses.replace(results[label], delta=delta))
    return f"Tightest: {label}. " * (len(results) > 1) + sentence


def _price(comparison: "Comparison") -> str:
    """What it costs to pick among the certificates."""
    count, delta, share = len(comparison.parts), comparison.delta, comparison.share
    if share < delta:
        return (
            f"δ = {delta:g} is divided among the {count} certificates, {share:g} for each. So they "
            "all hold together, and you may pick any of them."
        )
    return (
        f"This comparison gave each certificate the whole δ, so one that you had settled on "
        f"beforehand holds with probability {100 * (1 - delta):.10g}%."
    )


def print_comparison(out: Path, page: Path) -> None:
    from itgen.runs.compared import Comparison
    from itgen.runs.result import RunResult

    comparison = Comparison(RunFolder(out).config())
    results = {label: RunResult.read(RunFolder(out / x)) for x, label in comparison.parts.items()}
    task = next(iter(results.values())).task
    _print_table(results)
    _print_claims(results)
    print()
    say(_best(results, min(1, comparison.joint_delta)))
    if len(results) > 1:
        say(_price(comparison))
    if any(result.trained_by.needs_test_rows for result in results.values()):
        say(f"n counts the {task.unit} behind a certificate. Only held-out needs the test rows.")
    if task.cap is not None:
        say(f"Each figure is {task.an_error} in the target's units. {task.on_constant}")
    for reason in comparison.left_out(task):
        say(reason)
    weak: dict[str, list[str]] = {}
    for label, result in results.items():
        if missing := result.unavailable.get("certificate"):
            say(f"{label} has no certificate: {missing}.")
        if result.weakness:
            weak.setdefault(result.weakness, []).append(label)
    for weakness, labels in weak.items():
        say(f"{'; '.join(labels)}: {weakness}")
    print_cautions(*results.values())
    for name in (name for name, x in comparison.parts.items() if x == _tightest(results)):
        print(f"Predict with the tightest: itgen predict {shlex.quote(str(out / name))} NEW_ROWS")
    print(f"Report: {page}\nCurves: tensorboard --logdir {shlex.quote(str(page.parent))}")
