import math

import mpmath
import numpy as np
import pytest
from scipy import optimize, special, stats

from itgen.errors import InputError
from itgen.theory import pacbayes as pb

CASES = [(0.16, 200, 36631), (0.01, 3, 500), (0.4, 50, 200)]


def epsilon(kl, n, delta=0.05):
    return (kl + math.log(2 * math.sqrt(n) / delta)) / n


@pytest.mark.parametrize(("error", "kl", "n"), CASES)
def test_seeger_solves_its_equation(error, kl, n):
    r = mpmath.mpf(pb.seeger_bound(error, kl, n=n, delta=0.05))
    divergence = error * mpmath.log(error / r) + (1 - error) * mpmath.log((1 - error) / (1 - r))
    assert r > error
    assert float(divergence) == pytest.approx(epsilon(kl, n), rel=1e-10)


def test_seeger_check_value():
    assert pb.seeger_bound(0.16, 200, n=36631, delta=0.05) == pytest.approx(0.201663624785, 1e-11)


@pytest.mark.parametrize(("error", "kl", "n"), CASES)
def test_catonis_infimum_is_seeger(error, kl, n):
    best = optimize.minimize_scalar(
        lambda t: pb.catoni_bound(error, kl, n=n, delta=0.05, c=math.exp(t)),
        bounds=(-8, 4),
        options={"xatol": 1e-9},
    )
    assert best.fun == pytest.approx(pb.seeger_bound(error, kl, n=n, delta=0.05), abs=1e-12)


def test_mcallester_is_pinskers_relaxation_and_tight_at_one_half():
    for error, kl, n in CASES:
        arguments = {"n": n, "delta": 0.05}
        assert pb.mcallester_bound(error, kl, **arguments) > pb.seeger_bound(error, kl, **arguments)
    arguments = {"n": 10**8, "delta": 0.05}
    assert pb.mcallester_bound(0.5, 9, **arguments) - 0.5 == pytest.approx(
        pb.seeger_bound(0.5, 9, **arguments) - 0.5, rel=1e-6
    )


def test_donsker_varadhan_is_attained_by_the_gibbs_posterior():
    rng = np.random.default_rng(0)
    values, prior, other = rng.normal(size=6), *rng.dirichlet(np.ones(6), 2)
    gibbs = special.softmax(values + np.log(prior))
    assert pb.donsker_varadhan(stats.entropy(gibbs, prior), values, prior=prior) == pytest.approx(
        gibbs @ values
    )
    assert pb.donsker_varadhan(stats.entropy(other, prior), values, prior=prior) > other @ values
    assert pb.donsker_varadhan(1, [2, 2]) == pytest.approx(3)


def test_general_bound_is_markovs_inequality_for_one_hypothesis():
    # exp(2f) is 1/δ with chance δ and 0 otherwise: its mean is 1, and the bound is attained.
    assert pb.general_bound(0, lam=2, log_psi=0, delta=0.1) == pytest.approx(math.log(10) / 2)
    assert pb.general_bound(3, lam=2, log_psi=1, delta=0.1) == pytest.approx(2 + math.log(10) / 2)


@pytest.mark.parametrize("sides", [1, 2])
def test_the_best_lambda_gives_hoeffdings_bound(sides):
    best = optimize.minimize_scalar(
        lambda lam: pb.sub_gaussian_gap(0, n=400, lam=lam, delta=0.05, two_sided=sides == 2),
        bounds=(1, 1000),
    )
    assert sides * math.exp(-2 * 400 * best.fun**2) == pytest.approx(0.05)


def test_agnostic_guarantee_is_twice_the_two_sided_gap_at_its_best_lambda():
    arguments = {"n": 5000, "delta": 0.05, "sub_gaussian": 0.7}
    lam = pb.agnostic_lambda(30, **arguments)
    gaps = [
        pb.sub_gaussian_gap(30, lam=lam * k, two_sided=True, **arguments) for k in (0.99, 1, 1.01)
    ]
    assert min(gaps) == gaps[1]
    assert pb.agnostic_excess_risk(30, **arguments) == pytest.approx(2 * gaps[1])


def test_agnostic_sample_size_is_the_least_that_suffices():
    n = pb.agnostic_sample_size(30, accuracy=0.05, delta=0.05)
    excess = [pb.agnostic_excess_risk(30, n=size, delta=0.05) for size in (n, n - 1)]
    assert excess[0] <= 0.05 < excess[1]


def test_sampled_error_bound_is_exact_when_no_draw_errs():
    bound = pb.sampled_error_bound(0, n=20, draws=5, delta=0.01)
    assert (1 - bound) ** 100 == pytest.approx(0.01)


@pytest.mark.parametrize(
    "change", [{"train_error": math.nan}, {"kl": -1}, {"kl": math.nan}, {"n": 0}, {"delta": 1}]
)
def test_bad_numbers_are_refused(change):
    with pytest.raises(InputError):
        pb.seeger_bound(**{"train_error": 0.1, "kl": 1, "n": 10, "delta": 0.05} | change)
