"""Stochastic gradient Langevin dynamics, with a ledger of every step."""

import copy
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from itgen.core import provenance
from itgen.core.checksums import Checksummer, FixedState, Unchanged, digest
from itgen.core.evaluated_loss import ZERO_ONE, EvaluatedLoss
from itgen.core.ranks import Ranks
from itgen.errors import InputError, check_integer, check_number
from itgen.schedules import FromLr, Rate
from itgen.sgld import update
from itgen.sgld.audit.ledger import Ledger
from itgen.sgld.audit.recorder import Reader, Recorder, reads_are_free
from itgen.sgld.audit.statistics import WEIGHTS_MOVED, GradientStatistics
from itgen.sgld.bounds.information import Tally
from itgen.sgld.bounds.report import build_report
from itgen.sgld.noise import NoiseBuffers, NoiseKey
from itgen.sgld.rates import Group, GroupRates, StepRates
from itgen.theory import Bound, Report

# How many steps may wait for their rows, and so how far an accelerator runs ahead of the host.
SYNC_INTERVAL = 50

_NO_LEDGER = (
    "these weights were trained before and came without their ledger; load the optimizer's "
    "state_dict too, or build a new model; or pass independent_start=True if the weights were "
    "reset, or never saw these examples"
)
_REPLICAS_DIFFER = (
    "the replicas' weights differ, so their gradients were not averaged; under manual "
    "optimization call self.manual_backward, not loss.backward"
)
_REACTIVE = (
    "the optimizer's settings were changed by something that may read the data, such as "
    "ReduceLROnPlateau or an assignment; use a schedule, or a scheduler of the step count alone"
)


class SGLD(torch.optim.Optimizer):
    """w ← w − η_t·gradient + N(0, σ_t²·I), with optional momentum and weight decay.

    Alone, in any loop, it gives the `gradient_norm` bound, and `pensia` if the gradient's norm is
    bounded. With an `Accountant` it gives the far tighter ones, and the certificate.

    Args:
        params: parameters or groups. A group may set lr, noise_std, inverse_temperature,
            momentum and weight_decay.
        lr: η_t: a number, or a schedule or other function of the step t = 1, 2, ….
        noise_std: σ_t, likewise. It is not multiplied by the learning rate.
        inverse_temperature: β, for σ_t² = 2η_t/β; in the place of `noise_std`.
        momentum: applied to the noisy step, which keeps the bounds valid.
        weight_decay: λ; adds λ·w to the gradient.
        max_grad_norm: clip the batch gradient. This leaves only `pensia` and `gradient_norm`;
            the accountant's `clip_norm` clips each example instead.
        gradient_bound: a bound on the gradient's norm that you vouch for, for all data and weights.
        average_power: predict with the average of the iterates that weights step t by t^power
            (0 is the plain average); None predicts with the last iterate.
        independent_start: vouch that weights from an earlier run never saw this run's examples.
        seed: of the noise, and of the accountant's batches and folds; None draws one.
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
        self._max_grad_norm, self._gradient_bound = max_grad_norm, gradient_bound
        self._average_power, self._average_mass = average_power, 0.0
        self._independent_start = independent_start
        self._seed_is_private = seed is None
        self._seed = (
            secrets.randbits(63) if seed is None else check_integer("seed", seed, at_least=0)
        )
        self._noise_label = ""
        self._recorder = Recorder(Ledger())
        self._tally = Tally(self._recorder.ledger)
        self._rates: list[GroupRates] = []
        self._noise: list[NoiseBuffers] = []
        self._smallest_noise: list[float] = []
        self._checksummer = Checksummer()
        self._checksums: Tensor | None = None
        self._initial_checksums = torch.zeros(0)
        self._fixed = FixedState()
        self._averaged = False
        # The accountant's part of a ledger row, from each group's precision.
        self._describe_batch: Callable[[Sequence[float]], list[Reader]] | None = None
        defaults = {"lr": lr, "noise_std": noise_std, "inverse_temperature": inverse_temperature}
        super().__init__(params, defaults | {"momentum": momentum, "weight_decay": weight_decay})

    def __getstate__(self) -> dict[str, Any]:
        # torch keeps only the groups and their state, which would lose the ledger in a copy.
        self._recorder.flush()
        kept = {key: value for key, value in vars(self).items() if key != "step"}
        noise = [NoiseBuffers() for _ in self._noise]
        return kept | {"_noise": noise, "_checksummer": Checksummer()}

    @property
    def steps(self) -> int:
        """The number of steps taken so far."""
        return self._recorder.steps

    @property
    def seed(self) -> int:
        return self._seed

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        group = dict(param_group)
        if "noise_std" in group or "inverse_temperature" in group:
            group = {"noise_std": None, "inverse_temperature": None} | group
        group = Group(self.defaults | group)
        rates = GroupRates(group, self.steps + 1)
        super().add_param_group(group)
        self._rates.append(rates)
        self._noise.append(NoiseBuffers())
        for parameter in group["params"]:
            update.check_parameter(parameter)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one noisy step, and count it."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            self._step()
        return loss

    def bounds(
        self, *, n: int, evaluated_loss: EvaluatedLoss = ZERO_ONE, train_error: float | None = None
    ) -> dict[str, Bound]:
        """The bounds of `report`, by name."""
        return dict(self.report(n=n, evaluated_loss=evaluated_loss, train_error=train_error).bounds)

    def report(
        self, *, n: int, evaluated_loss: EvaluatedLoss = ZERO_ONE, train_error: float | None = None
    ) -> Report:
        """What holds for a training set of `n` examples, whatever loop fed the gradients.

        `train_error` is the mean evaluated loss of the frozen predictor over all n examples.
        """
        setup = self._settled_ledger().setup
        if setup is not None and setup.n != n:
            raise InputError(f"n is {n}, but the accountant's training set has {setup.n} examples")
        if train_error is not None:
            low, high = evaluated_loss.low, evaluated_loss.high
            train_error = check_number("train_error", train_error, at_least=low, at_most=high)
        return build_report(
            self._tally,
            n=check_integer("n", n),
            loss=evaluated_loss,
            train_error=train_error,
            unevaluated="needs the training error that accountant.report() measures",
        )

    @contextmanager
    def predictor_weights(self) -> Iterator[None]:
        """Inside this block the parameters hold the average, if one is kept."""
        kept = {p: p.detach().clone() for p, state in self.state.items() if "average" in state}
        was_averaged, self._averaged = self._averaged, True
        try:
            for parameter in kept:
                parameter.data.copy_(self.state[parameter]["average"])
            if kept:
                provenance.remember(self._checksummer(self._parameters()), self._initial_checksums)
            yield
        finally:
            self._averaged = was_averaged
            for parameter, value in kept.items():
                parameter.data.copy_(value)

    def state_dict(self) -> dict[str, Any]:
        """All that an exact resume needs, but for the schedules, which you pass again."""
        return copy.deepcopy(super().state_dict()) | {
            "ledger": self._settled_ledger().state_dict(),
            "seed": self._seed,
            "noise_label": self._noise_label,
            "average_power": self._average_power,
            "average_mass": self._average_mass,
            "checksums": self._checksums,
            "initial_checksums": self._initial_checksums,
            "fixed_state": [self._fixed.places, self._fixed.sums],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "ledger" not in state_dict:
            raise InputError("this state has no ledger; load a state_dict that itgen.SGLD wrote")
        if state_dict["average_power"] != self._average_power:
            raise InputError(
                f"this state was saved with average_power={state_dict['average_power']}; "
                "the predictor is chosen before training, so pass the same value"
            )
        ledger = Ledger.from_state(state_dict["ledger"])
        if self._describe_batch is not None and self._recorder.ledger.setup is not None:
            ledger.adopt(self._recorder.ledger.setup)
        super().load_state_dict(
            copy.deepcopy({k: state_dict[k] for k in ("state", "param_groups")})
        )
        self.param_groups = [Group(group) for group in self.param_groups]
        self._recorder, self._tally = Recorder(ledger), Tally(ledger)
        self._seed, self._seed_is_private = state_dict["seed"], False
        self._noise_label = state_dict["noise_label"]
        self._initial_checksums = state_dict["initial_checksums"]
        self._average_mass, self._checksums = state_dict["average_mass"], state_dict["checksums"]
        self._fixed, self._smallest_noise = FixedState(*state_dict["fixed_state"]), []
        for group, rates in zip(self.param_groups, self._rates, strict=True):
            rates.prepare(group, self.steps + 1)
        if self.steps:
            provenance.mark_trained(self._parameters())

    def _parameters(self) -> list[Tensor]:
        return [p for group in self.param_groups for p in group["params"]]

    def _trainable(self) -> list[list[Tensor]]:
        return [[p for p in group["params"] if p.requires_grad] for group in self.param_groups]

    def _weights(self) -> Unchanged:
        """The weights now, against those that the last step left."""
        before = None if self._averaged else self._checksums
        parameters = self._parameters()
        return Unchanged(
            before, self._checksummer(parameters[: None if before is None else len(before)])
        )

    def _fixed_state(self, model: torch.nn.Module) -> Unchanged:
        """The model's buffers and other parameters now, against those of the first step."""
        if not self.steps:
            self._check_start(list(model.parameters()))
        return self._fixed.compare(model, self._parameters(), first=not self.steps)

    def _settled_ledger(self) -> Ledger:
        """The ledger with every step in it, checked against the weights as they are now."""
        ledger = self._recorder.flush()
        self._check_settings()
        if not self._weights():
            ledger.void("all", ledger.steps, f"after step {ledger.steps}, {WEIGHTS_MOVED}")
        if not ledger.steps:
            self._check_start(self._parameters())
        return ledger

    def _check_start(self, parameters: list[Tensor]) -> None:
        if not self._independent_start and provenance.was_trained(parameters):
            self._recorder.ledger.void("all", 0, _NO_LEDGER)

    def _check_settings(self) -> None:
        if self.steps and not all(Group.is_explained(group) for group in self.param_groups):  # type: ignore[arg-type]
            self._recorder.ledger.void(
                "all", self.steps + 1, f"after step {self.steps}, {_REACTIVE}"
            )

    def _join_replicas(self, ranks: Ranks) -> None:
        """Make sure that all ranks draw the same noise."""
        seeds = ranks.gather((self._seed, self._seed_is_private))
        if len({seed for seed, private in seeds if not private}) > 1:
            raise InputError("the ranks gave SGLD different seeds; replicas need the same noise")
        self._seed, self._seed_is_private = seeds[0][0], self._seed_is_private and ranks.size == 1

    def _check_replicas(self, ranks: Ranks) -> None:
        """Give all ranks the same verdict. Each must call it."""
        if ranks.size == 1:
            return
        ledger = self._settled_ledger()
        states = ranks.gather((self._checksummer(self._parameters()).tolist(), ledger.voided))
        for scope, (step, reason) in (item for _, voided in states for item in voided.items()):
            ledger.void(scope, step, reason)  # type: ignore[arg-type]
        if any(sums != states[0][0] for sums, _ in states):
            ledger.void("all", 0, _REPLICAS_DIFFER)

    def _step(self) -> None:
        step, groups = self.steps + 1, self._trainable()
        trainable = [p for group in groups for p in group]
        self._check_ready(step, trainable)
        rates = self._step_rates(step, groups)
        statistics = GradientStatistics(
            groups,
            rates,
            self._weights(),
            enforced_bound=self._max_grad_norm,
            declared_bound=self._gradient_bound,
        )
        batch = self._describe_batch(statistics.precisions) if self._describe_batch else []
        self._recorder.count([*batch, statistics], check_now=reads_are_free(trainable[0].device))
        provenance.mark_trained(trainable)

        for number, (parameters, group_rates) in enumerate(zip(groups, rates, strict=True)):
            key = NoiseKey(self._seed, self._noise_label, number)
            noises = self._noise[number].draw(parameters, group_rates.noise_std, key, step)
            for parameter, noise in zip(parameters, noises, strict=True):
                state = self.state[parameter]
                if self._average_power is not None and "average" not in state:
                    state["average"] = parameter.detach().clone()
                update.apply_update(parameter, noise, state, group_rates, statistics.clip_factor)
        if self._average_power is not None:
            self._average_mass += (weight := step**self._average_power)
            for parameter, state in self.state.items():
                if "average" in state:
                    state["average"].lerp_(parameter, weight / self._average_mass)
        self._checksums = self._checksummer(self._parameters())
        provenance.remember(self._checksums, self._initial_checksums)
        for group, schedules in zip(self.param_groups, self._rates, strict=True):
            schedules.prepare(group, step + 1)
        if step % SYNC_INTERVAL == 0 or self._recorder.is_full:
            self._recorder.flush()

    def _check_ready(self, step: int, trainable: list[Tensor]) -> None:
        if not trainable:
            raise InputError("none of the optimizer's parameters requires a gradient")
        if self._averaged:
            raise InputError("leave the predictor_weights() block before the next step")
        if self._seed_is_private and Ranks.current().size > 1:
            raise InputError("with several processes, give SGLD the same seed on each of them")
        for parameter in trainable:
            update.check_parameter(parameter)
        self._check_settings()
        if len(self._initial_checksums) < len(self._parameters()):
            self._initial_checksums = self._checksummer(self._parameters())
        if step == 1:
            self._check_start(self._parameters())
            if self._independent_start:
                # The earlier run may have used this seed, and its noise is in the weights.
                self._noise_label = digest(self._parameters())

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
