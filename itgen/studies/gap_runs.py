"""`itgen gap`: the method of a config, as a study's training function."""

import dataclasses
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from itgen.config.loading import load_config
from itgen.config.schema import Config
from itgen.data import Rows
from itgen.errors import InputError, collected_warnings
from itgen.methods import STEPPED, SteppedMethod
from itgen.methods.problem import Problem, as_dataset
from itgen.runs import folder, resuming
from itgen.runs.prepare import prepare, print_summary, ready_for, with_absolute_paths
from itgen.runs.result import DataFacts, RunResult, tuning_notes, versions
from itgen.studies import store
from itgen.studies.gap import Study
from itgen.studies.gap_result import GapStudy, write_study
from itgen.studies.learners import Snapshot
from itgen.studies.supersamples import Design, check_fits, default_pairs
from itgen.studies.workers import devices_and_workers, isolated
from itgen.tasks import Task

_PRIOR = (
    "The prior or start was learned once, on {:,} rows that no supersample holds, and every figure "
    "takes it as given. n counts the other rows of a run."
)
_PICKED = (
    "This config was picked from {:,} candidates. The figures describe training it on fresh rows, "
    "not the picked run, and may flatter it if the pick used these same rows."
)


def _train(
    method: type[SteppedMethod],
    task: Task,
    config: Config,
    start: Any,
    inputs: Tensor,
    targets: Tensor,
    seed: int,
    device: str,
    partners: tuple[Tensor, Tensor],
) -> Iterator[Snapshot]:
    # The start's rows have left the pool, and no true id is negative.
    ids = -1 - np.arange(len(targets))
    rows = Rows(inputs.numpy(), targets.numpy(), ids)
    unused = Rows(partners[0].numpy(), partners[1].numpy(), ids - len(ids))
    config = dataclasses.replace(config, seed=seed, candidates=1)
    training = method(
        config, Problem(task=task, train=rows, test=unused, start=start), device=device
    )
    for step in training.checked_steps():
        training.advance(step)
        yield Snapshot(step=step, predictor=training.predict, report=training.information())


def _sizes(method: type[SteppedMethod], config: Config, problem: Problem) -> tuple[int, int]:
    """The rows of one run, and how many of them are left once its start has been learned."""
    pool, size, count = len(problem.train), config.data.train_size, config.gap.supersamples
    if (share := method.start_share(config)) is None:
        check_fits("data.train_size", size := size or default_pairs(pool, count), pool)
        return size, size
    if size is None:
        room = int(pool / (1 + share / (1 - share) / (2 * count))) - 2
        size = max(2, int(default_pairs(room, count) / (1 - share)))
    config = method.resolve(config, problem.task, problem.shape, size)
    n = size - round(size * (method.start_share(config) or 0))
    if size + n > pool:
        raise InputError(
            f"the prior's {size - n:,} rows and a supersample of {n:,} pairs need {size + n:,} "
            f"rows, and the data has {pool:,} to draw from; lower data.train_size, or bring more "
            "rows"
        )
    return size, n


def _whole_pool(config: Config) -> Config:
    """The unused members of the pairs are the test, so all but one row can join the pool."""
    return load_config(
        config, {"data.train_size": None, "data.test_size": config.data.test_size or 1}
    )


def _facts(read: DataFacts, design: Design) -> dict[str, Any]:
    first = (
        f"Data: {read.name}, {design.pool:,} rows to draw supersamples from, "
        f"{read.reserved:,} reserved"
    )
    summary = "\n".join([first, *read.summary.split("\n")[1:]])
    facts = dataclasses.replace(read, train_size=design.n, test_size=design.n, summary=summary)
    return dataclasses.asdict(facts) | {"pool": design.pool}


def run_gap(config: Config, out: str | os.PathLike[str], *, resume: bool = False) -> GapStudy:
    """Run `measure_gap` for the learner of a config, and store the study, as `itgen gap`.

    Features are fitted once, on the reserved rows. `data.train_size` is each run's number of rows.

    Args:
        config: the settings, from `load_config`.
        out: the folder to write to. It must be new or empty, unless `resume` is set.
        resume: continue the study in `out`, perhaps with more runs.

    Returns:
        The measured gap with its interval, and the bounds.

    Examples:
        >>> small = {"supersamples": 2, "splits": 4, "workers": 1}
        >>> short = {"data.name": "breast-cancer", "sgld.steps": 1}
        >>> itgen.studies.run_gap(itgen.runs.load_config(short, {"gap": small}), "study").splits
        4
    """
    path, method = Path(out), STEPPED[config.gap.method]
    devices, workers = devices_and_workers(config.trainer, config.gap.workers)
    if resume and (path / store.STUDY).is_file() and (path / folder.CONFIG).is_file():
        stored = folder.resumed_config(path)
        folder.check_factory(stored.model.factory, config.model.factory)
        config = resuming.inherit(config, stored)
    config, prepared = ready_for(method, config, prepare(_whole_pool(config)))
    if prepared.facts.grouped or prepared.facts.cap is not None:
        raise InputError(
            "itgen gap pairs single rows and compares their predicted classes, so it takes neither "
            "data.group nor a regression; itgen train and itgen compare take both"
        )
    problem, (size, n) = prepared.problem, _sizes(method, config, prepared.problem)
    config = with_absolute_paths(load_config(config, {"data.train_size": size}))
    # The runs give their own warnings.
    with isolated(config.seed, "cpu"), collected_warnings():
        first = method(config, dataclasses.replace(problem, train=problem.train.take(slice(size))))
    config, sections = first.config, (*method.sections_for(config), "gap")
    # No bound speaks of the rows that trained the start, so those stay out of the study.
    seen = np.isin(problem.train.ids, first.seen)
    pool = problem.train.take(~seen) if seen.any() else problem.train
    design = Design(
        pool=len(pool),
        n=n,
        supersamples=config.gap.supersamples,
        splits=config.gap.splits,
        seed=config.seed,
    )
    identity = {"study": "gap", "data": prepared.split.fingerprint, "gap.method": method.name}
    identity |= resuming.counted_settings(config, sections, free=["workers"])
    if (earlier := method.earlier_run(config)) is not None:
        identity["the prior's SHA-256"] = RunResult.read(folder.RunFolder(earlier)).model_sha256
    notes = [_PRIOR.format(len(first.seen))] * bool(len(first.seen))
    notes += [_PICKED.format(config.candidates)] * (config.candidates > 1)
    notes += tuning_notes(config, prepared.split)
    data = _facts(DataFacts.of(prepared.split), design)
    fields = {"learner": method.name, "parameters": first.parameters, "seed": config.seed}
    fields |= {"delta": config.delta, "candidates": config.candidates, "data": data}
    train = functools.partial(_train, method, problem.task, *first.template())
    counts = ("gap.supersamples", "gap.splits")
    with store.open_study(path, identity, resume=resume, may_grow=counts):
        folder.write_config(path, config, sections)
        if progress := config.trainer.progress:
            print_summary(data["summary"])
        inputs, targets = as_dataset(pool).tensors
        study = Study(train, inputs, targets, design, path)
        result = study.complete(devices=devices, workers=workers, progress=progress, notes=notes)
        warnings = (*prepared.split.warnings, *result.warnings)
        result = dataclasses.replace(result, warnings=warnings)
        write_study(path, result, fields | {"versions": versions()})
    return result
