"""Filling in an SGLD config. Each default follows from sizes alone, never from the rows."""

import dataclasses
import math
from typing import Any

from itgen import schedules
from itgen.config.schema import Budget, Config
from itgen.core.samplers import check_batch_size, default_folds
from itgen.sgld.audit.ledger import Setup
from itgen.sgld.bounds.planning import Plan

_NOISE_DECAY = 0.3


def _full_batch_steps(n: int) -> int:
    return min(150, max(30, round(1.6 * math.sqrt(n))))


def _default_steps(n: int, batch_size: int) -> int:
    return min(2000, round(_full_batch_steps(n) * math.sqrt(n / batch_size)))


def _default_lr(config: Config, n: int, classes: int, steps: int) -> float:
    """On rows of norm 1 the softmax's curvature is about 1/classes, which limits the step.

    More steps are made shorter, since the noise would otherwise carry the weights away.
    """
    largest = min(classes, 30) * min(4, max(2, n**0.25 / 3)) * (1 - config.sgld.momentum)
    if config.model.factory is not None:
        largest = 0.5
    return float(f"{largest * min(1, _full_batch_steps(n) / steps):.3g}")


def _default_noise(config: Config, lr: Any, n: int, classes: int, steps: int) -> dict[str, Any]:
    """A `subsampled` information that grows far more slowly than n.

    The noise falls with the step, since late gradients are small and cost less than their bound.
    """
    information = 28 * n**0.3 * (classes / 10) ** 0.5
    rate = schedules.from_config("sgld.lr", lr, steps=steps)
    spent = sum((schedules.value_at(rate, t) * t**_NOISE_DECAY) ** 2 for t in range(1, steps + 1))
    scale = (config.sgld.clip_norm or 1.0) * math.sqrt(spent / (2 * n * information))
    return {"kind": "polynomial", "scale": float(f"{scale:.3g}"), "power": _NOISE_DECAY}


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


def resolve_sgld(config: Config, *, n: int, classes: int, parameters: int) -> Config:
    """`config` with every SGLD setting explicit, and a budget turned into its noise."""
    sgld = config.sgld
    sampling = sgld.sampling or ("full" if sgld.batch_size is None else "poisson")
    batch_size = sgld.batch_size
    if batch_size is None and sampling != "full":
        batch_size = min(n, max(32, n // 10))
    nominal = check_batch_size(sampling, batch_size, n)
    steps = sgld.steps or _default_steps(n, nominal)
    lr = _default_lr(config, n, classes, steps) if sgld.lr is None else sgld.lr
    noise = sgld.noise_std
    if noise is None and sgld.inverse_temperature is None:
        noise = _default_noise(config, lr, n, classes, steps)
    config = _with(
        config,
        steps=steps,
        sampling=sampling,
        batch_size=batch_size,
        lr=_with_horizon(lr, steps),
        noise_std=_with_horizon(noise, steps),
        folds=sgld.folds or default_folds(n),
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
    )
    noises = [schedules.noise_at(noise, step, rate) for step, rate in enumerate(rates, start=1)]
    return Plan(setup=setup, parameters=parameters, seed=config.seed, lr=rates, noise_std=noises)
