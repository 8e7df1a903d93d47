import mpmath
import numpy as np
import pytest
from scipy import optimize

from itgen import theory
from itgen.theory.subsampling import subsampled_kl_ceiling


@pytest.mark.parametrize(
    ("q", "mu", "expected"),
    [
        (0.01, 0.5, 1.41577048311e-5),
        (0.01, 3, 9.59103536918e-3),
        (1e-4, 0.01, 5.00024995833e-13),
        (0.5, 10, 24.3068536826),
        (0.37, 1.3, 0.147785874204),
        (1, 3, 4.5),
        (0.2, 0, 0),
    ],
)
def test_subsampled_kl_has_the_known_values(q, mu, expected):
    assert theory.subsampled_kl(q, mu) == pytest.approx(expected, rel=1e-10, abs=0)


@pytest.mark.slow
@pytest.mark.parametrize(("q", "mu"), [(1e-6, 5), (0.999, 1e-4), (0.03, 40), (0.03, 150)])
def test_subsampled_kl_lies_just_above_the_integral(q, mu):
    def integrand(z):
        mixture = (1 - mpmath.mpf(q)) * mpmath.npdf(z) + q * mpmath.npdf(z, mu)
        return mixture * mpmath.log(mixture / mpmath.npdf(z))

    with mpmath.workdps(30):
        exact = mpmath.quad(integrand, np.linspace(-14, mu + 14, 24).tolist())
    assert exact <= theory.subsampled_kl(q, mu) <= exact * (1 + 1e-10)


@pytest.mark.parametrize("q", [1e-3, 0.3])
def test_the_table_errs_upward(q):
    squares = np.geomspace(1e-8, 1e5, 97)
    exact = np.array([theory.subsampled_kl(q, mu) for mu in np.sqrt(squares)])
    ratio = subsampled_kl_ceiling(q, squares) / exact
    assert ratio.min() >= 1 - 1e-12
    assert ratio.max() < 1.01


def test_certificate_has_the_known_value():
    risk = theory.fold_certificate(0.1, 280, n=59000, folds=4, step=100, delta=0.05)
    assert risk == pytest.approx(0.135852969393, rel=1e-11)


def test_convex_schedule_has_the_known_values_and_the_best_step_size():
    case = {"radius": 3, "lipschitz": 2, "sub_gaussian": 0.5}
    case |= {"steps": 1000, "parameters": 20, "n": 10**6}
    best = theory.convex_schedule(**case)
    assert (best.noise_std, best.lr, best.excess_risk) == pytest.approx(
        (0.021213203, 0.050776674, 0.3544934858), rel=1e-7
    )
    found = optimize.minimize_scalar(
        lambda lr: theory.convex_excess_risk(lr=lr, noise_std=best.noise_std, **case), bounds=(0, 1)
    )
    assert found.x == pytest.approx(best.lr, rel=1e-3)


def test_gaussian_case_agrees_with_a_simulation():
    generator, n, lr = np.random.default_rng(0), 5, [0.5, 0.3, 0.2]
    means = generator.normal(0, 2, (200_000, n)).mean(1)
    weights = np.zeros_like(means)
    for rate in lr:
        weights += rate * (means - weights) + generator.normal(0, 0.4, len(means))
    exact = theory.gaussian_case(lr, 0.4, n=n, parameters=3, data_std=2)
    correlation = np.corrcoef(means, weights)[0, 1]
    assert exact.information == pytest.approx(-1.5 * np.log1p(-(correlation**2)), rel=0.02)
    assert exact.gap == pytest.approx(3 * np.mean(weights * means), rel=0.02)
