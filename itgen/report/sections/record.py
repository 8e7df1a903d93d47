"""What it takes to repeat the runs: data, seeds, settings and versions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from itgen.config.loading import flatten
from itgen.config.schema import Config
from itgen.report.exports import table_files
from itgen.report.parts import Column, Section, Table
from itgen.report.ranking import contenders
from itgen.report.reading import Finished, Trained, of_kind
from itgen.report.text import as_typed, error, in_words, listed, table_count
from itgen.studies.sweep import SweepResult

Block = tuple[str, str, Mapping[str, str]]  # a section of the config, who has it, and its values


def sections(runs: Sequence[Finished]) -> list[Section]:
    defaults = flatten(Config())
    names = dict.fromkeys(key.rpartition(".")[0] for run in runs for key in run.settings)
    blocks: list[Block] = [
        (name, who, values)
        for name in names
        for who, values in _grouped(runs, lambda run, name=name: _settings(run, name, defaults))  # type: ignore[misc]
    ]
    blocks += [("versions", *group) for group in _grouped(runs, lambda run: run.result.versions)]
    trained = contenders(runs)
    return [
        Section(
            anchor="record",
            title="Data and settings",
            template="record.html",
            context={
                "data": _grouped(runs, _data),
                "blocks": blocks,
                "swept": bool(of_kind(runs, SweepResult)),
            },
            tables=[_runs_table(trained)] if trained else [],
            files=table_files(_settings_table(runs, blocks)) if blocks else {},
            offer="All settings",
        )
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


def _settings(run: Finished, section: str, defaults: Mapping[str, Any]) -> dict[str, str]:
    def unused(key: str, value: object) -> bool:
        """An empty value says something only where it switches a default off."""
        return (value is None or (section == "data" and value == [])) and value == defaults.get(key)

    return {
        key.rpartition(".")[2]: in_words(x)
        for key, x in run.settings.items()
        if key.rpartition(".")[0] == section and not unused(key, x)
    }


def _settings_table(runs: Sequence[Finished], blocks: Sequence[Block]) -> Table:
    return Table(
        name="settings",
        title="Settings",
        columns=[Column("Key", "name"), Column("Value", "text"), Column("Section", "group")],
        rows=[
            [key, value, (name or "general") + f", for {who}" * bool(who)]
            for name, who, values in blocks
            for key, value in values.items()
        ],
        records=[
            {"run": run.label, "key": key, "value": None if x is None else as_typed(x)}
            for run in runs
            for key, x in run.settings.items()
        ],
    )


def _runs_table(runs: Sequence[Trained]) -> Table:
    keys = ("seed", "steps", "parameters", "train_error", "test_error", "model_sha256")
    titles = ("Seed", "Steps", "Parameters", "Training error", "Test error", "Model's SHA-256")
    return Table(
        name="runs",
        title="The trained models",
        columns=[Column("Run", "name"), *map(Column, titles)],
        rows=[
            [
                *(run.label, str(x.seed), table_count(x.steps), table_count(x.parameters)),
                *(error(x.train_error, x.task), error(x.test_error, x.task)),
                f"{x.model_sha256[:8]}…" if x.model_sha256 else "–",
            ]
            for run in runs
            for x in [run.result]
        ],
        records=[
            {"run": run.label} | {key: getattr(run.result, key) for key in keys} for run in runs
        ],
    )
