"""From information to generalization."""

import math

from scipy import special

from itgen.errors import InputError, check_integer, check_number
from itgen.theory.kl import binary_kl, kl_inverse


def _check_information(information: float) -> float:
    return check_number("information", information, at_least=0, finite=False)


def xu_raginsky_gap(information: float, *, n: int, sub_gaussian: float = 0.5) -> float:
    """|expected gap| ≤ √(2R²·I/n), for an R-sub-Gaussian loss (Xu and Raginsky, 2017).

    A loss in [low, high] has R = (high − low)/2.
    """
    constant = check_number("sub_gaussian", sub_gaussian, above=0)
    return constant * math.sqrt(2 * _check_information(information) / check_integer("n", n))


def kl_risk(train_error: float, information: float, *, n: int) -> float:
    """Expected risk ≤ kl⁻¹(expected training error, I/n), for a loss in [0, 1]."""
    return kl_inverse(train_error, _check_information(information) / check_integer("n", n))


def information_floor(train_error: float, risk: float, *, n: int) -> float:
    """I(S;W) ≥ n·kl(expected training error ‖ expected risk), for a loss in [0, 1]."""
    return check_integer("n", n) * binary_kl(train_error, risk)


def held_out_bound(errors: int, *, n: int, delta: float) -> float:
    """The one-sided limit of Clopper and Pearson (1934) for `errors` in `n` unseen examples."""
    delta = check_number("delta", delta, above=0, below=1)
    if check_integer("errors", errors, at_least=0) > check_integer("n", n):
        raise InputError(f"{errors} errors are more than the {n} examples")
    if errors == n:
        return 1.0
    return min(1.0, float(special.betainccinv(errors + 1, n - errors, delta)) * (1 + 1e-12))


def held_out_mean_bound(total: float, *, n: int, delta: float) -> float:
    """As `held_out_bound`, for `n` losses anywhere in [0, 1] that add up to `total`.

    The bounds of Hoeffding (1963) and Bentkus (2004) limit the same tail, so the smaller one holds
    at no further δ (Bates et al., 2021).
    """
    total = check_number("total", total, at_least=0, at_most=check_integer("n", n))
    delta = check_number("delta", delta, above=0, below=1)
    bentkus = held_out_bound(math.ceil(total), n=n, delta=delta / math.e)
    return min(bentkus, kl_inverse(total / n, -math.log(delta) / n))
