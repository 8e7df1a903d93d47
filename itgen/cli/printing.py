"""What the terminal shows when a run has finished."""

import os
import shlex
import sys
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from itgen.runs.folder import RunFolder

_METHODS = {"sgld": "SGLD", "pacbayes": "PAC-Bayes", "held_out": "held-out"}


def speaks() -> bool:
    """Whether this is the first of the processes that a launcher started, or the only one."""
    if "RANK" in os.environ:
        return os.environ["RANK"] == "0"
    return all(
        os.environ.get(key, "0") == "0" for key in ("LOCAL_RANK", "NODE_RANK", "SLURM_PROCID")
    )


def _say(text: str) -> None:
    print(textwrap.fill(text, 88))


def _percent(risk: float) -> str:
    from itgen.theory.bound import format_bound

    return f"{format_bound(100 * risk, 3)}%"


def _verdict(result: Mapping[str, Any]) -> str:
    certificate = result["bounds"].get("certificate")
    if certificate is None:
        return f"No certificate: {result['unavailable']['certificate']}."
    subject = (
        "a classifier drawn from this posterior" if result["method"] == "pacbayes" else "this model"
    )
    return (
        f"Certified: with probability {100 * (1 - certificate['delta']):.10g}%, {subject} errs on "
        f"at most {_percent(certificate['risk'])} of new examples from the same source."
    )


def print_warnings(result: Mapping[str, Any]) -> None:
    """Beside the verdict, which a fault in the data may overturn."""
    for warning in result["data"]["warnings"]:
        _say(f"Warning: {warning}")


def print_run(run: RunFolder) -> None:
    from itgen.theory import Bound, Report

    result = run.result()
    report = Report(
        n=result["n"],
        steps=result["steps"],
        train_error=result["train_error"],
        bounds={name: Bound(**fields) for name, fields in result["bounds"].items()},
        unavailable=result["unavailable"],
        notes=tuple(result["notes"]),
    )
    print(f"\n{report}\n")
    _say(_verdict(result))
    print_warnings(result)
    if result["test_error"] is not None:
        count = result.get("test_rows", result["data"]["test_size"])
        rows = "one test row" if count == 1 else f"{count:,} test rows"
        print(f"Measured: {result['test_error']:.2%} errors on {rows}.")
    if "gradient_path" in result:
        _say(f"Per-example gradients: {result['gradient_path']}.")
    print(f"Saved in {run.path}. Curves: tensorboard --logdir {shlex.quote(str(run.path))}")


def note(text: str) -> None:
    if speaks():
        print(f"Note: {text}", file=sys.stderr)


def print_comparison(parts: Sequence[RunFolder], page: Path) -> None:
    results = [part.result() for part in parts]
    row = "{:<12}{:>16}{:>12}{:>16}".format
    print("\n" + row("method", "training error", "test error", "certified risk"))
    for result in results:
        certificate = result["bounds"].get("certificate")
        errors = (f"{result[key]:.2%}" for key in ("train_error", "test_error"))
        risk = "none" if certificate is None else _percent(certificate["risk"])
        print(row(_METHODS[result["method"]], *errors, risk))
    delta = results[0]["delta"]
    print()
    for result in results:
        if reason := result["unavailable"].get("certificate"):
            _say(f"{_METHODS[result['method']]} has no certificate: {reason}.")
    _say(
        f"Each certified risk bounds that method's error on new examples with probability "
        f"{100 * (1 - delta):.10g}%. If you pick the best of the {len(results)} afterwards, it "
        f"holds with probability {100 * max(0, 1 - len(results) * delta):.10g}%. Only the "
        "held-out bound needs the test rows."
    )
    print_warnings(results[0])
    print(f"Report: {page}\nCurves: tensorboard --logdir {shlex.quote(str(page.parent))}")
