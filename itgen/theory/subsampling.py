"""What one example costs when the observer does not know whether it was in the batch."""

import functools
import math

import numpy as np
from scipy import special

from itgen.errors import check_number

_ROUND_UP = 1 + 1e-12
# Past this shift the two Gaussians overlap by less than the smallest float64.
_DISJOINT_SHIFT = 100.0
_TAIL = 13.0
_SERIES = np.array([(-1) ** k / (k * (k - 1)) for k in range(15, 1, -1)] + [0, 0])


def subsampled_kl(q: float, mu: float) -> float:
    """What a noisy step reveals about one example, if it is not known to be in the batch.

        k(q, μ) = KL((1 − q)·N(0, 1) + q·N(μ, 1) ‖ N(0, 1))

    Args:
        q: the chance that the example is in the batch.
        mu: μ, how far the example shifts the step, in standard deviations of the noise.

    Returns:
        The divergence in nats, rounded up.

    Examples:
        >>> round(itgen.theory.subsampled_kl(0.37, 1.3), 6)
        0.147786
    """
    return _subsampled_kl(
        check_number("q", q, at_least=0, at_most=1), abs(check_number("mu", mu, finite=False))
    )


@functools.lru_cache(maxsize=4096)
def _subsampled_kl(q: float, mu: float) -> float:
    if q == 0 or mu == 0:
        return 0.0
    if q == 1:
        return mu * mu / 2
    if mu > _DISJOINT_SHIFT:
        return float(q * mu * mu / 2 - special.entr(q) + (1 - q) * math.log1p(-q)) * _ROUND_UP
    # The trapezoid rule converges geometrically; the nearest pole is π/μ off the real line.
    spacing = min(0.25, 0.4 / mu)
    z = np.arange(-math.ceil(_TAIL / spacing), math.ceil((_TAIL + 2 * mu) / spacing)) * spacing
    log_ratio = mu * z - mu * mu / 2
    absent, present = np.exp(-z * z / 2), np.exp(-((z - mu) ** 2) / 2)
    log_mixture = np.logaddexp(math.log1p(-q), math.log(q) + log_ratio)
    integrand = ((1 - q) * absent + q * present) * log_mixture - q * (present - absent)
    # Near x = 0 those terms cancel, and the series of (1+x)·ln(1+x) − x takes over.
    x = q * np.expm1(np.minimum(log_ratio, 700))
    small = np.abs(x) < 0.05
    integrand[small] = absent[small] * np.polyval(_SERIES, x[small])
    return float(integrand.sum()) * spacing / math.sqrt(2 * math.pi) * _ROUND_UP


@functools.lru_cache(maxsize=16)
def _table(q: float) -> tuple[np.ndarray, np.ndarray]:
    squares = np.concatenate([[0.0], np.geomspace(1e-3, 400, 650)])
    return squares, np.array([_subsampled_kl.__wrapped__(q, math.sqrt(s)) for s in squares])


def subsampled_kl_ceiling(q: float, squared_shifts: np.ndarray) -> np.ndarray:
    """An upper bound on k(q, μ) for many values of μ² at once.

    k is convex in μ² with slope below q/2, so chords, and that slope past the table, lie above it.
    """
    if q == 1:
        return squared_shifts / 2
    squares, values = _table(q)
    beyond = np.maximum(squared_shifts - squares[-1], 0)
    return np.interp(squared_shifts, squares, values) + beyond * q / 2
