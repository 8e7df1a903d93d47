import math

import mpmath
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from itgen import InputError, theory
from itgen.theory.bound import format_bound


def exact_kl(p, r):
    with mpmath.workdps(400):
        p, r = mpmath.mpf(p), mpmath.mpf(r)
        return sum(a * mpmath.log(a / b) for a, b in ((p, r), (1 - p, 1 - r)) if a)


@pytest.mark.parametrize(
    ("p", "c", "expected"),
    [
        (0, 0.01, 0.00995016625083195),
        (0.1, 0.005, 0.132640942881073),
        (0.5, 1e-9, 0.500022360679764),
        (0.02, 3, 0.957590378063507),
        (1, 0.3, 1),
        (0.3, 0, 0.3),
        (0.3, math.inf, 1),
    ],
)
def test_inverse_has_the_known_values(p, c, expected):
    assert theory.kl_inverse(p, c) == pytest.approx(expected, rel=1e-12)


@given(st.floats(0, 1), st.floats(1e-18, 30))
def test_inverse_is_rounded_up_and_only_just(p, c):
    r = theory.kl_inverse(p, c)
    assert r == 1 or exact_kl(p, r) >= c
    assert exact_kl(p, max(p, r * (1 - 1e-11))) <= c


@given(st.floats(0, 1), st.floats(1e-30, 1, exclude_max=True))
def test_divergence_agrees_with_high_precision(p, r):
    assert theory.binary_kl(p, r) == pytest.approx(float(exact_kl(p, r)), rel=1e-12, abs=1e-40)


@pytest.mark.parametrize(("p", "c"), [(math.nan, 1), (0.1, math.nan), (-0.1, 1), (1.1, 1), (0, -1)])
def test_inverse_refuses_nonsense(p, c):
    with pytest.raises(InputError):
        theory.kl_inverse(p, c)


@given(st.floats(0, 1), st.floats(0, 1000))
def test_kl_form_is_never_looser_and_the_floor_inverts_it(error, information):
    risk = theory.kl_risk(error, information, n=500)
    assert risk <= error + theory.xu_raginsky_gap(information, n=500) + 1e-12
    if risk < 0.999:
        assert theory.information_floor(error, risk, n=500) == pytest.approx(information, abs=1e-7)


@pytest.mark.parametrize("errors", [0, 7, 99])
def test_held_out_bound_leaves_delta_in_the_binomial_tail(errors):
    risk = theory.held_out_bound(errors, n=100, delta=0.05)
    assert 0.05 * (1 - 1e-6) < stats.binom.cdf(errors, 100, risk) <= 0.05


def test_a_printed_bound_is_rounded_up():
    printed = [format_bound(x) for x in (0.12341, 0.05, 6016244.1, math.inf, None)]
    assert printed == ["0.1235", "0.05", "6,017,000", "inf", "-"]
