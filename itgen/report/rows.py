"""One row for each bound of a run; every form of the table is made from these."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from itgen.report.ranking import distinct_runs, rank
from itgen.report.reading import Finished
from itgen.report.text import as_typed
from itgen.runs.result import RunResult
from itgen.sgld.bounds.records import CONDITIONAL, title_of
from itgen.studies.gap_result import GapResult
from itgen.studies.sweep import SweepResult
from itgen.tasks.task import TaskFacts
from itgen.theory.bound import ESTIMATE_MEANING, Bound

NO_BOUND = "no_bound"


@dataclass(frozen=True, kw_only=True)
class BoundRow:
    """The fields are the columns of `bounds.csv`, and the keys in `bounds.json`.

    A certificate fills `certified_risk` and `delta`; any other bound fills `expected_gap` and
    `estimated_risk`. So no column holds both a guarantee and an estimate of the risk. A guess that
    is no bound fills `estimated_gap` and `estimated_risk`.
    """

    run: str
    method: str
    bound: str
    kind: str | None = None
    certified_risk: float | None = None
    delta: float | None = None
    expected_gap: float | None = None
    estimated_risk: float | None = None
    information_nats: float | None = None
    vacuous: bool | None = None
    n: int | None = None
    train_error: float | None = None
    test_error: float | None = None
    conditions: str | None = None
    unavailable: str | None = None
    data_sha256: str | None = None
    estimated_gap: float | None = None
    cap: float | None = None  # of a regression, whose risks and gaps are in the target's units
    title: str | None = None
    rank: int | None = None
    measured_gap: float | None = None
    information_kind: str | None = None
    candidates: int | None = None
    settings: str | None = None
    # Only a study of the gap fills the rest. Each low and high is the end of a 95% interval.
    runs: int | None = None
    measured_gap_low: float | None = None
    measured_gap_high: float | None = None
    expected_gap_low: float | None = None
    expected_gap_high: float | None = None
    bias_floor: float | None = None
    information_floor: float | None = None
    information_floor_low: float | None = None
    information_floor_high: float | None = None

    def record(self, *keys: str) -> dict[str, Any]:
        """Its names, these fields, and its conditions."""
        return {key: getattr(self, key) for key in ("run", "bound", "title", *keys, "conditions")}


@dataclass(frozen=True, kw_only=True)
class ClaimRow:
    """The fields are the columns of `claims.csv`, and the keys of a claim in `bounds.json`."""

    run: str
    method: str
    claim: str
    at_least: float
    measured: float | None
    train: float | None
    n: int
    delta: float
    vacuous: bool


def claim_rows(run: Finished) -> Iterator[ClaimRow]:
    for name, claim in run.result.claims.items():
        figures = {key: x for key, x in vars(claim).items() if key != "at_most"}
        yield ClaimRow(run=run.label, method=run.result.method, claim=name, **figures)


def all_rows(runs: Sequence[Finished]) -> list[BoundRow]:
    """In the order of the runs, with each certificate's rank among those of its task."""
    rows = {run: list(rows_of(run)) for run in distinct_runs(runs)}
    for task in rank(runs).tasks:
        risks = [x.certified_risk for run in task for x in rows[run] if x.kind == "certificate"]
        for run in task:
            rows[run] = [_ranked(row, risks) for row in rows[run]]
    return [row for own in rows.values() for row in own]


def _ranked(row: BoundRow, risks: Sequence[Any]) -> BoundRow:
    if row.certified_risk is None:
        return row
    return dataclasses.replace(row, rank=1 + sum(risk < row.certified_risk for risk in risks))


def rows_of(run: Finished) -> Iterator[BoundRow]:
    result = run.result

    def row(name: str, **values: Any) -> BoundRow:
        return BoundRow(
            run=run.label,
            method=result.method,
            bound=name,
            title=title_of(name),
            cap=result.task.cap,
            data_sha256=result.data and result.data.sha256,
            **values,
        )

    for name, bound in result.bounds.items():
        yield row(name, **_measured(run, name), **_stated(run, name, bound))
    for name, estimate in result.estimates.items():
        guess = {"estimated_gap": estimate.gap, "estimated_risk": estimate.risk}
        yield row(name, kind=NO_BOUND, conditions=ESTIMATE_MEANING, **_measured(run, name), **guess)
    for name, reason in result.unavailable.items():
        yield row(name, unavailable=reason)


def _measured(run: Finished, name: str) -> dict[str, Any]:
    result = run.result
    # A run's errors are those of a classifier drawn from the posterior, not the vote's.
    prefix = "vote_" if name == "vote" else ""
    train, test = (getattr(result, prefix + key, None) for key in ("train_error", "test_error"))
    values = {"n": result.n, "train_error": train, "test_error": test}
    values["measured_gap"] = None if train is None or test is None else test - train
    if isinstance(result, RunResult):
        values |= {"n": result.certified_rows, "candidates": result.candidates}
    if isinstance(result, SweepResult):
        values["settings"] = as_typed(result.runs[result.best].settings)
    if isinstance(result, GapResult):
        values["runs"] = result.supersamples * result.splits
        for key in ("measured_gap", "information_floor"):
            ends = getattr(result, key)
            values |= {key: ends.mean, f"{key}_low": ends.low, f"{key}_high": ends.high}
    return values


def _conditions(bound: Bound, task: TaskFacts) -> str:
    """With what the risk is about, since a row may be read far from its page."""
    about = [f"each absolute error is capped at {task.worst:,.15g}"] * (task.cap is not None)
    about += [f"the risk is that on {task.new_examples}"] * task.grouped
    return "; ".join([bound.conditions, *about])


def _stated(run: Finished, name: str, bound: Bound) -> dict[str, Any]:
    result = run.result
    values: dict[str, Any] = {"kind": bound.kind, "conditions": _conditions(bound, result.task)}
    values |= {"information_nats": bound.information, "vacuous": bool(bound.vacuous)}
    if bound.kind == "certificate":
        information = "divergence"
        values |= {"certified_risk": bound.risk, "delta": bound.delta}
    else:
        information = "cmi" if is_conditional(run, name) else "mutual_information"
        values |= {"expected_gap": bound.gap, "estimated_risk": bound.risk}
    if isinstance(result, GapResult):
        values["bias_floor"] = result.bias_floors.get(name)
        if bound.kind == "estimate":
            ends = result.intervals[name]
            values |= {"expected_gap_low": ends.low, "expected_gap_high": ends.high}
    return values | {"information_kind": None if bound.information is None else information}


def is_conditional(run: Finished, name: str) -> bool:
    """Whether a bound's nats are conditional mutual information (CMI)."""
    compared = run.result.bias_floors if isinstance(run.result, GapResult) else {}
    return name in CONDITIONAL or name in compared
