"""`itgen sweep`: train every candidate of a grid, and pick by certificate at a cost in δ."""

import functools
import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from joblib.externals import loky

from itgen import runs
from itgen.config.loading import config_text
from itgen.config.schema import Config
from itgen.runs import folder
from itgen.runs.fit import SECTIONS
from itgen.runs.folder import RunFolder
from itgen.studies import store
from itgen.studies.grid import Candidate, candidates, describe, with_grid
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
    "The candidates differ in their data. Each certificate speaks of its own task, and the "
    "smallest need not belong to the best model."
)
_FAILED = "{:,} of the {:,} candidates failed. Their share of delta is spent all the same."


def _train(method: str, config: Config, path: Path, parent: int, device: str) -> None:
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
    train = runs.run_sgld if method == "sgld" else runs.run_pacbayes
    with isolated(config.seed, device):
        train(config, path, resume=True)


def _end_workers(devices: Sequence[str]) -> None:
    """joblib keeps its workers for later calls, and each of ours is bound to one GPU."""
    if len(devices) > 1:
        loky.get_reusable_executor(max_workers=1).shutdown()


def _entry(candidate: Candidate, result: Mapping[str, Any] | Failure) -> dict[str, Any]:
    entry = {"folder": f"{store.RUNS}/{candidate.name}", "settings": dict(candidate.settings)}
    if isinstance(result, Failure):
        return entry | {"certificate": None, "problem": f"failed: {result.summary}"}
    certificate = result["bounds"].get("certificate", {}).get("risk")
    problem = result["unavailable"].get("certificate")
    return entry | {
        **{key: result[key] for key in ("n", "parameters", "steps", "train_error", "test_error")},
        "certificate": certificate,
        "problem": problem and f"no certificate: {problem}",
    }


def _notes(config: Config, results: Sequence[Mapping[str, Any] | Failure]) -> list[str]:
    finished = [result for result in results if not isinstance(result, Failure)]
    tasks = {(result["data"]["sha256"], *result["data"]["classes"]) for result in finished}
    splits = {(x["seed"], x["data"]["reserved"], x["data"]["test_size"]) for x in finished}
    notes = [_UNION.format(len(results), config.candidates * len(results))]
    notes += [_OTHER_TASKS] * (len(tasks) > 1) + [_OTHER_SPLITS] * (len(splits) > 1)
    if failed := len(results) - len(finished):
        notes.append(_FAILED.format(failed, len(results)))
    return notes


def _conclude(
    path: Path, config: Config, grid: Sequence[Candidate], failures: Mapping[str, Failure]
) -> None:
    """The pick's model and result become the sweep's own, with every candidate listed."""
    results = [failures.get(c.name) or RunFolder(path / store.RUNS / c.name).result() for c in grid]
    entries = [_entry(*pair) for pair in zip(grid, results, strict=True)]
    certified = [index for index, entry in enumerate(entries) if entry["certificate"] is not None]
    if not certified:
        raise RunsFailedError(
            f"none of the {len(grid):,} candidates has a certificate. The first, "
            f"{describe(grid[0].settings)}, {entries[0]['problem']}",
            {name: failure.traceback for name, failure in failures.items()},
        )
    best = min(certified, key=lambda index: entries[index]["certificate"])
    picked = results[best]
    assert not isinstance(picked, Failure)
    folder.write_bytes(
        path / folder.MODEL, (path / entries[best]["folder"] / folder.MODEL).read_bytes()
    )
    own = {"method": "sweep", "learner": config.sweep.method, "best": best, "runs": entries}
    own["notes"] = [*_notes(config, results), *picked["notes"]]
    folder.write_json(path / folder.RESULT, {**picked, **own})


def run_sweep(config: Config, out: str | os.PathLike[str], *, resume: bool = False) -> RunFolder:
    """Train every candidate of `sweep.grid` into `out/runs/`, and pick the best certificate.

    δ is shared among the candidates, so the pick needs no validation set. `out` gets the pick's
    model and result, and under `runs` a line for each candidate, failed ones included. It must be
    new or empty, unless `resume` continues the sweep that it holds, with the same grid.
    """
    path, method = Path(out), config.sweep.method
    devices, workers = devices_and_workers(config.trainer, config.sweep.workers)
    config = with_grid(store.with_absolute_paths(config))
    grid, sections = candidates(config), (*SECTIONS[method], "sweep")
    data = hashlib.sha256(" ".join(sorted({c.data for c in grid})).encode()).hexdigest()
    identity = {"study": "sweep", "sweep.method": method} | store.counted_settings(config, sections)
    # The order of the keys numbers the candidates.
    identity |= {"sweep.grid": list(config.sweep.grid.items()), "data": data}
    with store.open_study(path, identity, resume=resume):
        folder.write_bytes(path / folder.CONFIG, config_text(config, sections).encode())
        missing = [c for c in grid if not (path / store.RUNS / c.name / folder.RESULT).is_file()]
        failures: dict[str, Failure] = {}

        def job(index: int) -> Job:
            own = (path / store.RUNS / missing[index].name).absolute()
            return functools.partial(_train, method, missing[index].config, own, os.getpid())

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
