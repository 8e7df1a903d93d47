"""What `itgen gap`, `itgen plan` and `itgen sweep` call and print."""

import dataclasses
import json
import shlex
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from itgen import studies
from itgen.cli.printing import _percent, _say, _verdict, print_warnings
from itgen.config.schema import Config
from itgen.runs.folder import RunFolder

if TYPE_CHECKING:
    from itgen.studies import TrainingPlan


def _conclude(config: Config, out: Path) -> None:
    from itgen.report import write_report

    print_warnings(RunFolder(out).result())
    page = write_report([out], out, factory=config.model.factory)
    print(f"\nReport: {page}\nCurves: tensorboard --logdir {shlex.quote(str(out))}")


def gap(config: Config, out: Path, *, resume: bool) -> None:
    print(f"\n{studies.run_gap(config, out, resume=resume)}")
    _conclude(config, out)


def _options(settings: Mapping[str, Any]) -> str:
    return " ".join(f"--{key}={shlex.quote(json.dumps(x))}" for key, x in settings.items())


def _plan_fields(found: "TrainingPlan") -> dict[str, Any]:
    from itgen.runs.result import report_fields
    from itgen.studies.plan import CONVEX_CONDITIONS

    fields = report_fields(found.report)
    del fields["train_error"]
    convex = found.convex and dataclasses.asdict(found.convex) | {"conditions": CONVEX_CONDITIONS}
    return {
        "format": 1,
        "method": "plan",
        "parameters": found.parameters,
        **fields,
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
        _say("For the noise that meets a bound, add --plan.gap or --plan.information.")
    if found.convex is None:
        _say("For the convex schedule, add --plan.radius, --plan.lipschitz, --plan.sub_gaussian.")
    else:
        convex = found.convex
        print(f"\nConvex schedule: lr {convex.lr:.6g} and noise_std {convex.noise_std:.6g}")
        print(f"Expected excess risk at most {format_bound(convex.excess_risk)} (a_priori).")
        _say(CONVEX_CONDITIONS)


def _print_candidates(result: Mapping[str, Any]) -> None:
    from itgen.studies.grid import describe

    row = "{:1} {:<9}{:>15}{:>12}{:>16}  {}".format
    print("\n" + row("", "run", "training error", "test error", "certified risk", "settings"))
    for index, run in enumerate(result["runs"]):
        errors = [run.get("train_error"), run.get("test_error")]
        cells = ["-" if error is None else f"{error:.2%}" for error in errors]
        cells.append("none" if run["certificate"] is None else _percent(run["certificate"]))
        mark = "*" if index == result["best"] else ""
        print(row(mark, run["folder"], *cells, describe(run["settings"])))
        if run["problem"]:
            print(textwrap.indent(textwrap.fill(run["problem"], 84), "    "))


def sweep(config: Config, out: Path, *, resume: bool) -> None:
    result = studies.run_sweep(config, out, resume=resume).result()
    _print_candidates(result)
    picked = result["runs"][result["best"]]["folder"]
    print(f"\nPicked {picked}; `itgen predict {shlex.quote(str(out))} FILE` uses it.")
    _say(_verdict(result | {"method": result["learner"]}))
    for note in result["notes"]:
        _say(note)
    _conclude(config, out)
