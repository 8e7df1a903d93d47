"""The divergence between Bernoulli laws, and its inverse."""

import math

from itgen.errors import check_number

# Covers the rounding of `_divergence`, so that the inverse never lands below the true one.
_ROUNDING_SLACK = 1e-13


def _excess(mass: float, shift: float) -> float:
    """shift − mass·ln(1 + shift/mass), which is never negative, without cancellation."""
    if mass == 0:
        return shift
    x = shift / mass
    if x <= -1:
        return math.inf
    if math.isinf(x):
        return shift
    if abs(x) < 0.05:
        return mass * sum((-x) ** power / power for power in range(15, 1, -1))
    return shift - mass * math.log1p(x)


def _divergence(p: float, r: float) -> float:
    if min(p, r) > 0 and r < p / 2:  # r − p would round r away
        return r - p - p * math.log(r / p) + _excess(1 - p, p - r)
    if max(p, r) < 1 and 1 - r < (1 - p) / 2:
        return _excess(p, r - p) + p - r - (1 - p) * math.log((1 - r) / (1 - p))
    return _excess(p, r - p) + _excess(1 - p, p - r)


def binary_kl(p: float, r: float) -> float:
    """The KL divergence between two Bernoulli distributions.

        kl(p‖r) = p·ln(p/r) + (1 − p)·ln((1 − p)/(1 − r))

    Args:
        p: the mean of the first, in [0, 1].
        r: the mean of the second, in [0, 1].

    Returns:
        The divergence in nats. It is infinite if r is 0 or 1 and p differs from it.

    Examples:
        >>> round(itgen.theory.binary_kl(0.1, 0.2), 6)
        0.03669
    """
    return _divergence(
        check_number("p", p, at_least=0, at_most=1), check_number("r", r, at_least=0, at_most=1)
    )


def kl_inverse(p: float, c: float) -> float:
    """Invert `binary_kl` in its second argument, to turn a divergence into a bound on a risk.

    Args:
        p: the observed mean, in [0, 1].
        c: the divergence that is allowed, in nats.

    Returns:
        The largest r with kl(p‖r) ≤ c, rounded up.

    Examples:
        >>> round(itgen.theory.kl_inverse(0.1, 0.005), 6)
        0.132641
    """
    p = check_number("p", p, at_least=0, at_most=1)
    c = check_number("c", c, at_least=0, finite=False)
    if c == 0:
        return p
    # Bisection keeps an end that is known to lie above the root; a root finder does not.
    low, high = p, 1.0
    while low < (middle := (low + high) / 2) < high:
        if _divergence(p, middle) > c * (1 + _ROUNDING_SLACK):
            high = middle
        else:
            low = middle
    return high
