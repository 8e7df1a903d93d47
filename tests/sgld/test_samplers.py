import numpy as np
import pytest

from itgen import InputError
from itgen.core.samplers import Sampler, deal_folds


def membership(sampling, steps=4000, n=10, batch_size=3):
    sampler = Sampler(sampling, n=n, batch_size=batch_size, seed=0)
    return np.array([np.bincount(sampler.indices(t), minlength=n) for t in range(1, steps + 1)])


@pytest.mark.slow
def test_poisson_tosses_an_independent_coin_for_each_example_and_step():
    drawn = membership("poisson")
    assert drawn.max() == 1
    assert drawn.mean(0) == pytest.approx(0.3, abs=0.025)
    two_steps = np.hstack([drawn[1:], drawn[:-1]])
    assert np.abs(np.corrcoef(two_steps.T) - np.eye(20)).max() < 0.06


@pytest.mark.slow
def test_uniform_draws_distinct_examples_evenly():
    drawn = membership("uniform")
    assert drawn.max() == 1
    assert set(drawn.sum(1)) == {3}
    assert drawn.mean(0) == pytest.approx(0.3, abs=0.025)


def test_shuffle_reads_each_example_once_a_pass_in_a_new_order():
    passes = membership("shuffle", steps=8).reshape(2, 4, 10)
    assert (passes.sum(1) == 1).all()
    assert passes.sum(2).tolist() == [[3, 3, 3, 1]] * 2
    assert not np.array_equal(*passes)


def test_folds_are_even_and_do_not_follow_row_numbers():
    deals = np.array([deal_folds(7, 3, seed=seed) for seed in range(2000)])
    assert {tuple(np.bincount(deal)) for deal in deals} == {(3, 2, 2)}
    for other in range(1, 7):
        assert np.mean(deals[:, 0] == deals[:, other]) == pytest.approx(10 / 42, abs=0.035)


@pytest.mark.parametrize(
    ("sampling", "size", "cause"),
    [("poisson", 11, "larger than"), ("uniform", None, "needs a batch_size"), ("full", 5, "leave")],
)
def test_impossible_batches_are_refused(sampling, size, cause):
    with pytest.raises(InputError, match=cause):
        Sampler(sampling, n=10, batch_size=size, seed=0)
