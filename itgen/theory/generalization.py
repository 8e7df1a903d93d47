"""From information to generalization."""

import math

from scipy import special

from itgen.errors import InputError, check_integer, check_number
from itgen.theory.kl import binary_kl, kl_inverse


def _check_information(information: float) -> float:
    return check_number("information", information, at_least=0, finite=False)


def xu_raginsky_gap(information: float, *, n: int, sub_gaussian: float = 0.5) -> float:
    """Bound the expected generalization gap by the information (Xu and Raginsky, 2017).

        |expected gap| ≤ √(2R²·I/n)

    Args:
        information: I, the mutual information I(S;W) or a bound on it, in nats.
        n: the number of i.i.d. training examples.
        sub_gaussian: R, the sub-Gaussian constant of the loss. A loss in [low, high] has R = (high
            − low)/2.

    Returns:
        The bound, in the units of the loss.

    Examples:
        >>> round(itgen.theory.xu_raginsky_gap(50, n=10_000), 4)
        0.05
    """
    constant = check_number("sub_gaussian", sub_gaussian, above=0)
    return constant * math.sqrt(2 * _check_information(information) / check_integer("n", n))


def kl_risk(train_error: float, information: float, *, n: int) -> float:
    """Bound the expected risk by the information, for a loss in [0, 1].

        expected risk ≤ kl⁻¹(expected training error, I/n)

    Args:
        train_error: the expected training error. With one run's error, the result is an estimate.
        information: I, the mutual information I(S;W) or a bound on it, in nats.
        n: the number of i.i.d. training examples.

    Returns:
        The bound on the risk, on average over training sets.

    Examples:
        >>> round(itgen.theory.kl_risk(0.1, 50, n=10_000), 4)
        0.1326
    """
    return kl_inverse(train_error, _check_information(information) / check_integer("n", n))


def information_floor(train_error: float, risk: float, *, n: int) -> float:
    """The least information that a learner with this gap must use, for a loss in [0, 1].

        I(S;W) ≥ n·kl(expected training error ‖ expected risk)

    Args:
        train_error: the expected training error.
        risk: the expected risk.
        n: the number of i.i.d. training examples.

    Returns:
        The lower bound on I(S;W), in nats.

    Examples:
        >>> round(itgen.theory.information_floor(0.1, 0.2, n=1000), 2)
        36.69
    """
    return check_integer("n", n) * binary_kl(train_error, risk)


def held_out_bound(errors: int, *, n: int, delta: float) -> float:
    """Bound a classifier's error from its mistakes on examples that it never saw.

    This is the one-sided limit of Clopper and Pearson (1934).

    Args:
        errors: the number of mistakes.
        n: the number of i.i.d. held-out examples.
        delta: δ, the chance that the bound may fail.

    Returns:
        The bound on the error.

    Examples:
        >>> round(itgen.theory.held_out_bound(10, n=200, delta=0.05), 4)
        0.0833
    """
    delta = check_number("delta", delta, above=0, below=1)
    if check_integer("errors", errors, at_least=0) > check_integer("n", n):
        raise InputError(f"{errors} errors are more than the {n} examples")
    if errors == n:
        return 1.0
    # SciPy's relative error grows with n, to about 1e-9 at n = 1e8.
    slack = max(1e-12, 1e-15 * n)
    return min(1.0, float(special.betainccinv(errors + 1, n - errors, delta)) * (1 + slack))


def held_out_mean_bound(total: float, *, n: int, delta: float) -> float:
    """As `held_out_bound`, for `n` losses anywhere in [0, 1] that add up to `total`.

    The bounds of Hoeffding (1963) and Bentkus (2004) limit the same tail, so the smaller one holds
    at no further δ (Bates et al., 2021).
    """
    total = check_number("total", total, at_least=0, at_most=check_integer("n", n))
    delta = check_number("delta", delta, above=0, below=1)
    bentkus = held_out_bound(math.ceil(total), n=n, delta=delta / math.e)
    return min(bentkus, kl_inverse(total / n, -math.log(delta) / n))
