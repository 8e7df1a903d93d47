import math

import numpy as np
import pytest
from scipy import optimize
from scipy.special import rel_entr
from sklearn.metrics import mutual_info_score

from itgen import InputError
from itgen.theory import cmi


def test_each_pairs_information_matches_scikit_learn():
    generator = np.random.default_rng(0)
    coins = generator.integers(2, size=(3, 40, 25))
    values = generator.integers(-2, 3, size=(40, 25)) * coins[0]
    expected = [[mutual_info_score(values[:, i], x[:, i]) for i in range(25)] for x in coins]
    np.testing.assert_allclose(cmi.pair_information(values, coins), expected, atol=1e-12)


def test_constant_values_give_exactly_nothing_and_the_coin_itself_one_bit():
    coins = np.tile([[0], [1]], (15, 4))
    assert not cmi.pair_information(np.full((30, 4), 7), coins).any()
    assert cmi.root_gap(cmi.pair_information(coins, coins)) == pytest.approx(math.log(4) ** 0.5)


def test_the_root_is_taken_before_the_mean_over_pairs():
    assert cmi.root_gap([0.5, 0, 0, 0]) == pytest.approx(0.25)


def test_joint_values_tell_all_ordered_pairs_apart():
    slots = np.indices((200, 200), dtype=np.uint8).reshape(2, -1).T
    assert len(set(cmi.joint_values(slots))) == 200**2


def test_pooled_information_matches_scikit_learn():
    generator = np.random.default_rng(1)
    coins = generator.integers(2, size=(20, 50))
    losses = (generator.random((20, 50, 2)) < np.where(coins[..., None] == [0, 1], 0.1, 0.4)) * 1
    counts, flat = cmi.loss_counts(losses, coins), losses.reshape(-1, 2)
    both, difference = flat @ [2, 1], flat @ [1, -1]
    assert cmi.table_information(counts) == pytest.approx(mutual_info_score(both, coins.ravel()))
    assert cmi.table_information(cmi.difference_counts(counts)) == pytest.approx(
        mutual_info_score(difference, coins.ravel())
    )


@pytest.mark.parametrize(("error", "information"), [(0, 0.05), (0.1, 0.01), (0.8, 0.02)])
def test_the_kl_form_reaches_the_farther_root(error, information):
    def excess(gap):
        middle = error + gap / 2
        return rel_entr(error, middle) + rel_entr(1 - error, 1 - middle) - information

    roots = [optimize.brentq(excess, 0, 2 * (1 - error) - 1e-9)]
    roots += [-optimize.brentq(excess, -error, 0)] if error else []
    assert cmi.kl_gap(error, information) == pytest.approx(max(roots))


@pytest.mark.parametrize(("outcomes", "floor"), [(2, 0.15), (4, 0.31), (100, 1.08)])
def test_permuted_coins_show_the_bias_of_values_that_say_nothing(outcomes, floor):
    generator = np.random.default_rng(2)
    coins = generator.integers(2, size=(30, 1000))
    telling = 2 * generator.integers(outcomes // 2, size=coins.shape) + coins
    floors = cmi.root_gap(cmi.pair_information(telling, cmi.permuted_coins(coins)))
    assert floors.mean() == pytest.approx(floor, abs=0.012)


def test_no_run_keeps_its_own_coins():
    permuted = cmi.permuted_coins(np.eye(3))
    assert len(permuted) == 2 and not (permuted * np.eye(3)).any()


def test_unlike_shapes_are_refused():
    with pytest.raises(InputError, match="runs, pairs"):
        cmi.pair_information(np.zeros((3, 4)), np.zeros((4, 3)))
