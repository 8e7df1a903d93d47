"""What `itgen gap`, `itgen plan` and `itgen sweep` call and print."""

import dataclasses
import json
import shlex
import textwrap
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from itgen import studies
from itgen.cli.printing import certified, measured, print_cautions, say, verdict, without_cautions
from itgen.config.schema import Config
from itgen.runs.folder import RunFolder

if TYPE_CHECKING:
    from itgen.runs.result import Result
    from itgen.studies import TrainingPlan
    from itgen.studies.sweep import SweepResult


def cluster_at(address: str | None) -> AbstractContextManager[None]:
    from itgen.studies.cluster import connected

    return nullcontext() if address is None else connected(address)


def _conclude(config: Config, out: Path, result: "Result") -> None:
    from itgen.report import write_report

    print_cautions(result)
    page = write_report([out], out, factory=config.model.factory)
    print(f"\nReport: {page}\nCurves: tensorboard --logdir {shlex.quote(str(out))}")


def gap(config: Config, out: Path, *, resume: bool) -> None:
    from itgen.studies.gap_result import GapResult

    print(f"\n{without_cautions(studies.run_gap(config, out, resume=resume))}")
    _conclude(config, out, GapResult.read(RunFolder(out)))


def _options(settings: Mapping[str, Any]) -> str:
    return " ".join(f"--{key}={shlex.quote(json.dumps(x))}" for key, x in settings.items())


def _plan_fields(found: "TrainingPlan") -> dict[str, Any]:
    from itgen.runs.result import finite
    from itgen.studies.plan import CONVEX_CONDITIONS

    report = finite(found.report)
    convex = found.convex and dataclasses.asdict(found.convex) | {"conditions": CONVEX_CONDITIONS}
    return {
        "format": 1,
        "method": "plan",
        "parameters": found.parameters,
        **{key: getattr(report, key) for key in ("n", "steps", "unavailable", "notes")},
        "bounds": {name: bound.to_dict() for name, bound in report.bounds.items()},
        "changes": dict(found.changes),
        "sgld": dataclasses.asdict(found.config.sgld),
        "convex": convex,
    }


def plan(config: Config) -> None:
    from itgen.studies.plan import CONVEX_CONDITIONS
    from itgen.theory.bound import format_bound

    found = studies.plan_training(config)
    if config.plan.json:
        return print(json.dumps(_plan_fields(found), indent=2, allow_nan=False))
    sgld = found.config.sgld
    shown = ("sampling", "batch_size", "clip_norm", "lr", "noise_std", "inverse_temperature")
    print(f"Plan for {found.parameters:,} parameters; nothing is trained.")
    for key in shown:
        if getattr(sgld, key) is not None:
            print(f"  sgld.{key}: {json.dumps(getattr(sgld, key))}")
    print(f"\n{found.report}\n")
    if found.changes:
        print(f"To meet the budget, train with:\n  {_options(found.changes)}")
    else:
        say("For the noise that meets a bound, add --plan.gap or --plan.information.")
    if found.convex is None:
        say("For the convex schedule, add --plan.radius, --plan.lipschitz, --plan.sub_gaussian.")
    else:
        convex = found.convex
        print(f"\nConvex schedule: lr {convex.lr:.6g} and noise_std {convex.noise_std:.6g}")
        print(f"Expected excess risk at most {format_bound(convex.excess_risk)} (a_priori).")
        say(CONVEX_CONDITIONS)


def _print_candidates(result: "SweepResult") -> None:
    from itgen.studies.grid import describe

    row = "{:1} {:<9}{:>15}{:>12}{:>16}  {}".format
    print("\n" + row("", "run", "training error", "test error", "certified risk", "settings"))
    for index, run in enumerate(result.runs):
        errors = [measured(x, result.task) for x in (run.train_error, run.test_error)]
        mark = "*" if index == result.best else ""
        print(
            row(
                mark,
                run.folder,
                *errors,
                certified(run.certificate, result.task),
                describe(run.settings),
            )
        )
        if run.problem:
            print(textwrap.indent(textwrap.fill(run.problem, 84), "    "))


def sweep(config: Config, out: Path, *, resume: bool) -> None:
    from itgen.data.text import printable
    from itgen.studies.sweep import SweepResult

    result = SweepResult.read(studies.run_sweep(config, out, resume=resume))
    _print_candidates(result)
    for name, claim in result.claims.items():
        print(f"{printable(name)} of the pick: {claim}")
    picked = result.runs[result.best].folder
    print(f"\nPicked {picked}; `itgen predict {shlex.quote(str(out))} FILE` uses it.")
    for text in (*without_cautions(result.report).notes, verdict(result)):
        say(text)
    _conclude(config, out, result)
