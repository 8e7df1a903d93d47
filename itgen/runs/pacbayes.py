"""One PAC-Bayes run."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from itgen.config.schema import Config
from itgen.data import Rows
from itgen.lightning.pacbayes import PacBayesModule
from itgen.pacbayes.posteriors.sign.evaluation import classify
from itgen.pacbayes.recipe import build_learner, build_model, with_defaults
from itgen.runs.fit import Run, open_run
from itgen.runs.folder import RunFolder
from itgen.runs.pacbayes_storage import load_network, read_transfer, store_network
from itgen.runs.prepare import Prepared


def _mapped(prepared: Prepared, rows: Rows) -> Rows:
    return Rows(prepared.features.transform(rows.inputs).numpy(), rows.targets, rows.ids)


def fit_pacbayes(run: Run) -> None:
    config, split = run.config, run.prepared.split
    settings, source, train, test = config.pacbayes, None, split.train, split.test
    if settings.prior_run is not None:
        transfer = read_transfer(
            settings.prior_run,
            run.prepared,
            independent=settings.independent_prior,
            resumed=run.resumed,
        )
        run.prepared, source = transfer.prepared, transfer.source
        train, test = transfer.train, transfer.test
        hidden = list(source.hidden) if settings.hidden is None else settings.hidden
        settings = dataclasses.replace(settings, hidden=hidden, prior_run=transfer.path)
    prepared, classes = run.prepared, len(split.classes)
    settings = with_defaults(settings, rows=len(train), classes=classes)
    model = build_model(
        settings, prepared.features.output_shape, classes=classes, seed=config.seed, source=source
    ).to(run.dtype)
    learner = build_learner(
        settings,
        model,
        _mapped(prepared, train),
        delta=config.delta,
        candidates=config.candidates,
        seed=config.seed,
        train_prior=not run.resumed,
    )
    assert settings.steps is not None
    module = PacBayesModule(
        learner,
        steps=settings.steps,
        test_set=_mapped(prepared, test) if len(test) else None,
        evaluate_every=settings.evaluate_every,
    )
    run.fit(dataclasses.replace(config, pacbayes=settings), module)
    run.finish(
        module,
        model=store_network(model, split),
        fields={
            "parameters": sum(layer.mean.numel() for layer in model.layers),
            "posterior": model.describe(),
            "prior_rows": len(model.seen),
            "test_rows": len(test),
            "vote_train_error": module.figures["vote/train_error"],
            "vote_test_error": module.figures.get("vote/test_error"),
        },
    )


def run_pacbayes(config: Config, out: str | os.PathLike[str], *, resume: bool = False) -> RunFolder:
    """Learn a prior and a posterior, and store the certificate and the predictor in `out`.

    `out` must be new or empty, unless `resume` continues the run that it holds.
    """
    with open_run("pacbayes", config, out, resume=resume) as run:
        fit_pacbayes(run)
    return RunFolder(out)


def load_pacbayes_model(stored: dict[str, Any], *, vote: bool) -> Callable[[Tensor], Tensor]:
    """From a batch of features to class indices. Draws follow torch's global generator."""
    model = load_network(stored)

    def classes(features: Tensor) -> Tensor:
        generator = np.random.default_rng(torch.randint(1 << 62, (2,)).tolist())
        return classify(model, model.embed(features), vote=vote, generator=generator)

    return classes
