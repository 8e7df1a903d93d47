"""PAC-Bayes bounds on the Gibbs risk L(Q), in nats.

The prior P must not depend on the `n` examples. Each bound then holds with probability 1 − δ for
all posteriors Q at once, and `kl` is KL(Q‖P). To choose among M priors, pass δ/M.
"""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from itgen.errors import InputError, check_integer, check_number
from itgen.theory.kl import kl_inverse

__all__ = [
    "agnostic_excess_risk",
    "agnostic_lambda",
    "agnostic_sample_size",
    "catoni_bound",
    "donsker_varadhan",
    "general_bound",
    "mcallester_bound",
    "sampled_error_bound",
    "seeger_bound",
    "sub_gaussian_gap",
]


def _check_kl(kl: float, name: str = "kl") -> float:
    return check_number(name, kl, at_least=0, finite=False)


def _confidence(delta: float) -> float:
    return -math.log(check_number("delta", delta, above=0, below=1))


def _check_error(error: float) -> float:
    return check_number("the training error", error, at_least=0, at_most=1)


def _complexity(kl: float, n: int, delta: float) -> float:
    """ε = [KL + ln(2√n/δ)]/n (Maurer, 2004)."""
    return (_check_kl(kl) + math.log(4 * check_integer("n", n)) / 2 + _confidence(delta)) / n


def donsker_varadhan(kl: float, values: ArrayLike, *, prior: ArrayLike | None = None) -> float:
    """The change of measure behind every PAC-Bayes bound, for a prior on finitely many points.

        E_Q g ≤ KL + ln E_P exp(g)

    Args:
        kl: KL(Q‖P), in nats.
        values: g at each point.
        prior: the points' probabilities; uniform if None.

    Returns:
        The bound on the mean of g under Q.

    Examples:
        >>> round(itgen.theory.pacbayes.donsker_varadhan(0.1, [0.0, 1.0]), 4)
        0.7201
    """
    g = np.asarray(values, dtype=float)
    if g.ndim != 1 or g.size == 0 or not np.isfinite(g).all():
        raise InputError("values must be a non-empty list of finite numbers")
    p = np.full(g.size, 1 / g.size) if prior is None else np.asarray(prior, dtype=float)
    if p.shape != g.shape or not (p >= 0).all() or abs(p.sum() - 1) > 1e-9:
        raise InputError(f"prior must be {g.size} probabilities that sum to 1")
    return _check_kl(kl) + float(special.logsumexp(g, b=p))


def general_bound(kl: float, *, lam: float, log_psi: float, delta: float) -> float:
    """The general PAC-Bayes bound, for any function f of the weights and the sample.

        E_Q f ≤ [KL + ln ψ + ln(1/δ)]/λ,   if E_S exp(λ·f(w, S)) ≤ ψ for all w

    Args:
        kl: KL(Q‖P), in nats.
        lam: λ, which must be fixed in advance. For a grid of M values, pass δ/M.
        log_psi: ln ψ.
        delta: δ, the chance that the bound may fail.

    Returns:
        The bound on the mean of f under Q.

    Examples:
        >>> round(itgen.theory.pacbayes.general_bound(10, lam=100, log_psi=1, delta=0.05), 4)
        0.14
    """
    numerator = _check_kl(kl) + check_number("log_psi", log_psi) + _confidence(delta)
    return numerator / check_number("lam", lam, above=0)


def sub_gaussian_gap(
    kl: float,
    *,
    n: int,
    lam: float,
    delta: float,
    sub_gaussian: float = 0.5,
    two_sided: bool = False,
) -> float:
    """Bound the gap between the Gibbs risk and the training error, for a sub-Gaussian loss.

        L(Q) − L̂(Q) ≤ [KL + ln(1/δ)]/λ + λR²/(2n)

    Args:
        kl: KL(Q‖P), in nats.
        n: the number of training examples.
        lam: λ, which must be fixed in advance.
        delta: δ, the chance that the bound may fail.
        sub_gaussian: R, the sub-Gaussian constant of the loss; ½ for a loss in [0, 1].
        two_sided: bound the absolute value of the gap, with 2/δ in the place of 1/δ.

    Returns:
        The bound on the gap.

    Examples:
        >>> round(itgen.theory.pacbayes.sub_gaussian_gap(10, n=1000, lam=300, delta=0.05), 4)
        0.0808
    """
    spread = check_number("lam", lam, above=0) * check_number("sub_gaussian", sub_gaussian, above=0)
    log_psi = spread * spread / (2 * check_integer("n", n)) + (math.log(2) if two_sided else 0)
    return general_bound(kl, lam=lam, log_psi=log_psi, delta=delta)


def seeger_bound(train_error: float, kl: float, *, n: int, delta: float) -> float:
    """The PAC-Bayes-kl bound on the Gibbs risk, for a loss in [0, 1] (Seeger, 2002).

        L(Q) ≤ kl⁻¹(L̂(Q), ε),   ε = [KL + ln(2√n/δ)]/n

    Args:
        train_error: L̂(Q), the Gibbs error on the n examples, in [0, 1].
        kl: KL(Q‖P), in nats.
        n: the number of training examples.
        delta: δ, the chance that the bound may fail.

    Returns:
        The bound on L(Q).

    Examples:
        >>> round(itgen.theory.pacbayes.seeger_bound(0.16, 200, n=36631, delta=0.05), 6)
        0.201664
    """
    return kl_inverse(_check_error(train_error), _complexity(kl, n, delta))


def catoni_bound(train_error: float, kl: float, *, n: int, delta: float, c: float) -> float:
    """The bound of Catoni (2007) on the Gibbs risk, for a loss in [0, 1].

        L(Q) ≤ (1 − exp(−C·L̂(Q) − ε))/(1 − exp(−C))

    With the ε of `seeger_bound` it holds for all C > 0 at once, so C may be learned. Its infimum
    over C is `seeger_bound`.

    Args:
        train_error: L̂(Q), the Gibbs error on the n examples, in [0, 1].
        kl: KL(Q‖P), in nats.
        n: the number of training examples.
        delta: δ, the chance that the bound may fail.
        c: C, above 0.

    Returns:
        The bound on L(Q), which may exceed 1.

    Examples:
        >>> round(itgen.theory.pacbayes.catoni_bound(0.16, 200, n=36631, delta=0.05, c=0.3), 4)
        0.2017
    """
    c = check_number("c", c, above=0)
    return math.expm1(-c * _check_error(train_error) - _complexity(kl, n, delta)) / math.expm1(-c)


def mcallester_bound(train_error: float, kl: float, *, n: int, delta: float) -> float:
    """The bound of McAllester (1999) on the Gibbs risk, for a loss in [0, 1].

        L(Q) ≤ L̂(Q) + √(ε/2)

    It has the ε of `seeger_bound`, and is never tighter than that bound.

    Args:
        train_error: L̂(Q), the Gibbs error on the n examples, in [0, 1].
        kl: KL(Q‖P), in nats.
        n: the number of training examples.
        delta: δ, the chance that the bound may fail.

    Returns:
        The bound on L(Q), which may exceed 1.

    Examples:
        >>> round(itgen.theory.pacbayes.mcallester_bound(0.16, 200, n=36631, delta=0.05), 4)
        0.2134
    """
    return _check_error(train_error) + math.sqrt(_complexity(kl, n, delta) / 2)


def sampled_error_bound(mean: float, *, n: int, draws: int, delta: float) -> float:
    """Bound the Gibbs training error when it can only be sampled.

        L̂(Q) ≤ kl⁻¹(mean, ln(1/δ)/(n·draws))

    Each example needs predictors of its own, all independent and drawn after Q is chosen.

    Args:
        mean: the mean loss over all examples and draws, in [0, 1].
        n: the number of training examples.
        draws: the number of predictors drawn for each example.
        delta: δ, the chance over the draws that the bound may fail.

    Returns:
        The bound on L̂(Q).

    Examples:
        >>> bound = itgen.theory.pacbayes.sampled_error_bound(0.1, n=1000, draws=100, delta=0.01)
        >>> round(bound, 4)
        0.1029
    """
    count = check_integer("n", n) * check_integer("draws", draws)
    return kl_inverse(_check_error(mean), _confidence(delta) / count)


def _agnostic_scale(max_kl: float, delta: float) -> float:
    return check_number("max_kl", max_kl, at_least=0) + math.log(2) + _confidence(delta)


def agnostic_lambda(max_kl: float, *, n: int, delta: float, sub_gaussian: float = 0.5) -> float:
    """The λ for the learner that minimizes L̂(Q) + KL/λ, as `agnostic_excess_risk` assumes.

        λ = √(2n·(D* + ln(2/δ)))/R

    Args:
        max_kl: `D*`, the largest KL among the posteriors to compete with, in nats.
        n: the number of training examples.
        delta: δ, the chance that the bound may fail.
        sub_gaussian: R, the sub-Gaussian constant of the loss; ½ for a loss in [0, 1].

    Returns:
        The value of λ.

    Examples:
        >>> round(itgen.theory.pacbayes.agnostic_lambda(10, n=1000, delta=0.05), 1)
        330.9
    """
    constant = check_number("sub_gaussian", sub_gaussian, above=0)
    return math.sqrt(2 * check_integer("n", n) * _agnostic_scale(max_kl, delta)) / constant


def agnostic_excess_risk(
    max_kl: float, *, n: int, delta: float, sub_gaussian: float = 0.5
) -> float:
    """How far a learned posterior's risk can lie above that of the best one near the prior.

        excess risk ≤ √(8R²·(D* + ln(2/δ))/n)

    It holds for the exact minimizer of L̂(Q) + KL/λ at `agnostic_lambda`, with `max_kl` fixed in
    advance.

    Args:
        max_kl: `D*`, the largest KL among the posteriors to compete with, in nats.
        n: the number of training examples.
        delta: δ, the chance that the bound may fail.
        sub_gaussian: R, the sub-Gaussian constant of the loss; ½ for a loss in [0, 1].

    Returns:
        The bound on the excess risk.

    Examples:
        >>> round(itgen.theory.pacbayes.agnostic_excess_risk(10, n=1000, delta=0.05), 4)
        0.1655
    """
    constant = check_number("sub_gaussian", sub_gaussian, above=0)
    return constant * math.sqrt(8 * _agnostic_scale(max_kl, delta) / check_integer("n", n))


def agnostic_sample_size(
    max_kl: float, *, accuracy: float, delta: float, sub_gaussian: float = 0.5
) -> int:
    """How many examples it takes to come within a given distance of the best posterior.

    Args:
        max_kl: `D*`, the largest KL among the posteriors to compete with, in nats.
        accuracy: the excess risk that is allowed.
        delta: δ, the chance that the bound may fail.
        sub_gaussian: R, the sub-Gaussian constant of the loss; ½ for a loss in [0, 1].

    Returns:
        The least n at which `agnostic_excess_risk` is at most `accuracy`.

    Examples:
        >>> itgen.theory.pacbayes.agnostic_sample_size(10, accuracy=0.1, delta=0.05)
        2738
    """
    constant = check_number("sub_gaussian", sub_gaussian, above=0)
    ratio = constant / check_number("accuracy", accuracy, above=0)
    return math.ceil(8 * ratio * ratio * _agnostic_scale(max_kl, delta))
