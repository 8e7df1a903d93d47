import itertools
import math

import mpmath
import numpy as np
import pytest

from itgen import InputError
from itgen.theory import held_out_bound, subset_certificate
from itgen.theory.subset_sampling import _sample, _Tilts, sampled_terms
from itgen.theory.subsets import checked_folds, log_evidence, step_delta

RATES = [2 ** (j / 2) for j in range(-16, 7)]


def one_step(contributions, noise):
    centred = np.asarray(contributions) - np.mean(contributions, 0)
    return centred @ centred.T, centred @ noise


def random_folds(count, *, nats, seed=0, width=12, sizes=None):
    generator = np.random.default_rng(seed)
    contributions = generator.normal(size=(count, width)) * generator.lognormal(0, 0.4, (count, 1))
    contributions *= math.sqrt(2 * nats / (contributions**2).sum())
    sizes = generator.integers(0, 60, count) if sizes is None else np.full(count, sizes)
    sums = one_step(contributions, generator.normal(size=width))
    return *sums, generator.binomial(sizes, 0.2), sizes


def test_check_values():
    sums = one_step([(3, 1, -2), (-1, 4, 0), (0, -3, 5), (2, 2, 1)], [0.5, -1.2, 0.3])
    four = subset_certificate(*sums, [20, 31, 25, 18], [250, 250, 250, 249], delta=0.025)
    k = np.arange(16)
    noise = 3 * np.sin(k + 1)
    sixteen = subset_certificate(
        12 * (np.eye(16) - 1 / 16), noise - noise.mean(), 30 + k % 5, [3625] * 16, delta=0.025
    )
    silent = subset_certificate(np.zeros((16, 16)), [0] * 16, [0] * 16, [100] * 16, delta=0.05)
    expected = [0.161780607236, 0.0163732327173, 0.00493974568252]
    assert [four, sixteen, silent] == pytest.approx(expected, rel=3e-9)


@pytest.mark.parametrize("count", [2, 3, 5])
def test_the_result_lies_just_above_the_root_of_the_definition(count):
    gram, noise, losses, sizes = random_folds(count, nats=3, seed=count)

    def evidence(risk):
        total, harmonic = mpmath.mpf(0), sum(1 / j for j in range(1, count))
        for m, rate in itertools.product(range(1, count), RATES):
            for subset in map(list, itertools.combinations(range(count), m)):
                kappa = count / (count - m)
                ratio = kappa**2 / 2 * gram[subset][:, subset].sum() + kappa * noise[subset].sum()
                term = mpmath.exp(-rate * float(losses[subset].sum()) - float(ratio))
                term /= (1 - risk * (1 - mpmath.exp(-rate))) ** int(sizes[subset].sum())
                total += term / (23 * m * math.comb(count, m) * harmonic)
        return total

    risk = subset_certificate(gram, noise, losses, sizes, delta=0.01)
    assert evidence(risk * (1 - 1e-7)) < 100 <= evidence(risk)


@pytest.mark.slow
@pytest.mark.parametrize(("nats", "sizes"), [(15, None), (40, 30)])
def test_the_mean_of_the_sampled_sum_is_the_enumerated_one(nats, sizes):
    count = 12
    gram, noise, losses, sizes = given = random_folds(count, nats=nats, sizes=sizes)

    def enumerated(risk):
        means = []
        for m in (10, 6, 3, 1):
            x = np.array(
                [np.isin(range(12), j) for j in itertools.combinations(range(12), m)], float
            )
            kappa = count / (count - m)
            ratios = kappa**2 / 2 * ((x @ gram) * x).sum(1) + kappa * x @ noise
            for rate in RATES:
                growth = -math.log(1 - risk * (1 - math.exp(-rate)))
                means.append(np.exp(-rate * x @ losses + growth * x @ sizes - ratios).mean())
        return np.mean(means)

    generator, folds = np.random.default_rng(0), checked_folds(*given)
    for risk in (0.25, 0.35):
        exact = enumerated(risk)
        draws = [sampled_terms(folds, math.log(exact), 2000, generator) for _ in range(12)]
        for at in (risk, risk - 0.02):
            mean = np.exp([log_evidence(draw, at) for draw in draws]).mean()
            assert mean == pytest.approx(enumerated(at), rel=0.05)


@pytest.mark.parametrize("members", [2, 5])
def test_a_few_particles_are_unbiased_under_a_poor_proposal(members):
    count, repeats, generator = 10, 10_000, np.random.default_rng(0)
    gram, fields, *_ = random_folds(count, nats=2, width=3)
    coupling, means = gram - np.diag(np.diag(gram)), generator.random(count) * members / 5
    subsets = itertools.combinations(range(count), members)
    x = np.array([np.isin(range(count), subset) for subset in subsets], float)
    terms = np.exp(x @ fields - (count / (count - members)) ** 2 / 2 * ((x @ coupling) * x).sum(1))

    row = (np.array([value]) for value in (members, 0, 0, fields, means))
    tilts = _Tilts(*row).take(np.zeros(repeats, int))
    chosen, logs = _sample(tilts, coupling, 4, generator)
    assert (chosen.sum(1) == members).all()
    # The weight of the subsets that hold each fold, which add up to a multiple of the whole sum.
    estimates = (chosen * np.exp(logs)[:, None]).sum(2) / terms.sum()
    errors = estimates.std(0) / math.sqrt(repeats)
    assert (abs(estimates.mean(0) - terms @ x / terms.sum()) < 3.5 * errors).all()
    assert errors.max() < 0.015


def test_many_folds_vary_little_with_the_seed_and_pay_for_their_nats():
    given = random_folds(64, nats=60, width=300, sizes=25)
    risks = [subset_certificate(*given, delta=0.025, seed=seed) for seed in (0, 0, 1)]
    assert risks[0] == risks[1] != risks[2] == pytest.approx(risks[0], rel=0.01)
    free = subset_certificate(0 * given[0], 0 * given[1], *given[2:], delta=0.025)
    assert held_out_bound(int(given[2].sum()), n=1600, delta=0.025) < free < risks[0]


@pytest.mark.parametrize("count", [4, 24])
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e300])
def test_sums_that_are_not_finite_or_are_huge_certify_nothing(count, value):
    gram, noise, losses, sizes = random_folds(count, nats=3)
    with np.errstate(over="ignore"):
        assert subset_certificate(gram * value, noise, losses, sizes, delta=0.05) == 1
    if not np.isfinite(value):
        assert subset_certificate(gram, noise * value, losses, sizes, delta=0.05) == 1
    assert subset_certificate(gram, noise, 0 * losses, 0 * sizes, delta=0.05) == 1
    assert subset_certificate(gram, noise, sizes, sizes, delta=0.05) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"losses": [11, 0]}, "between 0 and its size"),
        ({"losses": [np.nan, 0]}, "between 0 and its size"),
        ({"sizes": [10, 2.5]}, "whole numbers"),
        ({"noise": [0]}, "shapes"),
        ({"gram": -np.eye(2)}, "inner products"),
        ({"gram": "x"}, "arrays of numbers"),
        ({"delta": 1}, "delta"),
    ],
)
def test_bad_input_is_refused(change, message):
    given = {"gram": np.eye(2), "noise": [0, 0], "losses": [1, 1], "sizes": [10, 10], "delta": 0.1}
    with pytest.raises(InputError, match=message):
        subset_certificate(**given | change)


@pytest.mark.parametrize("planned", [None, 1, 30])
def test_the_steps_share_delta_and_no_more(planned):
    shares = [step_delta(0.05, step, planned) for step in range(1, 10_001)]
    assert 0.05 - 1e-5 < math.fsum(shares) < 0.05
    assert planned is None or shares[planned - 1] > 0.025
