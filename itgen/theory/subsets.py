"""The certificate over subsets of folds.

For a set J of m of the K folds, with n_J examples whose losses add up to e_J, and κ = K/(K−m):

    ℓ_J  = (κ²/2)·Σ_{k,l in J} Γ_kl + κ·Σ_{k in J} r_k
    E(L) = Σ_J Σ_λ π(J, λ)·exp(−λ·e_J − n_J·ln(1 − L·(1 − e^−λ)) − ℓ_J)

E has mean at most 1 at the true risk, and grows with L. The certificate is where it meets 1/δ.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from itgen.errors import InputError, check_integer, check_number
from itgen.theory.subset_sampling import sampled_terms
from itgen.theory.subset_terms import Evidence, Folds, enumerated_terms

MOST_ENUMERATED = 18
# Covers the rounding of ln E, whose terms are differences of up to about 1e7 nats.
_SLACK = 1e-8


def step_delta(delta: float, step: int, planned: int | None) -> float:
    """δ_t, whose sum over all steps is δ. The `planned` step, if one was declared, gets half."""
    spread = delta / (step * (step + 1))
    return spread if planned is None else (spread + delta * (step == planned)) / 2


def subset_certificate(
    gram: ArrayLike,
    noise: ArrayLike,
    losses: ArrayLike,
    sizes: ArrayLike,
    *,
    delta: float,
    seed: int = 0,
) -> float:
    """The risk, under a loss in [0, 1], of a predictor that was made from noisy sums over folds.

    Each step released y = Σ_k H_k + ξ, where H_k read only fold k and the earlier releases, and ξ
    was fresh standard Gaussian noise. The folds were drawn at random, without a look at the data.

    Args:
        gram: Γ, the sum over the steps of ⟨H_k − H̄, H_l − H̄⟩, with H̄ the mean over the folds.
        noise: r, the sum over the steps of ⟨H_k − H̄, ξ⟩.
        losses: the sum of the predictor's losses on each fold.
        sizes: the number of examples in each fold.
        delta: the chance that the result may fail, for this one step.
        seed: above 18 folds the subsets are sampled. Fix it first; the best of several is no bound.

    Returns:
        The certified risk, rounded up. It is 1 if Γ or r is not finite.

    Examples:
        >>> gram, zeros, sizes = np.zeros((16, 16)), [0] * 16, [100] * 16
        >>> round(itgen.theory.subset_certificate(gram, zeros, zeros, sizes, delta=0.05), 6)
        0.00494
    """
    generator = np.random.default_rng(check_integer("seed", seed, at_least=0))
    delta = check_number("delta", delta, above=0, below=1)
    return certified_risk(checked_folds(gram, noise, losses, sizes), delta, generator)


def certified_risk(
    folds: Folds, delta: float, generator: np.random.Generator, *, particles: int = 256
) -> float:
    """`subset_certificate`. Fewer `particles` are as sound, and slightly looser on average."""
    if not (np.isfinite(folds.gram).all() and np.isfinite(folds.noise).all() and folds.sizes.any()):
        return 1.0
    level = -math.log(delta)
    with np.errstate(all="ignore"):  # Sums that overflow end as NaN, which certifies nothing.
        if len(folds.sizes) <= MOST_ENUMERATED:
            return _crossing(enumerated_terms(folds), level)
        return _crossing(sampled_terms(folds, level, particles, generator), level)


def checked_folds(*given: ArrayLike) -> Folds:
    try:
        gram, noise, losses, sizes = (np.asarray(x, dtype=np.float64) for x in given)
    except (TypeError, ValueError):
        raise InputError("gram, noise, losses and sizes must be arrays of numbers") from None
    count = sizes.size
    if (
        count < 2
        or gram.shape != (count, count)
        or any(x.shape != (count,) for x in (noise, losses, sizes))
    ):
        raise InputError(
            "for K folds, at least 2, gram must be K by K, and noise, losses and sizes of length "
            f"K; got shapes {gram.shape}, {noise.shape}, {losses.shape} and {sizes.shape}"
        )
    if not (np.isfinite(sizes) & (sizes >= 0) & (sizes == sizes.round())).all():
        raise InputError("sizes must be whole numbers, at least 0")
    if not ((losses >= 0) & (losses <= sizes)).all():
        raise InputError("each fold's sum of losses must lie between 0 and its size")
    with np.errstate(all="ignore"):
        if (np.diag(gram) < -1e-4 * np.abs(gram).max()).any():
            raise InputError("gram must be a matrix of inner products, with no negative diagonal")
        # Centring changes nothing in sums that are centred already, and mends those that are not.
        gram = (gram + gram.T) / 2
        gram = gram - gram.mean(0) - gram.mean(1)[:, None] + gram.mean()
        return Folds(gram, noise - noise.mean(), losses, sizes)


def log_evidence(evidence: Evidence, risk: float) -> float:
    """ln E(L)."""
    growth = -np.log1p(risk * np.expm1(-evidence.rates))
    exponents = evidence.logs + evidence.sizes * growth
    top = exponents.max()  # By hand, as SciPy's logsumexp would take most of a small run's time.
    return float(top + np.log(np.exp(exponents - top).sum()))


def _crossing(evidence: Evidence, level: float) -> float:
    if not log_evidence(evidence, 0.0) < level:
        return 1.0
    # Bisection keeps an end that is known to lie above the root; a root finder does not.
    low, high = 0.0, 1.0
    while high - low > 1e-13 * high and high > 1e-300:
        middle = (low + high) / 2
        if log_evidence(evidence, middle) > level + _SLACK:
            high = middle
        else:
            low = middle
    return high
