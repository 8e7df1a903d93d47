"""Bounds for noisy gradient descent that stand in closed form."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from itgen.errors import InputError, check_integer, check_number
from itgen.theory.kl import kl_inverse


def fold_certificate(
    train_error: float, divergence: float, *, n: int, folds: int, step: int, delta: float
) -> float:
    """The risk of the predictor at `step`, with probability 1 − δ for all steps at once.

        risk ≤ kl⁻¹(train_error, [D + K·ln(2·√(n/K)·t(t+1)/δ)]/n)

    The loss lies in [0, 1], and D is the `folds` information of K random folds.
    """
    n, step = check_integer("n", n), check_integer("step", step)
    if check_integer("folds", folds, at_least=2) > n:
        raise InputError(f"{folds} folds are more than the {n} examples")
    divergence = check_number("divergence", divergence, at_least=0, finite=False)
    delta = check_number("delta", delta, above=0, below=1)
    confidence = math.log(2 * math.sqrt(n / folds) * step * (step + 1)) - math.log(delta)
    return kl_inverse(train_error, (divergence + folds * confidence) / n)


@dataclass(frozen=True, kw_only=True)
class ConvexSchedule:
    """A constant step size and noise, and the expected excess risk that they guarantee."""

    lr: float
    noise_std: float
    excess_risk: float


def convex_excess_risk(
    *,
    lr: float,
    noise_std: float,
    radius: float,
    lipschitz: float,
    sub_gaussian: float,
    steps: int,
    parameters: int,
    n: int,
) -> float:
    """E L(W) − L(w*) ≤ B²/(2ηT) + (η/2)(ρ² + dσ²/η²) + √(Tη²ρ²R²/(nσ²)).

    Conditions: the trained loss is the evaluated one; it is convex, ρ-Lipschitz (`lipschitz`) and
    R-sub-Gaussian at every w; w_0 = 0; uniform batches of one; no momentum, weight decay or active
    clipping; W is the average of w_0..w_{T−1}; and ‖w*‖ ≤ B (`radius`).
    """
    _check_positive(lr=lr, noise_std=noise_std, radius=radius, lipschitz=lipschitz)
    _check_positive(sub_gaussian=sub_gaussian, steps=steps, parameters=parameters, n=n)
    optimization = (radius**2 / steps + (lr * lipschitz) ** 2 + parameters * noise_std**2) / (
        2 * lr
    )
    return optimization + lr * lipschitz * sub_gaussian / noise_std * math.sqrt(steps / n)


def convex_schedule(
    *, radius: float, lipschitz: float, sub_gaussian: float, steps: int, parameters: int, n: int
) -> ConvexSchedule:
    """σ = B/√(dT) and the η that minimizes `convex_excess_risk` for it; of order (d/n)^¼."""
    _check_positive(radius=radius, lipschitz=lipschitz, sub_gaussian=sub_gaussian)
    _check_positive(steps=steps, parameters=parameters, n=n)
    noise_std = radius / math.sqrt(parameters * steps)
    information_term = lipschitz * sub_gaussian * steps * math.sqrt(parameters / n) / radius
    lr = radius / math.sqrt(steps * (lipschitz**2 / 2 + information_term))
    excess_risk = convex_excess_risk(
        lr=lr,
        noise_std=noise_std,
        radius=radius,
        lipschitz=lipschitz,
        sub_gaussian=sub_gaussian,
        steps=steps,
        parameters=parameters,
        n=n,
    )
    return ConvexSchedule(lr=lr, noise_std=noise_std, excess_risk=excess_risk)


@dataclass(frozen=True, kw_only=True)
class GaussianCase:
    """The exact information, in nats, and the exact expected gap."""

    information: float
    gap: float


def gaussian_case(
    lr: ArrayLike, noise_std: ArrayLike, *, n: int, parameters: int, data_std: float = 1.0
) -> GaussianCase:
    """The known answer for Z ~ N(0, τ²I), the loss ½‖w − z‖², full batches and w_0 = 0.

    The last iterate is α·mean(Z) + N(0, vI), so I(S;W) = (d/2)·ln(1 + α²τ²/(nv)) and the gap is
    α·d·τ²/n. `lr` and `noise_std` hold a value for each step; one of them may be a number.
    """
    _check_positive(n=n, parameters=parameters, data_std=data_std)
    pull = variance = 0.0
    for rate, std in np.broadcast(lr, noise_std):
        rate = check_number("lr", rate, at_least=0)
        pull = (1 - rate) * pull + rate
        variance = (1 - rate) ** 2 * variance + check_number("noise_std", std, above=0) ** 2
    signal = (pull * data_std) ** 2 / n
    return GaussianCase(
        information=parameters / 2 * math.log1p(signal / variance) if signal else 0.0,
        gap=pull * parameters * data_std**2 / n,
    )


def _check_positive(**values: float) -> None:
    for name, value in values.items():
        check_number(name, value, above=0)
