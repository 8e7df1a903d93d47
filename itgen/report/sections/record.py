"""What it takes to repeat the runs: data, seeds, settings and versions."""

from collections.abc import Callable, Sequence
from typing import Any

from itgen.report.parts import Section
from itgen.report.reading import Finished, of_kind
from itgen.report.text import as_typed, listed
from itgen.runs.result import RunResult


def sections(runs: Sequence[Finished]) -> list[Section]:
    names = dict.fromkeys(key.rpartition(".")[0] for run in runs for key in run.settings)
    context = {
        "runs": of_kind(runs, RunResult),
        "data": _grouped(runs, _data),
        "settings": [
            (name, who, values)
            for name in names
            for who, values in _grouped(runs, lambda run, name=name: _settings(run, name))  # type: ignore[misc]
        ],
        "versions": _grouped(runs, lambda run: run.result.versions),
    }
    return [
        Section(anchor="record", title="Data and settings", template="record.html", context=context)
    ]


def _grouped(runs: Sequence[Finished], read: Callable[[Finished], Any]) -> list[tuple[str, Any]]:
    """Each value once, with the runs that have it; with no names if all do."""
    groups: dict[str, tuple[list[str], Any]] = {}
    for run in runs:
        if value := read(run):
            groups.setdefault(repr(value), ([], value))[0].append(run.label)
    return [
        ("" if len(labels) == len(runs) else listed(labels), value)
        for labels, value in groups.values()
    ]


def _data(run: Finished) -> dict[str, Any] | None:
    if (data := run.result.data) is None:
        return None
    return {"summary": data.summary.split("\n"), "sha256": data.sha256}


def _settings(run: Finished, section: str) -> dict[str, str]:
    return {
        key.rpartition(".")[2]: as_typed(x)
        for key, x in run.settings.items()
        # Most of the ways to read a file go unused. Elsewhere null and [] are choices.
        if key.rpartition(".")[0] == section and not (section == "data" and x in (None, []))
    }
