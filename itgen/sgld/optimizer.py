"""Stochastic gradient Langevin dynamics, with a ledger of every step."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from itgen.core.evaluated_loss import ZERO_ONE, EvaluatedLoss
from itgen.errors import InputError, check_integer, check_number
from itgen.schedules import FromLr, Rate
from itgen.sgld import update
from itgen.sgld.audit.settings import WatchedGroup
from itgen.sgld.audit.statistics import GradientStatistics
from itgen.sgld.bounds.report import build_report
from itgen.sgld.rates import GroupRates, StepRates
from itgen.sgld.release import SYNC_INTERVAL, Release, check_distinct
from itgen.theory import Bound, Report

_UNIT_LOSS = "The gaps are for a loss between 0 and 1. For another, pass evaluated_loss."


class SGLD(torch.optim.Optimizer):
    """The optimizer of stochastic gradient Langevin dynamics, which records every step.

        w ← w − η_t·gradient + N(0, σ_t²·I)

    Alone, in any loop, it gives the `gradient_norm` bound, and `pensia` if the gradient's norm is
    bounded. With an `Accountant` it gives the far tighter ones, and the certificate.

    Args:
        params: parameters or groups. A group may set lr, noise_std, inverse_temperature, momentum
            and weight_decay.
        lr: η_t: a number, or a schedule or other function of the step t = 1, 2, ….
        noise_std: σ_t, likewise. It is not multiplied by the learning rate.
        inverse_temperature: β, for σ_t² = 2η_t/β; in the place of `noise_std`.
        momentum: applied to the noisy step, which keeps the bounds valid.
        weight_decay: λ; adds λ·w to the gradient.
        max_grad_norm: clip the batch gradient. This leaves only `pensia` and `gradient_norm`; the
            accountant's `clip_norm` clips each example instead.
        gradient_bound: a bound on the gradient's norm that you know to hold for all data and
            weights.
        average_power: predict with the average of the iterates that weights step t by t^power (0 is
            the plain average); None predicts with the last iterate.
        independent_start: declare that weights from an earlier run never saw this run's examples.
        seed: the seed of the noise, and of the accountant's batches and folds; None draws one.

    Examples:
        >>> x = torch.randn(200, 2)
        >>> y = (x[:, 0] > 0).long()
        >>> model = nn.Linear(2, 2)
        >>> optimizer = itgen.SGLD(
        ...     [model.weight], lr=0.1, noise_std=0.1, max_grad_norm=1.0, average_power=0, seed=0
        ... )
        >>> optimizer.add_param_group({"params": [model.bias], "lr": 0.01})
        >>> for _ in range(3):
        ...     optimizer.zero_grad()
        ...     F.cross_entropy(model(x), y).backward()
        ...     optimizer.step()
        >>> with optimizer.predictor_weights():
        ...     error = (model(x).argmax(1) != y).float().mean().item()
        >>> report = optimizer.report(n=200, train_error=error)
        >>> optimizer.load_state_dict(optimizer.state_dict())
        >>> optimizer.steps, optimizer.seed, sorted(optimizer.bounds(n=200))
        (3, 0, ['gradient_norm', 'pensia'])
    """

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]],
        *,
        lr: Rate,
        noise_std: Rate | FromLr | None = None,
        inverse_temperature: Rate | None = None,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        max_grad_norm: float | None = None,
        gradient_bound: float | None = None,
        average_power: float | None = None,
        independent_start: bool = False,
        seed: int | None = None,
    ) -> None:
        if max_grad_norm is not None:
            max_grad_norm = check_number("max_grad_norm", max_grad_norm, above=0)
        if gradient_bound is not None:
            gradient_bound = check_number("gradient_bound", gradient_bound, above=0)
        if average_power is not None:
            average_power = check_number("average_power", average_power, at_least=0, at_most=20)
        self._max_grad_norm = max_grad_norm
        self._average_power, self._average_mass = average_power, 0.0
        self.release = Release(self, seed=seed, independent_start=independent_start)
        self.release.declared_bound = gradient_bound
        self._rates: list[GroupRates] = []
        self._smallest_noise: list[float] = []
        defaults = {"lr": lr, "noise_std": noise_std, "inverse_temperature": inverse_temperature}
        super().__init__(params, defaults | {"momentum": momentum, "weight_decay": weight_decay})

    def __getstate__(self) -> dict[str, Any]:
        # torch keeps only the groups and their state, which would lose the ledger in a copy.
        return {key: value for key, value in vars(self).items() if key != "step"}

    @property
    def steps(self) -> int:
        """The number of steps taken so far."""
        shown = self.release.shown_steps
        return self.release.steps if shown is None else shown

    @property
    def seed(self) -> int:
        """The seed in use, whether it was given, drawn or loaded."""
        return self.release.seed

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters to train, as with any torch optimizer.

        Args:
            param_group: `params`, and any of `lr`, `noise_std`, `inverse_temperature`, `momentum`
                and `weight_decay`.
        """
        group = dict(param_group)
        if "noise_std" in group or "inverse_temperature" in group:
            group = {"noise_std": None, "inverse_temperature": None} | group
        group = WatchedGroup(self.defaults | group)
        rates = GroupRates(group, self.steps + 1)
        super().add_param_group(group)
        self._rates.append(rates)
        for parameter in group["params"]:
            update.check_parameter(parameter)
        check_distinct(self.release.parameters())

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one noisy step, and count it.

        Args:
            closure: a function that computes the gradients and returns the loss. It is called
                first.

        Returns:
            What `closure` returned, or None.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            self._step()
        return loss

    def bounds(
        self, *, n: int, evaluated_loss: EvaluatedLoss = ZERO_ONE, train_error: float | None = None
    ) -> dict[str, Bound]:
        """Compute only the bounds of `report`.

        Args:
            n: the number of training examples.
            evaluated_loss: the loss that the bounds speak of; 0-1 by default.
            train_error: as for `report`.

        Returns:
            Each bound that holds, by name.
        """
        return dict(self.report(n=n, evaluated_loss=evaluated_loss, train_error=train_error).bounds)

    def report(
        self, *, n: int, evaluated_loss: EvaluatedLoss = ZERO_ONE, train_error: float | None = None
    ) -> Report:
        """Compute the bounds for the steps so far, whatever loop gave the gradients.

        Args:
            n: the number of training examples.
            evaluated_loss: the loss that the bounds speak of; 0-1 by default.
            train_error: the frozen predictor's mean evaluated loss on all n examples, if you want
                estimates of the risk too.

        Returns:
            The bounds that hold, and why the others do not. The certificate comes only from
            `Accountant.report`.
        """
        setup = self.release.settle().setup
        if setup is not None and setup.n != n:
            raise InputError(f"n is {n}, but the accountant's training set has {setup.n} examples")
        if train_error is not None:
            low, high = evaluated_loss.low, evaluated_loss.high
            train_error = check_number("train_error", train_error, at_least=low, at_most=high)
        report = build_report(
            self.release.tally,
            n=check_integer("n", n),
            loss=evaluated_loss,
            train_error=train_error,
            unevaluated="needs the training error that accountant.report() measures",
            candidates=self.release.candidates,
        )
        return replace(report, notes=(*report.notes, *[_UNIT_LOSS] * (evaluated_loss is ZERO_ONE)))

    @contextmanager
    def predictor_weights(self) -> Iterator[None]:
        """Give the model the predictor's weights for the length of a `with` block.

        Yields:
            Nothing. Inside the block the parameters hold the average, if one is kept.
        """
        averages = {p: state["average"] for p, state in self.state.items() if "average" in state}
        with self.release.substituted(averages):
            yield

    def state_dict(self) -> dict[str, Any]:
        """Save the run, with the record of its steps.

        Returns:
            All that an exact resume needs beside the model's weights and the schedules, which you
            pass again.
        """
        average = {"average_power": self._average_power, "average_mass": self._average_mass}
        return copy.deepcopy(super().state_dict()) | self.release.state_dict() | average

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue a saved run. The optimizer must have the same `average_power`.

        Args:
            state_dict: what `state_dict` returned.
        """
        if "ledger" not in state_dict:
            raise InputError("this state has no ledger; load a state_dict that itgen.SGLD wrote")
        if state_dict["average_power"] != self._average_power:
            raise InputError(
                f"this state was saved with average_power={state_dict['average_power']}; "
                "the predictor is chosen before training, so pass the same value"
            )
        self.release.load_state_dict(state_dict)
        super().load_state_dict(
            copy.deepcopy({k: state_dict[k] for k in ("state", "param_groups")})
        )
        self.param_groups = [WatchedGroup(group) for group in self.param_groups]
        self._average_mass, self._smallest_noise = state_dict["average_mass"], []
        for group, rates in zip(self.param_groups, self._rates, strict=True):
            rates.prepare(group, self.steps + 1)

    def _step(self) -> None:
        release, step = self.release, self.steps + 1
        groups = release.trainable()
        for parameter in (p for group in groups for p in group):
            update.check_parameter(parameter)
        passes = release.choose_passes()
        if passes is not None and not passes.can_update(release.parameters(), self.state):
            passes = None
        fused = passes if release.steer is None else None
        weights = release.open(compare=fused is None)
        rates = self._step_rates(step, groups)
        gradients = [p.grad for group in groups for p in group if p.grad is not None]
        checksums, squares = (passes and passes.survey(gradients)) or (None, None)
        statistics = GradientStatistics(
            groups,
            rates,
            weights,
            squares,
            enforced_bound=self._max_grad_norm,
            declared_bound=release.declared_bound,
        )
        noise = release.noise(None if fused else [r.noise_std for r in rates])
        batch = release.contributions(rates, checksums) if release.contributions else []
        release.count([*batch, statistics])
        steer, release.steer = release.steer, None

        moves, share, measured = self._moves(noise, rates), 0.0, None
        if self._average_power is not None:
            self._average_mass += (weight := step**self._average_power)
            share = weight / self._average_mass
        if fused is None:
            update.move_plainly(moves, statistics.clip_factor, share, steer)
        else:
            factor = 1.0 if statistics.clip_factor is None else float(statistics.clip_factor)
            measured = fused.update(moves, factor, share)
        for group, schedules in zip(self.param_groups, self._rates, strict=True):
            schedules.prepare(group, step + 1)
        release.close(measured)

    def _moves(self, noise: list[list[Tensor]], rates: list[StepRates]) -> list[update.Move]:
        moves = []
        for group, parts, own in zip(self.param_groups, map(iter, noise), rates, strict=True):
            for parameter in group["params"]:
                if not parameter.requires_grad:
                    moves.append(update.Move(parameter, None, self.state.get(parameter, {}), own))
                    continue
                state = self.state[parameter]
                if self._average_power is not None and "average" not in state:
                    state["average"] = parameter.detach().clone()
                moves.append(update.Move(parameter, next(parts), state, own))
        return moves

    def _step_rates(self, step: int, groups: list[list[Tensor]]) -> list[StepRates]:
        if len(self._smallest_noise) != len(groups) or step % SYNC_INTERVAL == 1:
            self._smallest_noise = [update.smallest_noise(parameters) for parameters in groups]
        result = []
        for group, schedules, least in zip(
            self.param_groups, self._rates, self._smallest_noise, strict=True
        ):
            result.append(rates := schedules.resolve(group, step))
            if 0 < rates.noise_std < least:
                raise InputError(
                    f"noise_std is {rates.noise_std:.3g} at step {step}, and weights of this size "
                    f"would round it away; keep it above {least:.3g} (a schedule takes a floor), "
                    "or use float64"
                )
        return result
