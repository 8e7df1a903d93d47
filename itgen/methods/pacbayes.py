"""PAC-Bayes: a posterior over a network's weights, certified by its distance from a prior."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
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
from itgen.methods.network import network_for, weights_dtype
from itgen.methods.pacbayes_gaussian import blueprint, same_network, wrap
from itgen.methods.pacbayes_storage import load_network, plain_values, read_transfer, rows_behind
from itgen.methods.problem import Prepared, Problem, independent
from itgen.models.copying import independent_copy
from itgen.pacbayes.claims import NO_GROUP_PRECISION
from itgen.pacbayes.posteriors.base import Posterior
from itgen.pacbayes.posteriors.gaussian.network import GaussianNetwork
from itgen.pacbayes.priors import continue_from
from itgen.pacbayes.recipe import build_learner, build_model, with_defaults
from itgen.tasks import Task, TaskFacts
from itgen.theory import Bound, Report

if TYPE_CHECKING:
    from itgen.lightning.loop import StepHooks

_UNUSED_FACTORY = (
    "This is a sign network, and not that of model.factory; for that, set pacbayes.network=model."
)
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
        self.model = model = _model(self.config, problem).to(device, weights_dtype(config))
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
        drawn = [model.shift] if isinstance(model, GaussianNetwork) else model.weights
        self.parameters, self.seen = sum(x.numel() for x in drawn), model.seen
        self._test, self._draws = problem.test, stream(seed, "predictions")
        self._shape = problem.shape

    @classmethod
    def sections_for(cls, config: Config) -> tuple[str, ...]:
        networks = [config.pacbayes.network, *config.sweep.grid.get("pacbayes.network", ())]
        return (*cls.sections, "model") if "model" in networks else cls.sections

    @classmethod
    def stored_factory(cls, stored: Stored) -> str | None:
        return stored["network"]["config"]["factory"] if "network" in stored else None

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
        if config.pacbayes.network == "model":
            return {"pacbayes.prior_fraction": [0.0, 0.3, 0.5, 0.7]}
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
        network = "model" if "network" in stored["model"] else "sign"
        if network != config.pacbayes.network:
            raise InputError(f"the run in {run} has pacbayes.network={network}: use the same")
        if network == "model":
            config = same_network(config, stored["model"], run)
        options = {"independent": vouched, "resumed": resumed}
        prepared = read_transfer(run, stored, prepared, **options, factory=config.model.factory)
        hidden = list(prepared.start.hidden) if hidden is None and network == "sign" else hidden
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
        unused = self.config.model.factory is not None and self.config.pacbayes.network == "sign"
        notes = (*report.notes, *[_UNUSED_FACTORY] * unused)
        return dataclasses.replace(report, claims=claims, notes=notes), {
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
        config = _with(self.config, prior_fraction=0.0, extractor=None, prior_run=None)
        if isinstance(self.model, GaussianNetwork):
            # As plain values, since only the factory's own call can import its classes.
            return config, self._plain_values()
        return _with(config, independent_prior=False), self.model

    def _plain_values(self) -> dict[str, Any]:
        values = plain_values(self.model)
        if isinstance(self.model, GaussianNetwork):
            values["network"] = blueprint(self.model, self.config, self._shape)
        return values

    def store(self, split: Split) -> dict[str, Any]:
        return self._plain_values() | rows_behind(split)

    @classmethod
    def load(
        cls, stored: Stored, task: Task, shape: Shape, *, seed: int, factory: str | None, vote: bool
    ) -> Callable[[Tensor], Tensor]:
        model = load_network(stored, factory)

        def predict(features: Tensor) -> Tensor:
            generator = np.random.default_rng(torch.randint(1 << 62, (2,)).tolist())
            return model.classify(model.embed(features), vote=vote, generator=generator)

        return predict


def _model(config: Config, problem: Problem) -> Posterior:
    """Before its prior sees a row of this problem."""
    settings, start, classes = config.pacbayes, problem.start, problem.task.outputs
    if start is not None and settings.prior_run is None:  # A `template` is the prior itself.
        plain = isinstance(start, Mapping)
        return load_network(start, config.model.factory) if plain else independent_copy(start)
    if settings.network == "sign":
        return build_model(settings, problem.shape, classes=classes, seed=config.seed, source=start)
    network = network_for(config, problem.task, problem.shape)
    model = wrap(network, config.model, classes=classes, prior_scale=settings.prior_scale)
    if start is not None:
        continue_from(start, model)
        model.sketches = start.sketches  # These know the run's rows by their columns' names.
    return model


def _with(config: Config, **settings: Any) -> Config:
    return dataclasses.replace(config, pacbayes=dataclasses.replace(config.pacbayes, **settings))
