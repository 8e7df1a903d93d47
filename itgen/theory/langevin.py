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
    """A simpler and looser form of the certificate, which holds for all steps at once.

        risk ≤ kl⁻¹(train_error, [D + K·ln(2·√(n/K)·t(t+1)/δ)]/n)

    The loss lies in [0, 1], and D is the `folds` information of K random folds.

    Args:
        train_error: the predictor's mean loss on the n examples.
        divergence: D, in nats.
        n: the number of training examples.
        folds: K, at least 2.
        step: t, counted from 1.
        delta: δ, the chance that the bound may fail at any step.

    Returns:
        The bound on the risk of the predictor at `step`.

    Examples:
        >>> risk = itgen.theory.fold_certificate(0.1, 50, n=10_000, folds=4, step=100, delta=0.05)
        >>> round(risk, 4)
        0.1521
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
    """A constant step size and noise, and the expected excess risk that they guarantee.

    Attributes:
        lr: η, the step size.
        noise_std: σ, the standard deviation of the noise.
        excess_risk: the value of `convex_excess_risk` for them.

    Examples:
        >>> schedule = itgen.theory.convex_schedule(
        ...     radius=1, lipschitz=1, sub_gaussian=0.5, steps=100, parameters=4, n=10_000
        ... )
        >>> schedule.noise_std
        0.05
    """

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
    """How far the expected risk of SGLD on a convex loss can lie above that of fixed weights.

        E L(W) − L(w*) ≤ B²/(2ηT) + (η/2)(ρ² + dσ²/η²) + √(Tη²ρ²R²/(nσ²))

    The loss that is trained on must be the one evaluated, and be convex, ρ-Lipschitz and
    R-sub-Gaussian at every w. The weights start at 0, batches are uniform and of one example, and
    there is no momentum, weight decay or active clipping. W is the average of the iterates 0 to T −
    1.

    Args:
        lr: η, the constant step size.
        noise_std: σ, the constant standard deviation of the noise.
        radius: B, a bound on the norm of the weights `w*` that W is compared with.
        lipschitz: ρ, the Lipschitz constant of the loss.
        sub_gaussian: R, the sub-Gaussian constant of the loss.
        steps: T, the number of steps.
        parameters: d, the number of weights.
        n: the number of training examples.

    Returns:
        The right-hand side, in the units of the loss.

    Examples:
        >>> loss = dict(radius=1, lipschitz=1, sub_gaussian=0.5)
        >>> sizes = dict(steps=100, parameters=4, n=10_000)
        >>> round(itgen.theory.convex_excess_risk(lr=0.1, noise_std=0.05, **loss, **sizes), 4)
        0.25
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
    """A step size and a noise for a convex loss, under the conditions of `convex_excess_risk`.

    It takes σ = B/√(dT), and the η that minimizes the bound for that σ. With enough steps, the
    excess risk is of order (d/n)^¼.

    Args:
        radius: B, a bound on the norm of the weights to compete with.
        lipschitz: ρ, the Lipschitz constant of the loss.
        sub_gaussian: R, the sub-Gaussian constant of the loss.
        steps: T, the number of steps.
        parameters: d, the number of weights.
        n: the number of training examples.

    Returns:
        The step size, the noise, and the excess risk that they guarantee.

    Examples:
        >>> schedule = itgen.theory.convex_schedule(
        ...     radius=1, lipschitz=1, sub_gaussian=0.5, steps=100, parameters=4, n=10_000
        ... )
        >>> round(schedule.lr, 4), round(schedule.excess_risk, 4)
        (0.0816, 0.2449)
    """
    _check_positive(radius=radius, lipschitz=lipschitz, sub_gaussian=sub_gaussian)
    _check_positive(steps=steps, parameters=parameters, n=n)
    noise_std = radius / math.sqrt(float(parameters) * steps)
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
    """The exact answers that `gaussian_case` gives.

    Attributes:
        information: the mutual information I(S;W), in nats.
        gap: the expected generalization gap.

    Examples:
        >>> itgen.theory.gaussian_case([1.0], 0.1, n=100, parameters=2).gap
        0.02
    """

    information: float
    gap: float


def gaussian_case(
    lr: ArrayLike, noise_std: ArrayLike, *, n: int, parameters: int, data_std: float = 1.0
) -> GaussianCase:
    """The exact information and gap of SGLD when it estimates the mean of a Gaussian.

    The examples are Z ~ N(0, τ²I), the loss is ½‖w − z‖², batches are full, and the weights start
    at 0. The last iterate is then α·mean(Z) + N(0, vI), where α and v follow from the steps, so
    that

        I(S;W) = (d/2)·ln(1 + α²τ²/(nv)),   gap = α·d·τ²/n

    Args:
        lr: the step size of each step.
        noise_std: the noise of each step. Either this or `lr` may be a single number.
        n: the number of training examples.
        parameters: d, the dimension.
        data_std: τ, the standard deviation of each coordinate of an example.

    Returns:
        The information and the expected gap of the last iterate.

    Examples:
        >>> round(itgen.theory.gaussian_case([0.5] * 10, 0.1, n=100, parameters=2).information, 4)
        0.5588
    """
    _check_positive(n=n, parameters=parameters, data_std=data_std)
    pull = variance = 0.0
    for rate, std in np.broadcast(lr, noise_std):
        rate = check_number("lr", rate, at_least=0)
        pull = (1 - rate) * pull + rate
        variance = (1 - rate) ** 2 * variance + check_number("noise_std", std, above=0) ** 2
    if not math.isfinite(variance):
        raise InputError("the iterates diverge, as they do with a step size above 2")
    signal = (pull * data_std) ** 2 / n
    return GaussianCase(
        information=parameters / 2 * math.log1p(signal / variance) if signal else 0.0,
        gap=pull * parameters * data_std**2 / n,
    )


def _check_positive(**values: float) -> None:
    for name, value in values.items():
        check_number(name, value, above=0)
