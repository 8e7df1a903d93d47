"""PAC-Bayes: a posterior over sign networks, certified by its distance from a prior."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor

from itgen.config.limits import check_weights_fit
from itgen.config.schema import Config
from itgen.core.claims import PRECISION, ClassClaim
from itgen.core.streams import stream
from itgen.data import Rows, Split
from itgen.errors import InputError
from itgen.methods.method import Shape, SteppedMethod, Stored, Words
from itgen.methods.network import weights_dtype
from itgen.methods.pacbayes_storage import load_network, read_transfer, store_network
from itgen.methods.problem import Prepared, Problem, independent
from itgen.pacbayes.claims import NO_GROUP_PRECISION
from itgen.pacbayes.recipe import build_learner, build_model, with_defaults
from itgen.tasks import Task, TaskFacts
from itgen.theory import Bound, Report

if TYPE_CHECKING:
    from itgen.lightning.loop import StepHooks

_KL = "the KL from the prior, for a classifier drawn from the posterior"


class PacBayes(SteppedMethod):
    name = folder = command = "pacbayes"
    sections = ("data", "task", "features", "pacbayes", "trainer")
    randomized = True
    words = Words(
        label="PAC-Bayes",
        subject="a classifier drawn at random from the PAC-Bayes posterior",
        short_subject="a classifier drawn from this posterior",
        evidence="PAC-Bayes bound on the Gibbs risk, from {n:,} training {examples} that the "
        "prior did not see, with no test set",
        condition="The PAC-Bayes certificate is for the average error of classifiers drawn from "
        "the posterior, not for one fixed set of weights. Their majority vote has its own, looser "
        "bound in the table.",
        on_errors="For PAC-Bayes both errors are those of a classifier drawn from the posterior.",
        on_curves="If the training error is sampled, the last evaluation draws the most, which by "
        "itself tightens its certificate.",
    )

    def __init__(
        self, config: Config, problem: Problem, *, device: str = "cpu", train_prior: bool = True
    ) -> None:
        task, rows, seed = problem.task, problem.train, config.seed
        self.config = self.resolve(config, task, problem.shape, problem.n)
        settings = self.config.pacbayes
        self._claims = [claim for claim in task.claims if isinstance(claim, ClassClaim)]
        if problem.start is None or settings.prior_run is not None:
            model = build_model(
                settings,
                problem.shape,
                classes=task.outputs,
                seed=seed,
                source=problem.start,
            )
        else:  # The start is a `template`, which is the prior itself.
            model = copy.deepcopy(problem.start)
        self.model = model.to(device, weights_dtype(config))
        self.learner = build_learner(
            settings,
            model,
            rows,
            delta=config.delta,
            candidates=config.candidates,
            seed=seed,
            train_prior=train_prior,
            claims=[f"{claim.kind}/{claim.position}" for claim in self._claims],
            class_weights=task.class_weights,
        )
        self.parameters, self.seen = sum(x.mean.numel() for x in model.layers), model.seen
        self._test, self._draws = problem.test, stream(seed, "predictions")

    @classmethod
    def refusal(cls, task: TaskFacts) -> str | None:
        if task.cap is not None:
            return "PAC-Bayes learns classifiers, and this target is a number"
        if task.grouped and any(name.startswith(PRECISION) for name in task.claims):
            return NO_GROUP_PRECISION
        return None

    @classmethod
    def resuming(cls, config: Config, problem: Problem) -> Self:
        return cls(config, problem, train_prior=False)

    @classmethod
    def resolve(
        cls, config: Config, task: Task, shape: Shape, n: int, reserved: Rows | None = None
    ) -> Config:
        filled = with_defaults(config.pacbayes, rows=n, classes=task.outputs)
        inputs = 1 if filled.extractor else math.prod(shape)
        check_weights_fit("pacbayes.hidden", [inputs, *(filled.hidden or ()), 1])
        check_weights_fit("pacbayes.extractor", [shape[0], *(filled.extractor or ())])
        return dataclasses.replace(config, pacbayes=filled)

    @classmethod
    def default_grid(cls, config: Config, resolved: Callable[[], Config]) -> dict[str, list[Any]]:
        return {"pacbayes.hidden": [[], [8], [32]]}

    @classmethod
    def start_share(cls, config: Config) -> float:
        return 0.5 if config.pacbayes.prior_fraction is None else config.pacbayes.prior_fraction

    @classmethod
    def earlier_run(cls, config: Config) -> str | None:
        return config.pacbayes.prior_run

    @classmethod
    def transfer(
        cls, config: Config, prepared: Prepared, path: str, stored: Stored, *, resumed: bool
    ) -> tuple[Config, Prepared]:
        run, hidden = str(config.pacbayes.prior_run), config.pacbayes.hidden
        if stored["method"] != cls.name:
            raise InputError(
                f"pacbayes.prior_run must be a PAC-Bayes run; {run} is {stored['method']}"
            )
        vouched = config.pacbayes.independent_prior
        prepared = read_transfer(run, stored, prepared, independent=vouched, resumed=resumed)
        hidden = list(prepared.start.hidden) if hidden is None else hidden
        return _with(config, hidden=hidden, prior_run=path), prepared

    @functools.cached_property
    def module(self) -> "StepHooks":
        from itgen.lightning.pacbayes import PacBayesModule

        steps, every = self.config.pacbayes.steps, self.config.pacbayes.evaluate_every
        assert steps is not None
        return PacBayesModule(self.learner, steps=steps, test_set=self._test, evaluate_every=every)

    def advance(self, step: int) -> None:
        self.learner.fit(step - self.learner.steps)

    def information(self) -> Report:
        kl = Bound(kind="estimate", information=float(self.model.kl().detach()), conditions=_KL)
        return Report(n=self.learner.n, steps=self.learner.steps, bounds={"kl": kl})

    def evaluate(self) -> tuple[Report, dict[str, Any]]:
        report, figures = self.module.report, self.module.figures
        # The model knows its classes by their positions.
        claims = {x.name: report.claims[f"{x.kind}/{x.position}"] for x in self._claims}
        return dataclasses.replace(report, claims=claims), {
            "test_error": figures.get("error/test"),
            "posterior": self.model.describe(),
            "prior_rows": len(self.model.seen),
            "test_rows": independent(self._test) if self._test else 0,
            "vote_train_error": figures["vote/train_error"],
            "vote_test_error": figures.get("vote/test_error"),
        }

    def predict(self, features: Tensor) -> Tensor:
        return self.model.classify(self.model.embed(features), vote=False, generator=self._draws)

    def template(self) -> tuple[Config, Any]:
        unset = {"prior_run": None, "independent_prior": False}
        return _with(self.config, prior_fraction=0.0, extractor=None, **unset), self.model

    def store(self, split: Split) -> dict[str, Any]:
        return store_network(self.model, split)

    @classmethod
    def load(
        cls, stored: Stored, task: Task, shape: Shape, *, seed: int, factory: str | None, vote: bool
    ) -> Callable[[Tensor], Tensor]:
        model = load_network(stored)

        def predict(features: Tensor) -> Tensor:
            generator = np.random.default_rng(torch.randint(1 << 62, (2,)).tolist())
            return model.classify(model.embed(features), vote=vote, generator=generator)

        return predict


def _with(config: Config, **settings: Any) -> Config:
    return dataclasses.replace(config, pacbayes=dataclasses.replace(config.pacbayes, **settings))
