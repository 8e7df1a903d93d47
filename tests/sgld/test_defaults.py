import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from torch.utils.data import TensorDataset

import itgen
from itgen.sgld.defaults import Difficulty, Rule
from tests.helpers import train


def sphere(count, width=8, seed=0):
    rows = np.random.default_rng(seed).normal(size=(count, width))
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def test_the_unexplained_share_is_that_of_refitting_without_each_row():
    rows = sphere(40)
    labels = (rows[:, :3] + 0.3 * sphere(40, 3, seed=1)).argmax(1)
    wanted, biased = np.eye(3)[labels], np.c_[rows, np.full(40, 0.25)]
    guesses = cross_val_predict(Ridge(fit_intercept=False), biased, wanted, cv=LeaveOneOut())
    expected = ((guesses - wanted) ** 2).sum() / (40 * wanted.var(0).sum())
    assert 0.1 < expected < 1
    assert Difficulty.measure(rows, labels, outputs=3).unexplained == pytest.approx(expected)


def test_the_directions_leave_out_columns_that_never_vary():
    rows = np.c_[sphere(300), np.zeros((300, 50))]
    found = Difficulty.measure(rows, rows[:, 0], outputs=1)
    assert found.directions == pytest.approx(8, rel=0.05)


def test_rare_classes_hardly_count():
    rows, common = sphere(400), np.arange(400) % 4
    assert Difficulty.measure(rows, common, outputs=4).classes == 4
    rare = np.r_[common[:-3], 4, 5, 6]
    assert Difficulty.measure(rows, rare, outputs=9).classes == pytest.approx(4, abs=0.15)


def test_steps_too_short_to_learn_an_easy_task_spend_as_little_as_on_a_hard_one():
    easy, hard = (
        Rule(difficulty=Difficulty(outputs=2, unexplained=u), n=4000, batch_size=4000)
        for u in (0.3, 1.0)
    )
    assert easy.noise_scale([0.1] * 40, 0, 1) == hard.noise_scale([0.1] * 40, 0, 1)
    assert easy.noise_scale([10] * 100, 0.8, 1) < hard.noise_scale([10] * 100, 0.8, 1) / 3


def test_labels_that_are_coins_get_far_more_noise():
    rows = sphere(200)
    labels = (rows[:, 0] > 0, np.random.default_rng(1).integers(2, size=200))
    easy, coins = (itgen.default_settings(rows, y, n=4000) for y in labels)
    spent = [s.steps * (s.lr / s.noise_std(s.steps)) ** 2 for s in (easy, coins)]
    assert spent[0] > 10 * spent[1]


@pytest.mark.parametrize(
    ("rows", "labels"),
    [
        (np.zeros((20, 3)), np.arange(20) % 2),
        (np.ones((20, 3)), np.zeros(20, int)),
        (1e6 * sphere(20), np.arange(20)),
        (sphere(20), np.full(20, -1)),
    ],
    ids=["zeros", "constant", "huge", "unknown labels"],
)
def test_degenerate_rows_still_give_usable_settings(rows, labels):
    settings = itgen.default_settings(rows, labels, n=100)
    assert 0 < settings.lr < 100 and 0 < settings.noise_std(1) < 100


@pytest.mark.parametrize(
    ("rows", "labels", "message"),
    [
        (sphere(5), np.arange(5), "at least 10 rows"),
        (sphere(20), np.arange(19), "a target for each"),
        (np.full((20, 2), np.nan), np.arange(20), "finite numbers"),
        (sphere(20), ["a", "b"] * 10, "finite numbers"),
    ],
)
def test_bad_rows_are_refused(rows, labels, message):
    with pytest.raises(itgen.InputError, match=message):
        itgen.default_settings(rows, labels, n=100)


def test_a_plain_loop_spends_what_the_rule_allows_and_certifies_well():
    rows = sphere(1100)
    labels = rows[:, :3].argmax(1)
    settings = itgen.default_settings(rows[:100], labels[:100], n=1000)
    model = torch.nn.Linear(8, 3, bias=False)
    torch.nn.init.zeros_(model.weight)
    names = ("lr", "noise_std", "momentum", "average_power")
    optimizer = itgen.SGLD(model.parameters(), seed=0, **{k: getattr(settings, k) for k in names})
    data = TensorDataset(torch.tensor(rows[100:]).float(), torch.tensor(labels[100:]))
    accountant = itgen.Accountant(
        model, optimizer, data, loss_fn=F.cross_entropy, clip_norm=settings.clip_norm
    )
    bounds = train(accountant, settings.steps).bounds()
    difficulty = Difficulty.measure(rows[:100], labels[:100], outputs=3)
    allowed = Rule(difficulty=difficulty, n=1000, batch_size=1000).information
    assert bounds["subsampled"].information == pytest.approx(allowed, rel=0.02)
    assert bounds["certificate"].risk < 0.12
