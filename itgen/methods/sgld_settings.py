"""Filling in an SGLD config, from its sizes and its reserved rows. No other row has a say."""

import dataclasses
import math
from typing import Any

import numpy as np

from itgen import schedules
from itgen.config.schema import Budget, Config
from itgen.core.groups import Grouping
from itgen.core.samplers import check_batch_size
from itgen.data import Rows
from itgen.errors import InputError
from itgen.sgld.audit.ledger import Setup
from itgen.sgld.bounds.planning import Plan
from itgen.sgld.defaults import NOISE_DECAY, Difficulty, Rule
from itgen.sgld.folds import choose_folds
from itgen.tasks import Task

# The scale of a user's own network is unknown, so its steps are cautious.
_FACTORY_LR = 0.5


def difficulty_of(task: Task, reserved: Rows | None) -> Difficulty:
    if reserved is None:
        return Difficulty(outputs=task.outputs)
    if (grouping := Grouping.of(reserved.groups, len(reserved))) is not None:
        # A row is easy to predict from the others of its group, which says nothing of a new one.
        reserved = reserved.take(grouping.one_row_each())
    difficulty = Difficulty.measure(reserved.inputs, reserved.targets, outputs=task.outputs)
    if task.class_weights is None:
        return difficulty
    weights = np.array(task.class_weights)[reserved.targets.clip(min=0)]
    return dataclasses.replace(
        difficulty, weight=float(weights.mean()), squared_weight=float(np.square(weights).mean())
    )


def _pace(config: Config, rule: Rule) -> tuple[int, Any, float]:
    """The steps, the step size and the momentum. None of them follows the noise."""
    sgld = config.sgld
    if sgld.lr is None and config.model.factory is None:
        # A temperature speaks of plain Langevin dynamics.
        usual = rule.momentum() if sgld.inverse_temperature is None else 0.0
        momentum = usual if sgld.momentum is None else sgld.momentum
        steps = sgld.steps or rule.steps(momentum)
        return steps, float(f"{rule.lr(steps, momentum) / rule.difficulty.weight:.3g}"), momentum
    # Momentum would lengthen steps that the user chose. Sizes alone decide, as a plan needs.
    full_steps = round(1.6 * math.sqrt(rule.n))
    steps = sgld.steps or rule.small_steps(full_steps)
    share = min(1, dataclasses.replace(rule, batch_size=rule.n).small_steps(full_steps) / steps)
    own_lr = (
        float(f"{_FACTORY_LR * share * rule.left_to_learn:.3g}") if sgld.lr is None else sgld.lr
    )
    return steps, own_lr, sgld.momentum or 0.0


def _default_noise(
    config: Config, rule: Rule, lr: Any, steps: int, momentum: float
) -> dict[str, Any]:
    rate = schedules.from_config("sgld.lr", lr, steps=steps)
    rates = [schedules.value_at(rate, step) for step in range(1, steps + 1)]
    norm = config.sgld.clip_norm or 1.0
    if config.model.factory is None:
        # A built-in network's gradients are about as long as its rows, however high the limit.
        norm = min(norm, 1.5 * rule.difficulty.norm)
    norm *= math.sqrt(rule.difficulty.squared_weight)
    scale = rule.noise_scale(rates, momentum, norm)
    return {"kind": "polynomial", "scale": scale, "power": NOISE_DECAY}


def _with_horizon(setting: Any, steps: int) -> Any:
    """Write out a cosine's length, so that asking for more steps later does not stretch it."""
    if not isinstance(setting, dict):
        return setting
    explicit = {key: _with_horizon(value, steps) for key, value in setting.items()}
    return (
        explicit | {"steps": setting.get("steps", steps)}
        if setting["kind"] == "cosine"
        else explicit
    )


def scaled(setting: Any, factor: float) -> Any:
    if not isinstance(setting, dict):
        return setting * factor
    new = dict(setting)
    if setting["kind"] == "from_lr":
        new.setdefault("scale", 1.0)
    for key in new.keys() & {"value", "scale", "start", "floor", "schedule"}:
        new[key] = scaled(new[key], factor)
    if "values" in new:
        new["values"] = [value * factor for value in new["values"]]
    return new


def _with(config: Config, **settings: Any) -> Config:
    return dataclasses.replace(config, sgld=dataclasses.replace(config.sgld, **settings))


def start_examples(config: Config, n: int) -> int:
    """How many of `n` training examples go to the learned start."""
    count = round(n * (fraction := config.sgld.start_fraction))
    if fraction and not 2 <= count <= n - 2:
        raise InputError(
            f"sgld.start_fraction={fraction:g} gives the start {count:,} of the {n:,} training "
            "examples; it needs at least 2, and so does the certificate"
        )
    return count


def resolve_sgld(config: Config, *, n: int, difficulty: Difficulty, parameters: int) -> Config:
    """`config` with every SGLD setting explicit, and a budget turned into its noise.

    `n` counts the examples of a learned start too.
    """
    sgld, n = config.sgld, n - start_examples(config, n)
    sampling = sgld.sampling or ("full" if sgld.batch_size is None else "poisson")
    batch_size = sgld.batch_size
    if batch_size is None and sampling != "full":
        batch_size = min(n, max(32, n // 10))
    nominal = check_batch_size(sampling, batch_size, n)
    rule = Rule(
        difficulty=difficulty,
        n=n,
        batch_size=nominal,
        smoothing=sgld.smoothing,
        hidden_layers=config.model.kind != "linear",
        clip_norm=sgld.clip_norm or 1.0,
        start_fraction=sgld.start_fraction,
    )
    steps, lr, momentum = _pace(config, rule)
    noise = sgld.noise_std
    if noise is None and sgld.inverse_temperature is None:
        noise = _default_noise(config, rule, lr, steps, momentum)
    config = _with(
        config,
        steps=steps,
        sampling=sampling,
        batch_size=batch_size,
        lr=_with_horizon(lr, steps),
        noise_std=_with_horizon(noise, steps),
        momentum=momentum,
        folds=sgld.folds or choose_folds(n=n, batch_size=nominal, parameters=parameters),
        evaluate_every=sgld.evaluate_every or max(1, steps // 20),
    )
    if (budget := Budget.from_setting(config.sgld.noise_std)) is None:
        return config
    plan = sgld_plan(_with(config, noise_std=budget.shape), n=n, parameters=parameters)
    factor = plan.noise_factor(budget.quantity, budget.amount, budget.bound)  # type: ignore[arg-type]
    return _with(config, noise_std=scaled(budget.shape, factor))


def sgld_rates(config: Config) -> tuple[Any, Any]:
    """The step size and the noise of a resolved config, each a number or a schedule."""
    sgld = config.sgld
    assert sgld.steps is not None
    lr = schedules.from_config("sgld.lr", sgld.lr, steps=sgld.steps)
    if sgld.inverse_temperature is not None:
        return lr, schedules.FromLr(scale=math.sqrt(2 / sgld.inverse_temperature))
    return lr, schedules.from_config("sgld.noise_std", sgld.noise_std, steps=sgld.steps, noise=True)


def sgld_plan(config: Config, *, n: int, parameters: int) -> Plan:
    """What a resolved config would spend, without training."""
    sgld, (lr, noise) = config.sgld, sgld_rates(config)
    assert sgld.steps is not None and sgld.sampling is not None and sgld.folds is not None
    rates = [schedules.value_at(lr, step) for step in range(1, sgld.steps + 1)]
    setup = Setup(
        n=n,
        sampling=sgld.sampling,
        batch_size=sgld.batch_size or n,
        clip_norm=sgld.clip_norm,
        folds=sgld.folds,
        smoothing=sgld.smoothing,
    )
    noises = [schedules.noise_at(noise, step, rate) for step, rate in enumerate(rates, start=1)]
    return Plan(setup=setup, parameters=parameters, seed=config.seed, lr=rates, noise_std=noises)
