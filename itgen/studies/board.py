"""What a whole study shows in TensorBoard."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from itgen.errors import InputError
from itgen.lightning.dashboard import Placement, cards, hparams
from itgen.lightning.loop import default_evaluate_every
from itgen.runs.folder import RunFolder
from itgen.runs.launch import fresh_dashboard
from itgen.sgld.bounds.records import title_of
from itgen.studies.grid import describe
from itgen.theory import Report
from itgen.theory.bound import format_bound, format_measure

if TYPE_CHECKING:
    from itgen.studies.gap_result import GapStudy
    from itgen.studies.sweep import SweepResult


def _gap_tables(study: "GapStudy") -> dict[str, cards.Rows]:
    figures = {"Gap": study.measured_gap, "Information floor, nats": study.information_floor}
    measured = [
        ["figure", "mean", "95% from", "to"],
        ["Training error", format_measure(study.train_error), "-", "-"],
        ["Test error", format_measure(study.test_error), "-", "-"],
        *([name, *map(format_measure, (x.mean, x.low, x.high))] for name, x in figures.items()),
    ]
    bounds = [["bound", "kind", "gap at most", "95% from", "to", "bias floor", "nats"]]
    for name, bound in sorted(study.bounds.items(), key=lambda item: item[1].gap or 0):
        ends = study.intervals[name]
        spread = (ends.low, ends.high) if bound.kind == "estimate" else (None, None)
        cells = [format_bound(bound.gap), *map(format_measure, spread)]
        cells += [format_bound(study.bias_floors.get(name), 2), format_bound(bound.information)]
        bounds.append([title_of(name), cards.kind_of(bound), *cells])
    return {
        f"Measured over {study.supersamples * study.splits:,} runs": measured,
        "Bounds on the average gap, tightest first": bounds,
    }


def show_gap(path: Path, study: "GapStudy") -> None:
    gap = study.measured_gap
    verdict = (
        f"The measured gap is {gap.mean:z.4f}, with a 95% interval from {gap.low:z.4f} to "
        f"{gap.high:z.4f}."
    )
    shared = ("n", "steps", "bounds", "unavailable", "notes", "warnings")
    report = Report(**{key: getattr(study, key) for key in shared})
    with fresh_dashboard(path, Placement(title="Gap study")) as dashboard:
        finite = {tag: np.where(np.isfinite(x), x, np.nan) for tag, x in study.curves.items()}
        dashboard.scalars(finite)
        card = cards.text_card(report, verdict=verdict, tables=_gap_tables(study))
        dashboard.card(card, study.steps)


def of_candidates(grid: Mapping[str, Sequence[Any]]) -> Placement:
    """HParams leads with what was swept: of a schedule, the numbers that tell its values apart."""
    leading: list[str] = []
    for key, values in grid.items():
        numbers = [hparams.numbers_in({key: value}) for value in values]
        varied = [name for name in numbers[0] if len({x.get(name) for x in numbers}) > 1]
        told_apart = len({tuple(x.get(name) for name in varied) for x in numbers}) == len(values)
        alike = all(x.keys() == numbers[0].keys() for x in numbers)
        leading += varied if varied and told_apart and alike else [key]
    return Placement(role="candidate", leading=tuple(leading))


def _candidate_table(result: "SweepResult") -> cards.Rows:
    rows = [["run", "certified risk", "test error", "training error", "settings"]]
    ranked = sorted(result.runs, key=lambda x: np.inf if x.certificate is None else x.certificate)
    for entry in ranked:
        errors = map(format_measure, (entry.test_error, entry.train_error))
        settings = describe(entry.settings) + (f"; {entry.problem}" if entry.problem else "")
        rows.append([entry.folder, format_bound(entry.certificate), *errors, settings])
    return rows


def show_sweep(path: Path, result: "SweepResult") -> None:
    """The verdict, and the pick's charts. Each candidate has drawn its own line in the others."""
    pick, report = result.runs[result.best], result.report
    subject = f"The best of {len(result.runs):,} candidates, {pick.folder},"
    tables = {"Every candidate, best first": _candidate_table(result)}
    tables |= cards.tables_of(report, result.test_error)
    card = cards.text_card(report, verdict=cards.verdict_of(report, subject), tables=tables)
    with fresh_dashboard(path, Placement(title="The pick"), steps=result.steps) as dashboard:
        dashboard.card(card, result.steps, "Sweep")  # A capital sorts before the candidates.
        with contextlib.suppress(InputError):  # Lost curves must not cost the sweep its result.
            run = RunFolder(path / pick.folder)
            dashboard.draw(run.steps(), default_evaluate_every(result.steps))
            dashboard.draw(run.evaluations())
