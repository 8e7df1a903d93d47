"""The measured gap of any learner, over supersamples and coin splits."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import torch

from itgen.config.studies import check_run_counts
from itgen.data.frames import forgotten_groups, index_of, misaligned
from itgen.errors import InputError, check_integer, warn
from itgen.estimators.repeats import repeated_rows
from itgen.runs import folder
from itgen.studies import learners, store
from itgen.studies.estimates import estimate
from itgen.studies.gap_result import GapStudy, write_study
from itgen.studies.learners import Record
from itgen.studies.supersamples import Design, check_fits, default_pairs
from itgen.studies.workers import Failure, Job, RunsFailedError, run_jobs

# One failure already rules out a result; a few more show whether it is the rule.
_MOST_FAILURES = 5

RunKey = tuple[int, int]


class Study:
    """The runs of one design. They are kept under `path` if there is one, or else in memory."""

    def __init__(
        self,
        train: Callable[..., Any],
        inputs: Any,
        targets: Any,
        design: Design,
        path: Path | None,
    ) -> None:
        self.design, self.path = design, path
        self._train, self._inputs, self._targets = train, inputs, targets
        self._classes, self._labels = learners.encode_targets(targets)
        self._records: dict[RunKey, Record] = {}
        self._rows = functools.lru_cache(maxsize=1)(design.rows)

    def job(self, run: RunKey) -> Job:
        rows = self._rows(run[0]).ravel()
        return functools.partial(
            learners.record_run,
            self._train,
            learners.take(self._inputs, rows),
            learners.take(self._targets, rows),
            coins=self.design.coins(*run),
            classes=self._classes,
            seed=self.design.run_seed(*run),
        )

    def finished(self, run: RunKey) -> bool:
        return run in self._records if self.path is None else self._file(run).is_file()

    def record(self, run: RunKey) -> Record:
        if self.path is None:
            return self._records[run]
        return folder.read_arrays(self._file(run))

    def complete(
        self,
        *,
        devices: Sequence[str],
        workers: int | None,
        progress: bool,
        notes: Sequence[str] = (),
    ) -> GapStudy:
        """Make the runs that are missing, and estimate from all of them or not at all."""
        design, runs = self.design, self.design.runs()
        missing = [run for run in runs if not self.finished(run)]
        failures: dict[RunKey, Failure] = {}
        if missing and self.path is not None:
            # That of a smaller study, which follows from the runs that are kept.
            (self.path / folder.RESULT).unlink(missing_ok=True)

        def receive(index: int, outcome: Record | Failure) -> bool:
            if isinstance(outcome, Failure):
                failures[missing[index]] = outcome
            elif self.path is None:
                self._records[missing[index]] = outcome
            else:
                folder.write_arrays(self._file(missing[index]), outcome)
            return len(failures) < _MOST_FAILURES

        try:
            run_jobs(
                lambda index: self.job(missing[index]),
                receive,
                count=len(missing),
                finished=len(runs) - len(missing),
                devices=devices,
                workers=workers,
                label="runs" if progress else None,
            )
        finally:
            tracebacks = {self._name(run): failures[run].traceback for run in sorted(failures)}
            if self.path is not None:
                store.write_failures(self.path, tracebacks)
        if failures:
            error = RunsFailedError(self._failure_message(failures), tracebacks)
            error.add_note(next(iter(tracebacks.values())))
            raise error
        records = (
            [self.record((supersample, split)) for split in range(design.splits)]
            for supersample in range(design.supersamples)
        )
        return estimate(design, records, self._labels, notes)

    def _failure_message(self, failures: Mapping[RunKey, Failure]) -> str:
        runs, first = self.design.runs(), min(failures)
        where = "" if self.path is None else f" (tracebacks in {self.path / store.FAILURES})"
        return (
            f"{len(failures):,} of {len(runs):,} runs failed and {sum(map(self.finished, runs)):,} "
            f"finished{where}. There is no estimate, since leaving failed runs out could bias it. "
            f"The first was {self._name(first)}: {failures[first].summary}"
        )

    def _name(self, run: RunKey) -> str:
        return f"supersample {run[0]}, split {run[1]} (seed {self.design.run_seed(*run)})"

    def _file(self, run: RunKey) -> Path:
        assert self.path is not None
        return self.path / store.RUNS / f"{run[0]:03}-{run[1]:03}.npz"


def _count_rows(inputs: Any, targets: Any) -> int:
    try:
        rows, labels = (x.shape[0] if hasattr(x, "shape") else len(x) for x in (inputs, targets))
        learners.take(inputs, np.arange(min(rows, 2)))
    except (TypeError, LookupError):
        raise InputError("inputs and targets must be arrays, tensors, tables or lists") from None
    if rows != labels:
        raise InputError(f"inputs has {rows:,} rows and targets {labels:,}; give one label a row")
    return rows


def _pool_warnings(inputs: Any, targets: Any, design: Design) -> tuple[str, ...]:
    """A copy of a training row among the unused members would make the gap look smaller."""
    rows, labels = (learners.take(x, design.rows(0).ravel()) for x in (inputs, targets))
    found = repeated_rows(rows, learners.as_array(labels), None, noun="rows of a supersample")
    found += misaligned(inputs, {"targets": index_of(targets)})
    found += forgotten_groups(inputs, in_columns=True)
    no_groups = "In a study, which takes no groups, keep one row of each."
    return tuple(warn(f"{text} {no_groups}" if "group" in text else text) for text in found)


def _check_devices(train: Callable[..., Any], devices: Sequence[str] | None) -> list[str]:
    if not learners.takes_device(train) and devices is not None:
        raise InputError("to spread runs over devices, give train a keyword argument `device`")
    if devices is None:
        return ["cpu"]
    try:
        if isinstance(devices, str) or not devices:
            raise TypeError
        return [str(torch.device(device)) for device in devices]
    except (TypeError, RuntimeError):
        raise InputError(f"devices must be a list such as ['cuda:0']; got {devices!r}") from None


def _check_same_learner(study: Study, device: str) -> None:
    """A function cannot be compared with an earlier one, but what it makes of a run can."""
    run = next(filter(study.finished, study.design.runs()), None)
    if run is None:
        return
    old, new = study.record(run), study.job(run)(device)
    old, new = ({k: x for k, x in record.items() if k != "warnings"} for record in (old, new))
    if old.keys() != new.keys() or any(old[key].tobytes() != new[key].tobytes() for key in old):
        raise InputError(
            f"cannot resume: this training function does not repeat a run that {study.path} holds. "
            "Start a new study; if the function is not deterministic, describe it with `settings`"
        )


def measure_gap(
    train: Callable[..., Any],
    inputs: Any,
    targets: Any,
    *,
    n: int | None = None,
    supersamples: int = 5,
    splits: int = 30,
    seed: int = 0,
    workers: int | None = 1,
    devices: Sequence[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    settings: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> GapStudy:
    """Train many times on resampled rows, and set the measured gap beside its bounds.

    A supersample is n pairs of rows. In each run, fair coins choose the member of each pair to
    train on; the gap is the mean 0-1 loss on the other members, less that on the chosen ones. The
    rows must be i.i.d., and nothing in `train` may have been fitted on them.

    Each run has one thread and global generators seeded from (seed, supersample, split), so the
    result is the same for any number of workers. If a run fails, `RunsFailedError` is raised.

    Args:
        train: called as `train(inputs, targets, seed)`. It returns a predictor, or yields a
            `Snapshot` at each step of interest; see there for what a predictor is. If it has an
            argument `partners`, that gets the inputs and targets of the pairs' other members, for
            the `partners` of an `Accountant` and for nothing else.
        inputs: the pool of rows to draw from, as an array, a tensor, a table or a list.
        targets: the label of each row.
        n: rows in a training set; by default the most that keep the supersamples disjoint.
        supersamples: the number of supersamples, over which the intervals are taken.
        splits: runs on each supersample.
        seed: the seed of the supersamples, the coins and the runs.
        workers: joblib's processes; None uses every core unless the runs are very short.
        devices: shared out among the runs, and passed to `train` as `device=`.
        out: a new folder that keeps each finished run, the result and TensorBoard events.
        resume: continue the study in `out`, perhaps with more supersamples or splits.
        settings: plain values that describe `train`, which a resume must repeat. Without them a
            resume makes one finished run again, and must get the same predictions.
        progress: show how many runs have finished.

    Returns:
        The measured gap with its interval, and the bounds.

    Examples:
        >>> from sklearn.tree import DecisionTreeClassifier
        >>> def train(inputs, targets, seed):
        ...     return DecisionTreeClassifier(random_state=seed).fit(inputs, targets)
        >>> X = np.random.default_rng(0).normal(size=(300, 2))
        >>> study = itgen.studies.measure_gap(train, X, X.sum(1) > 0, splits=4)
        >>> study.measured_gap.mean > 0
        True
    """
    check_run_counts(supersamples, splits)
    pool, places = _count_rows(inputs, targets), _check_devices(train, devices)
    n = default_pairs(pool, supersamples) if n is None else check_integer("n", n)
    check_fits("n", n, pool)
    seed = check_integer("seed", seed, at_least=0)
    workers = None if workers is None else check_integer("workers", workers)
    if resume and out is None:
        raise InputError("resume needs out, the folder of the study to continue")
    design = Design(pool=pool, n=n, supersamples=int(supersamples), splits=int(splits), seed=seed)
    study = Study(train, inputs, targets, design, None if out is None else Path(out))
    doubts = _pool_warnings(inputs, targets, design)

    def complete() -> GapStudy:
        result = study.complete(devices=places, workers=workers, progress=progress)
        return dataclasses.replace(result, warnings=(*doubts, *result.warnings))

    if study.path is None:
        return complete()

    # A tensor's pickle holds its address.
    data = [learners.as_array(x) if isinstance(x, torch.Tensor) else x for x in (inputs, targets)]
    identity = {"study": "gap", "data": joblib.hash(data, "sha1", coerce_mmap=True)}
    identity |= vars(design) | {"settings": None if settings is None else dict(settings)}
    check = functools.partial(_check_same_learner, study, places[0]) if settings is None else None
    counts = ("supersamples", "splits")
    with store.open_study(study.path, identity, resume=resume, may_grow=counts, check=check):
        result = complete()
        learner = getattr(train, "__name__", type(train).__name__)
        write_study(study.path, result, {"learner": learner, "parameters": None, "seed": seed})
    return result
