"""`itgen sweep`: train every candidate of a grid, and pick by certificate at a cost in δ."""

import functools
import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from joblib.externals import loky

from itgen._files import write_bytes
from itgen.config.schema import Config
from itgen.errors import InputError, check_choice, collected_warnings, warn
from itgen.lightning.dashboard import Placement
from itgen.methods import METHODS, STEPPED, Method
from itgen.runs import folder
from itgen.runs.folder import RunFolder
from itgen.runs.in_folder import run_method
from itgen.runs.prepare import with_absolute_paths
from itgen.runs.result import RunResult
from itgen.runs.resuming import counted_settings, with_rules_of
from itgen.studies import board, store
from itgen.studies.grid import Candidate, candidates, describe, with_grid
from itgen.studies.learners import tally_warnings
from itgen.studies.workers import (
    Failure,
    Job,
    RunsFailedError,
    devices_and_workers,
    isolated,
    run_jobs,
)

_UNION = (
    "All {:,} certificates hold together with probability 1 - delta, since each was given delta/"
    "{:,}. So the best one holds too, if the grid was fixed before any result on these rows; after "
    "an earlier search, set candidates to its size."
)
_OTHER_SPLITS = (
    "The candidates differ in their split. The certificates hold regardless, but one candidate's "
    "test rows may be another's training rows, so the pick's test error may be a little low."
)
_OTHER_TASKS = (
    "The candidates differ in their data or cap. Each certificate speaks of its own task, and "
    "the smallest need not belong to the best model."
)
_FAILED = "{:,} of the {:,} candidates failed. Their share of delta is spent all the same."


@dataclass(frozen=True, kw_only=True)
class Entry:
    """A candidate's line in the result. One that failed has no figures."""

    folder: str
    settings: Mapping[str, Any]
    n: int | None = None
    parameters: int | None = None
    steps: int | None = None
    train_error: float | None = None
    test_error: float | None = None
    certificate: float | None
    problem: str | None


@dataclass(frozen=True, kw_only=True)
class SweepResult(RunResult):
    """The result of the pick, which is `runs[best]` and was trained by `learner`."""

    learner: str
    best: int
    runs: tuple[Entry, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("learner", self.learner, STEPPED)
        if self.best >= len(self.runs) or self.runs[self.best].certificate is None:
            raise InputError("its pick is no candidate with a certificate")
        if any(entry.settings.keys() != self.runs[0].settings.keys() for entry in self.runs):
            raise InputError("its candidates differ in their keys")

    @property
    def trained_by(self) -> type[Method]:
        return METHODS[self.learner]


def _train(
    method: str, config: Config, path: Path, placement: Placement, parent: int, device: str
) -> None:
    if device.startswith("cuda"):
        # A single run takes the first GPU that its process can see.
        if os.getpid() != parent and not torch.cuda.is_initialized():
            index, visible = torch.device(device).index, os.environ.get("CUDA_VISIBLE_DEVICES")
            os.environ["CUDA_VISIBLE_DEVICES"] = (
                visible.split(",")[index] if visible else str(index)
            )
        device = "cuda:0"
    if (path / folder.CONFIG).is_file():
        folder.check_factory(RunFolder(path).config().model.factory, config.model.factory)
    # The sweep gives the warnings once, from the results.
    with isolated(config.seed, device), collected_warnings():
        run_method(STEPPED[method], config, path, resume=True, placement=placement)


def _end_workers(devices: Sequence[str]) -> None:
    """joblib keeps its workers for later calls, and each of ours is bound to one GPU."""
    if len(devices) > 1:
        loky.get_reusable_executor(max_workers=1).shutdown()


def _entry(candidate: Candidate, result: RunResult | Failure) -> Entry:
    entry = functools.partial(
        Entry, folder=f"{store.RUNS}/{candidate.name}", settings=dict(candidate.settings)
    )
    if isinstance(result, Failure):
        return entry(certificate=None, problem=f"failed: {result.summary}")
    problem, shared = result.unavailable.get("certificate"), ("n", "parameters", "steps")
    return entry(
        **{key: getattr(result, key) for key in (*shared, "train_error", "test_error")},
        certificate=None if result.certificate is None else result.certificate.risk,
        problem=problem and f"no certificate: {problem}",
    )


def _notes(config: Config, results: Sequence[RunResult | Failure]) -> list[str]:
    finished = [result for result in results if not isinstance(result, Failure)]
    tasks = {(x.data.sha256, x.data.classes, x.task.cap, x.task.grouped) for x in finished}
    splits = {(x.seed, x.data.reserved, x.data.test_size) for x in finished}
    notes = [_UNION.format(len(results), config.candidates * len(results))]
    notes += [_OTHER_TASKS] * (len(tasks) > 1) + [_OTHER_SPLITS] * (len(splits) > 1)
    if failed := len(results) - len(finished):
        notes.append(_FAILED.format(failed, len(results)))
    return notes


def _conclude(
    path: Path, config: Config, grid: Sequence[Candidate], failures: Mapping[str, Failure]
) -> None:
    """The pick's model and result become the sweep's own, with every candidate listed."""
    results = [
        failures.get(c.name) or RunResult.read(RunFolder(path / store.RUNS / c.name)) for c in grid
    ]
    entries = tuple(_entry(*pair) for pair in zip(grid, results, strict=True))
    risks = [(x.certificate, index) for index, x in enumerate(entries) if x.certificate is not None]
    if not risks:
        raise RunsFailedError(
            f"none of the {len(grid):,} candidates has a certificate. The first, "
            f"{describe(grid[0].settings)}, {entries[0].problem}",
            {name: failure.traceback for name, failure in failures.items()},
        )
    picked = results[best := min(risks)[1]]
    assert not isinstance(picked, Failure)
    write_bytes(path / folder.MODEL, (path / entries[best].folder / folder.MODEL).read_bytes())
    own: dict[str, Any] = vars(picked) | {"method": "sweep"}
    own["notes"] = (*_notes(config, results), *picked.notes)
    others = {
        entry.folder: [text for text in result.all_warnings if text not in picked.all_warnings]
        for entry, result in zip(entries, results, strict=True)
        if not isinstance(result, Failure)
    }
    elsewhere = [f"In {', '.join(runs)}: {text}" for text, runs in tally_warnings(others).items()]
    own["warnings"] = (*picked.all_warnings, *elsewhere)
    result = SweepResult(**own, learner=picked.method, best=best, runs=entries)
    board.show_sweep(path, result)
    folder.write_json(path / folder.RESULT, result.to_dict())
    for warning in result.warnings:
        warn(warning)


def run_sweep(config: Config, out: str | os.PathLike[str], *, resume: bool = False) -> RunFolder:
    """Train every candidate of `sweep.grid`, and choose the best certificate, as `itgen sweep`.

    δ is shared among the candidates, so the choice needs no validation set. Each candidate has its
    own folder in `out/runs/`.

    Args:
        config: the settings, from `load_config`.
        out: the folder to write to. It must be new or empty, unless `resume` is set.
        resume: continue the sweep in `out`, with the same grid.

    Returns:
        The folder `out`, with the winner's model and result. The result also lists every candidate
        under `runs`, failed ones included.

    Raises:
        RunsFailedError: if no candidate has a certificate.

    Examples:
        >>> sweep = {"grid": {"sgld.noise_std": [0.05, 0.1]}, "workers": 1}
        >>> short = {"data.name": "breast-cancer", "sgld.steps": 2}
        >>> run = itgen.studies.run_sweep(itgen.runs.load_config(short, {"sweep": sweep}), "sweep")
        >>> len(run.result()["runs"])
        2
    """
    path, method = Path(out), config.sweep.method
    devices, workers = devices_and_workers(config.trainer, config.sweep.workers)
    if resume and (path / folder.CONFIG).is_file():
        config = with_rules_of(config, RunFolder(path).config())
    config = with_grid(with_absolute_paths(config))
    grid, sections = candidates(config), (*STEPPED[method].sections_for(config), "sweep")
    data = hashlib.sha256(" ".join(sorted({c.data for c in grid})).encode()).hexdigest()
    identity: dict[str, Any] = {"study": "sweep", "sweep.method": method}
    identity |= counted_settings(config, sections, free=["workers"])
    # The order of the keys numbers the candidates.
    identity |= {"sweep.grid": list(config.sweep.grid.items()), "data": data}
    with store.open_study(path, identity, resume=resume):
        folder.write_config(path, config, sections)
        missing = [c for c in grid if not (path / store.RUNS / c.name / folder.RESULT).is_file()]
        failures: dict[str, Failure] = {}
        placement = board.of_candidates(config.sweep.grid)

        def job(index: int) -> Job:
            own = (path / store.RUNS / missing[index].name).absolute()
            candidate = missing[index].config
            return functools.partial(_train, method, candidate, own, placement, os.getpid())

        def receive(index: int, outcome: Failure | None) -> bool:
            if outcome is not None:
                failures[missing[index].name] = outcome
            return True

        _end_workers(devices)
        try:
            run_jobs(
                job,
                receive,
                count=len(missing),
                finished=len(grid) - len(missing),
                devices=devices,
                workers=workers,
                label="candidates" if config.trainer.progress else None,
            )
        finally:
            _end_workers(devices)
            store.write_failures(path, {k: failures[k].traceback for k in sorted(failures)})
        _conclude(path, config, grid, failures)
    return RunFolder(path)
