"""SGLD: noisy steps on an ordinary network, certified by what they reveal."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from torch import Tensor, nn

from itgen.config.schema import Config
from itgen.core.examples import like_of
from itgen.core.guards import evaluation_mode
from itgen.data import Rows, Split
from itgen.errors import InputError
from itgen.methods.method import Shape, SteppedMethod, Words
from itgen.methods.network import NetworkMethod, count_parameters, network_for, weights_dtype
from itgen.methods.problem import Problem, as_dataset
from itgen.methods.sgld_settings import difficulty_of, resolve_sgld, scaled, sgld_plan, sgld_rates
from itgen.methods.sgld_start import Start, divide, learn_start, outside_rows, positions_in
from itgen.sgld.accountant import Accountant
from itgen.sgld.bounds.records import CONDITIONAL
from itgen.sgld.gradients.tracing import SharedRowsError, affordable_partners
from itgen.sgld.optimizer import SGLD
from itgen.sgld.update import smallest_noise
from itgen.tasks import Task
from itgen.theory import Report

if TYPE_CHECKING:
    from itgen.lightning.loop import StepHooks

_NOISE_FACTORS = (0.25, 0.5, 1, 2, 4)
_SMALL_BATCHES = (
    "Small batches loosen the certificate. sgld.smoothing=0.9 tightens it, at the price of "
    "leave_one_out and of the bounds that follow single examples, such as subsampled."
)
_LEARNED = (
    "The start was trained without noise on {:,} rows, whose gradient also joined every step. "
    "n, the training error and the bounds leave those rows out."
)
_PARTNERS = "{} pair training rows with {:,} test rows, and take those to be from the same source."


class Langevin(NetworkMethod, SteppedMethod):
    name, folder, command = "sgld", "sgld", "train"
    sections = ("data", "task", "features", "model", "sgld", "trainer")
    words = Words(
        label="SGLD",
        subject="the {model} trained with SGLD",
        evidence="information-theoretic certificate from {n:,} training {examples}, with no test "
        "set",
        on_errors="SGLD's margin is read from the noise that the run drew, so it varies from seed "
        "to seed.",
        on_curves="Half of δ is kept for the step that the run planned to end at, so the "
        "certificate may drop there.",
    )

    def __init__(
        self, config: Config, problem: Problem, *, device: str = "cpu", train_start: bool = True
    ) -> None:
        task = problem.task
        network = network_for(config, task, problem.shape)
        self.parameters = count_parameters(network.to(device, weights_dtype(config)))
        difficulty = difficulty_of(task, problem.reserved)
        self.config = resolve_sgld(
            config, n=problem.n, difficulty=difficulty, parameters=self.parameters
        )
        self._all_rows, (own, certified) = problem.train, divide(config, problem.train)
        problem = dataclasses.replace(problem, train=certified)
        self._start = problem.start or Start(outside=outside_rows(config, own, problem.reserved))
        warnings: list[str] = []
        if own is not None and train_start:
            warnings = learn_start(network, config, task, own, certified)
        elif self._start.weights is not None:
            network.load_state_dict(self._start.weights)
        _check_noise(self.config, network, problem.n)
        outside = self._start.outside
        sgld, (lr, noise_std) = self.config.sgld, sgld_rates(self.config)
        assert sgld.sampling is not None and sgld.momentum is not None
        optimizer = SGLD(
            network.parameters(),
            lr=lr,
            noise_std=noise_std,
            momentum=sgld.momentum,
            weight_decay=sgld.weight_decay,
            average_power=sgld.average_power,
            seed=config.seed,
            independent_start=sgld.independent_start or own is not None,
        )
        accountant = functools.partial(
            Accountant,
            network,
            optimizer,
            as_dataset(problem.train),
            loss_fn=task.loss,
            evaluated_loss=task.evaluated_loss,
            sampling=sgld.sampling,
            batch_size=sgld.batch_size,
            clip_norm=sgld.clip_norm,
            folds=sgld.folds,
            smoothing=sgld.smoothing,
            planned_steps=sgld.steps,
            leave_one_out=sgld.leave_one_out,
            delta=config.delta,
            candidates=config.candidates,
            groups=problem.train.groups,
            claims=task.claims,
            class_weights=task.class_weights,
            outside_set=outside and as_dataset(outside),
            outside_groups=outside and outside.groups,
            precondition=sgld.precondition,
        )
        self._partners = _partners(self.config, problem, self.parameters)
        try:
            self.accountant = accountant(partners=self._partners and as_dataset(self._partners))
        except SharedRowsError:  # A test file that repeats the training rows costs two estimates.
            self.accountant = accountant()
        _ = self.accountant.gradient_path  # Refuses a model that cannot be accounted.
        for warning in warnings:
            optimizer.release.warn(warning)
        self._problem, self.seen = problem, np.zeros(0, np.int64) if own is None else own.ids

    @classmethod
    def resuming(cls, config: Config, problem: Problem) -> Self:
        return cls(config, problem, train_start=False)

    @classmethod
    def start_share(cls, config: Config) -> float | None:
        return config.sgld.start_fraction or None

    @classmethod
    def resolve(
        cls, config: Config, task: Task, shape: Shape, n: int, reserved: Rows | None = None
    ) -> Config:
        parameters = count_parameters(network_for(config, task, shape))
        return resolve_sgld(
            config, n=n, difficulty=difficulty_of(task, reserved), parameters=parameters
        )

    @classmethod
    def default_grid(cls, config: Config, resolved: Callable[[], Config]) -> dict[str, list[Any]]:
        if (beta := config.sgld.inverse_temperature) is not None:
            return {"sgld.inverse_temperature": [beta / factor**2 for factor in _NOISE_FACTORS]}
        noise = resolved().sgld.noise_std
        return {"sgld.noise_std": [scaled(noise, factor) for factor in _NOISE_FACTORS]}

    @functools.cached_property
    def module(self) -> "StepHooks":
        from itgen.lightning.sgld import SGLDModule

        sgld, test = self.config.sgld, self._problem.test
        assert sgld.steps is not None
        return SGLDModule(
            self.accountant,
            steps=sgld.steps,
            test_set=None if test is None else as_dataset(test),
            test_groups=None if test is None else test.groups,
            evaluate_every=sgld.evaluate_every,
        )

    def advance(self, step: int) -> None:
        for batch in self.accountant.batches(step - self.accountant.optimizer.steps):
            self.accountant.backward(batch)
            self.accountant.optimizer.step()

    def information(self) -> Report:
        return self.accountant.report(evaluate=False)

    def evaluate(self) -> tuple[Report, dict[str, Any]]:
        report, path = self.module.report, self.accountant.gradient_path
        sgld, notes = self.config.sgld, list(report.notes)
        if self._partners and (paired := [name for name in report.bounds if name in CONDITIONAL]):
            notes.append(_PARTNERS.format(" and ".join(paired), len(self._partners)))
        if not sgld.smoothing and 4 * (sgld.batch_size or report.n) <= report.n:
            notes.append(_SMALL_BATCHES)
        own = {"test_error": self.module.figures.get("error/test"), "gradient_path": path}
        if len(self.seen):
            notes.append(_LEARNED.format(len(self.seen)))
            own["prior_rows"] = len(self.seen)
        return dataclasses.replace(report, notes=tuple(notes)), own

    def memorized(self) -> list[tuple[int, float]]:
        try:
            found = self.accountant.memorized()
        except InputError:  # The report gives the reason, under leave_one_out.
            return []
        positions = positions_in(self._all_rows, self.config)
        return [(int(positions[row]), nats) for row, nats in found]

    def predict(self, features: Tensor) -> Tensor:
        network = self.accountant.model
        with self.accountant.optimizer.predictor_weights(), evaluation_mode(network):
            outputs = network(features.to(like_of(network)))
        if outputs.isnan().any():
            raise InputError("the network's outputs are NaN; lower sgld.lr")
        return self._problem.task.decode(outputs)

    def template(self) -> tuple[Config, Any]:
        # A study measures the gap itself.
        sgld = dataclasses.replace(self.config.sgld, leave_one_out=False)
        start = self._start
        if len(self.seen):
            sgld = dataclasses.replace(sgld, start_fraction=0.0, independent_start=True)
            weights = {k: x.cpu().clone() for k, x in self.accountant.model.state_dict().items()}
            start = dataclasses.replace(start, weights=weights)
        return dataclasses.replace(self.config, sgld=sgld), start

    def store(self, split: Split) -> dict[str, Any]:
        return self._stored(self.accountant.predictor(), self._problem.shape)


def _partners(config: Config, problem: Problem, parameters: int) -> Rows | None:
    """The first of the test rows, which are in random order and have no say in the run."""
    sgld, n = config.sgld, len(problem.train)
    if problem.test is None or sgld.smoothing or config.candidates > 1:
        return None
    if problem.train.groups is not None:
        return None
    if sgld.partners is not None:
        return problem.test.take(slice(min(n, sgld.partners))) or None
    # Without clipping, a user's network may have no cheap way to per-example gradients.
    if sgld.clip_norm is None and config.model.factory is not None:
        return None
    count = affordable_partners(n=n, batch_size=sgld.batch_size or n, parameters=parameters)
    return problem.test.take(slice(count))


def _check_noise(config: Config, network: nn.Module, n: int) -> None:
    """Refuse now a schedule that the optimizer would refuse at the end of a long run."""
    weights = list(network.parameters())
    least = smallest_noise([*(p.detach() for p in weights), weights[0].new_ones(1)])
    for step, noise_std in enumerate(sgld_plan(config, n=n, parameters=1).noise_std, start=1):
        if 0 < noise_std < least:
            raise InputError(
                f"sgld.noise_std falls to {noise_std:.3g} at step {step:,}, which rounding would "
                f"lose; give it a floor well above {least:.3g}, or set trainer.precision=64"
            )
