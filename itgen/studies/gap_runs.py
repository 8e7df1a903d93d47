"""`itgen gap`: the SGLD or PAC-Bayes learner of a config, as a study's training function."""

import copy
import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from itgen.config.loading import config_text, load_config
from itgen.config.schema import Config
from itgen.core.guards import evaluation_mode
from itgen.core.streams import stream
from itgen.data import Rows
from itgen.errors import InputError
from itgen.models import build_network
from itgen.pacbayes.posteriors.sign.evaluation import classify
from itgen.pacbayes.posteriors.sign.network import SignNetwork
from itgen.pacbayes.recipe import build_learner, build_model, with_defaults
from itgen.runs import folder, resuming
from itgen.runs.fit import SECTIONS
from itgen.runs.pacbayes_storage import read_transfer
from itgen.runs.prepare import Prepared, prepare
from itgen.runs.result import provenance_fields
from itgen.runs.sgld import build_accountant, count_parameters, network_for
from itgen.runs.sgld_settings import resolve_sgld
from itgen.studies import store
from itgen.studies.gap import Study
from itgen.studies.gap_result import GapStudy, write_study
from itgen.studies.learners import Snapshot
from itgen.studies.supersamples import Design, check_fits, default_pairs
from itgen.studies.workers import devices_and_workers, isolated
from itgen.theory import Bound, Report

_KL = "the KL from the prior, for a classifier drawn from the posterior"
_PRIOR = (
    "The prior was learned once, on {:,} rows that no supersample holds, and every figure is given "
    "that prior. n counts the posterior's rows alone."
)
_PICKED = (
    "This config was picked from {:,} candidates. The figures describe training it on fresh rows, "
    "not the picked run, and may flatter it if the pick used these same rows."
)


@dataclass(frozen=True, kw_only=True, eq=False)
class _Setup:
    """A resolved config, its training function, and the rows that the function never saw."""

    config: Config
    train: Callable[..., Iterator[Snapshot]]
    inputs: Tensor
    targets: Tensor
    n: int
    parameters: int
    notes: tuple[str, ...] = ()


def _dtype(config: Config) -> torch.dtype:
    return torch.float64 if config.trainer.precision == 64 else torch.float32


def _evaluated_steps(steps: int | None, every: int | None) -> list[int]:
    assert steps is not None and every is not None
    return [*range(max(1, every), steps, max(1, every)), steps]


def _labels(network: nn.Module, inputs: Tensor) -> Tensor:
    with evaluation_mode(network):
        scores = network(inputs.to(next(network.parameters())))
    if scores.isnan().any():
        raise InputError("the network's outputs are NaN; lower sgld.lr")
    return scores.argmax(1)


def _train_sgld(
    config: Config, classes: int, inputs: Tensor, targets: Tensor, seed: int, device: str
) -> Iterator[Snapshot]:
    config = dataclasses.replace(config, seed=seed, candidates=1)
    shape = tuple(inputs.shape[1:])
    network = build_network(config.model, input_shape=shape, classes=classes, seed=seed)
    rows = TensorDataset(inputs, targets)
    accountant = build_accountant(config, network.to(device, _dtype(config)), rows)
    optimizer = accountant.optimizer

    def predict(rows: Tensor) -> Tensor:
        with optimizer.predictor_weights():
            return _labels(network, rows)

    for step in _evaluated_steps(config.sgld.steps, config.sgld.evaluate_every):
        for batch in accountant.batches(step - optimizer.steps):
            accountant.backward(batch)
            optimizer.step()
        yield Snapshot(step=step, predictor=predict, report=accountant.report(evaluate=False))


def _sgld_setup(config: Config, prepared: Prepared) -> _Setup:
    pool, classes = len(prepared.split.train), len(prepared.split.classes)
    n = config.data.train_size or default_pairs(pool, config.gap.supersamples)
    check_fits("data.train_size", n, pool)
    network = network_for(config, prepared).to(_dtype(config))
    parameters = count_parameters(network)
    config = load_config(config, {"data.train_size": n})
    config = resolve_sgld(config, n=n, classes=classes, parameters=parameters)
    inputs, targets = prepared.train.tensors
    # Refuses a model that cannot be accounted, before anything is written.
    build_accountant(config, network, TensorDataset(inputs[:n], targets[:n]))._engine()
    train = functools.partial(_train_sgld, config, classes)
    return _Setup(
        config=config, train=train, inputs=inputs, targets=targets, n=n, parameters=parameters
    )


def _train_posterior(
    config: Config, prior: SignNetwork, inputs: Tensor, targets: Tensor, seed: int, device: str
) -> Iterator[Snapshot]:
    model, n = copy.deepcopy(prior).to(device), len(targets)
    # The prior's rows have left the pool, and no true id is negative.
    rows = Rows(inputs.numpy(), targets.numpy(), -1 - np.arange(n))
    settings = dataclasses.replace(config.pacbayes, prior_fraction=0.0, extractor=None)
    learner = build_learner(settings, model, rows, delta=config.delta, candidates=1, seed=seed)
    draws = stream(seed, "predictions")

    def predict(rows: Tensor) -> Tensor:
        return classify(model, model.embed(rows), vote=False, generator=draws)

    for step in _evaluated_steps(settings.steps, settings.evaluate_every):
        learner.fit(step - learner.steps)
        kl = Bound(kind="estimate", information=float(model.kl().detach()), conditions=_KL)
        report = Report(n=n, steps=step, bounds={"kl": kl})
        yield Snapshot(step=step, predictor=predict, report=report)


def _pacbayes_setup(config: Config, prepared: Prepared) -> _Setup:
    """The KL says nothing of the rows that trained the prior, so those stay out of the study."""
    settings, source, pool = config.pacbayes, None, prepared.split.train
    classes = len(prepared.split.classes)
    if settings.prior_run is not None:
        transfer = read_transfer(settings.prior_run, prepared)
        prepared, source, pool = transfer.prepared, transfer.source, transfer.train
        hidden = list(source.hidden) if settings.hidden is None else settings.hidden
        settings = dataclasses.replace(settings, hidden=hidden, prior_run=transfer.path)
    if (size := config.data.train_size) is None:
        share = 0.5 if settings.prior_fraction is None else settings.prior_fraction
        room = int(len(pool) / (1 + share / (1 - share) / (2 * config.gap.supersamples))) - 2
        size = max(2, int(default_pairs(room, config.gap.supersamples) / (1 - share)))
    settings = with_defaults(settings, rows=size, classes=classes)
    prior_rows = round(size * (settings.prior_fraction or 0))
    if (needed := 2 * size - prior_rows) > len(pool):
        raise InputError(
            f"the prior's {prior_rows:,} rows and a supersample of {size - prior_rows:,} pairs "
            f"need {needed:,} rows, and the data has {len(pool):,} to draw from; lower "
            "data.train_size, or bring more rows"
        )
    pool = Rows(prepared.features.transform(pool.inputs).numpy(), pool.targets, pool.ids)
    shape, seed = prepared.features.output_shape, config.seed
    with isolated(seed, "cpu"):
        prior = build_model(settings, shape, classes=classes, seed=seed, source=source)
        prior, first = prior.to(_dtype(config)), pool.take(slice(size))
        build_learner(settings, prior, first, delta=config.delta, candidates=1, seed=seed)
    pool = pool.take(~np.isin(pool.ids, prior.seen))
    config = dataclasses.replace(load_config(config, {"data.train_size": size}), pacbayes=settings)
    return _Setup(
        config=config,
        train=functools.partial(_train_posterior, config, prior),
        inputs=torch.from_numpy(pool.inputs),
        targets=torch.from_numpy(pool.targets),
        n=size - prior_rows,
        parameters=sum(layer.mean.numel() for layer in prior.layers),
        notes=(_PRIOR.format(len(prior.seen)),) if len(prior.seen) else (),
    )


def _whole_pool(config: Config) -> Config:
    """The unused members of the pairs are the test, so all but one row can join the pool."""
    return load_config(
        config, {"data.train_size": None, "data.test_size": config.data.test_size or 1}
    )


def _fields(setup: _Setup, prepared: Prepared) -> dict[str, Any]:
    fields, split = provenance_fields(setup.config, prepared), prepared.split
    first = (
        f"Data: {split.name}, {len(setup.targets):,} rows to draw supersamples from, "
        f"{len(split.reserved):,} reserved"
    )
    summary = "\n".join([first, *split.summary.split("\n")[1:]])
    sizes = {"train_size": setup.n, "test_size": setup.n, "pool": len(setup.targets)}
    fields["data"] |= sizes | {"summary": summary}
    return {"learner": setup.config.gap.method, "parameters": setup.parameters, **fields}


def run_gap(config: Config, out: str | os.PathLike[str], *, resume: bool = False) -> GapStudy:
    """`measure_gap` for the learner of a config, stored in `out`.

    Features are fitted once, on the reserved rows. `data.train_size` is each run's number of rows.
    `out` must be new or empty, unless `resume` continues its study, perhaps with more runs.
    """
    path, method = Path(out), config.gap.method
    devices, workers = devices_and_workers(config.trainer, config.gap.workers)
    if resume and (path / store.STUDY).is_file() and (path / folder.CONFIG).is_file():
        stored = folder.RunFolder(path).config()
        folder.check_factory(stored.model.factory, config.model.factory)
        config = resuming.inherit(config, stored)
    prepared = prepare(_whole_pool(config))
    setup = (_sgld_setup if method == "sgld" else _pacbayes_setup)(config, prepared)
    config, sections = store.with_absolute_paths(setup.config), (*SECTIONS[method], "gap")
    fields = _fields(setup, prepared)
    design = Design(
        pool=len(setup.targets),
        n=setup.n,
        supersamples=config.gap.supersamples,
        splits=config.gap.splits,
        seed=config.seed,
    )
    identity = {"study": "gap", "data": prepared.split.fingerprint}
    identity |= {"gap.method": method} | store.counted_settings(config, sections)
    if method == "pacbayes" and (source := config.pacbayes.prior_run) is not None:
        identity["the prior's SHA-256"] = folder.RunFolder(source).result()["model_sha256"]
    notes = setup.notes + (_PICKED.format(config.candidates),) * (config.candidates > 1)
    counts = ("gap.supersamples", "gap.splits")
    with store.open_study(path, identity, resume=resume, may_grow=counts):
        folder.write_bytes(path / folder.CONFIG, config_text(config, sections).encode())
        if progress := config.trainer.progress:
            print(fields["data"]["summary"], file=sys.stderr)
        study = Study(setup.train, setup.inputs, setup.targets, design, path)
        result = study.complete(devices=devices, workers=workers, progress=progress, notes=notes)
        write_study(path, result, fields)
    return result
