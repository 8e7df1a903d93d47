"""PAC-Bayes bounds on the Gibbs risk L(Q), in nats.

The prior P must not depend on the `n` examples. Each bound then holds with probability 1 − δ for
all posteriors Q at once, and `kl` is KL(Q‖P). To pick among M priors, pass δ/M.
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
    """E_Q g ≤ KL + ln E_P exp(g), for a prior on finitely many points.

    Args:
        values: g at each point.
        prior: the points' probabilities; uniform if None.
    """
    g = np.asarray(values, dtype=float)
    if g.ndim != 1 or g.size == 0 or not np.isfinite(g).all():
        raise InputError("values must be a non-empty list of finite numbers")
    p = np.full(g.size, 1 / g.size) if prior is None else np.asarray(prior, dtype=float)
    if p.shape != g.shape or not (p >= 0).all() or abs(p.sum() - 1) > 1e-9:
        raise InputError(f"prior must be {g.size} probabilities that sum to 1")
    return _check_kl(kl) + float(special.logsumexp(g, b=p))


def general_bound(kl: float, *, lam: float, log_psi: float, delta: float) -> float:
    """E_Q f ≤ [KL + ln ψ + ln(1/δ)]/λ, if E_S exp(λ·f(w, S)) ≤ ψ for all w.

    λ = `lam` must be fixed in advance; a grid of M values costs δ/M.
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
    """L(Q) − L̂(Q) ≤ [KL + ln(1/δ)]/λ + λR²/(2n), for an R-sub-Gaussian loss.

    λ = `lam` must be fixed in advance. `two_sided` bounds the absolute value, with 2/δ.
    """
    spread = check_number("lam", lam, above=0) * check_number("sub_gaussian", sub_gaussian, above=0)
    log_psi = spread * spread / (2 * check_integer("n", n)) + (math.log(2) if two_sided else 0)
    return general_bound(kl, lam=lam, log_psi=log_psi, delta=delta)


def seeger_bound(train_error: float, kl: float, *, n: int, delta: float) -> float:
    """L(Q) ≤ kl⁻¹(L̂(Q), ε), with ε = [KL + ln(2√n/δ)]/n, for a loss in [0, 1] (Seeger, 2002).

    >>> round(seeger_bound(0.16, 200, n=36631, delta=0.05), 6)
    0.201664
    """
    return kl_inverse(_check_error(train_error), _complexity(kl, n, delta))


def catoni_bound(train_error: float, kl: float, *, n: int, delta: float, c: float) -> float:
    """L(Q) ≤ (1 − exp(−C·L̂(Q) − ε))/(1 − exp(−C)), with Seeger's ε (Catoni, 2007).

    With this ε it holds for all C > 0 at once, so C may be learned. Its infimum is `seeger_bound`.
    """
    c = check_number("c", c, above=0)
    return math.expm1(-c * _check_error(train_error) - _complexity(kl, n, delta)) / math.expm1(-c)


def mcallester_bound(train_error: float, kl: float, *, n: int, delta: float) -> float:
    """L(Q) ≤ L̂(Q) + √(ε/2), with Seeger's ε, for a loss in [0, 1] (McAllester, 1999)."""
    return _check_error(train_error) + math.sqrt(_complexity(kl, n, delta) / 2)


def sampled_error_bound(mean: float, *, n: int, draws: int, delta: float) -> float:
    """L̂(Q) ≤ kl⁻¹(mean, ln(1/δ)/(n·draws)), with probability 1 − δ over the draws.

    Each example needs `draws` predictors of its own, all independent and drawn after Q is chosen.
    """
    count = check_integer("n", n) * check_integer("draws", draws)
    return kl_inverse(_check_error(mean), _confidence(delta) / count)


def _agnostic_scale(max_kl: float, delta: float) -> float:
    return check_number("max_kl", max_kl, at_least=0) + math.log(2) + _confidence(delta)


def agnostic_lambda(max_kl: float, *, n: int, delta: float, sub_gaussian: float = 0.5) -> float:
    """λ = √(2n·(D* + ln(2/δ)))/R, for the learner that minimizes L̂(Q) + KL/λ."""
    constant = check_number("sub_gaussian", sub_gaussian, above=0)
    return math.sqrt(2 * check_integer("n", n) * _agnostic_scale(max_kl, delta)) / constant


def agnostic_excess_risk(
    max_kl: float, *, n: int, delta: float, sub_gaussian: float = 0.5
) -> float:
    """√(8R²·(D* + ln(2/δ))/n): how far that learner can be from the best Q with KL ≤ D*.

    It holds for the exact minimizer at `agnostic_lambda`, with D* = `max_kl` fixed in advance.
    """
    constant = check_number("sub_gaussian", sub_gaussian, above=0)
    return constant * math.sqrt(8 * _agnostic_scale(max_kl, delta) / check_integer("n", n))


def agnostic_sample_size(
    max_kl: float, *, accuracy: float, delta: float, sub_gaussian: float = 0.5
) -> int:
    """The least n at which `agnostic_excess_risk` is at most `accuracy`."""
    constant = check_number("sub_gaussian", sub_gaussian, above=0)
    ratio = constant / check_number("accuracy", accuracy, above=0)
    return math.ceil(8 * ratio * ratio * _agnostic_scale(max_kl, delta))
