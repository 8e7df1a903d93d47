"""The subset certificate through the real optimizer: Γ and r must be those of what it released."""

import copy
import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import itgen
from itgen import schedules
from itgen.core.samplers import deal_folds
from itgen.sgld import folds as folds_module
from itgen.sgld.folds import FoldProducts, add_products, choose_folds
from itgen.theory import fold_certificate, subset_certificate
from tests.helpers import blobs, flat, looped_gradients, make_accountant, mlp, train


def fold_sums(accountant):
    sums = accountant.optimizer.state_dict()["ledger"]["sums"]["folds"][1].numpy()
    return sums[:-1], sums[-1]


def log_ratio(gram, noise, subset):
    kappa = len(noise) / (len(noise) - len(subset))
    return kappa**2 / 2 * gram[np.ix_(subset, subset)].sum() + kappa * noise[list(subset)].sum()


def measured(rows, noise, gain):
    sums = torch.zeros(len(rows) + 1, len(rows), dtype=torch.float64)
    add_products(rows, noise, torch.empty_like(noise), 1, sums)
    return FoldProducts(sums[None], [gain]).centred()


def test_check_value_of_the_log_ratio():
    rows = torch.tensor([(3.0, 1, -2), (-1, 4, 0), (0, -3, 5), (2, 2, 1)], dtype=torch.float64)
    noise = torch.tensor([0.5, -1.2, 0.3], dtype=torch.float64)
    sums = measured(-rows / 2, noise, -2)
    assert log_ratio(sums[:-1], sums[-1], (0, 1)) == pytest.approx(40.4)


def test_a_large_common_part_does_not_cancel_in_float32():
    rows = 1000 + torch.randn(8, 5000, generator=torch.Generator().manual_seed(0))
    sums = torch.from_numpy(measured(rows, torch.ones(5000), 1))
    centred = rows.double() - rows.double().mean(0)
    torch.testing.assert_close(sums[:-1], centred @ centred.T, rtol=1e-4, atol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("smoothing", [0, 0.7])
@pytest.mark.parametrize(
    "options",
    [
        {"clip_norm": 0.8, "chunk_size": 7},
        {"sampling": "poisson", "batch_size": 2, "clip_norm": 0.8},
        {"sampling": "shuffle", "batch_size": 25, "example_norms": False},
    ],
)
def test_every_log_ratio_is_that_of_the_real_change_of_the_weights(options, smoothing):
    model, (inputs, targets), count = mlp(), blobs().tensors, 5
    groups = [
        {"params": model[0].parameters(), "lr": schedules.Polynomial(scale=0.6), "momentum": 0.3},
        {"params": model[2].parameters(), "noise_std": 0.02, "weight_decay": 0.1},
    ]
    sgld = {"params": groups, "momentum": 0.8, "seed": 3}
    accountant = make_accountant(model, sgld=sgld, folds=count, smoothing=smoothing, **options)

    def by_weight(first, second):
        return torch.tensor([first] * 30 + [second] * 21, dtype=torch.float64)

    homes = torch.from_numpy(deal_folds(60, count, seed=3))
    subsets = [j for m in range(1, count) for j in itertools.combinations(range(count), m)]
    expected, velocity, smoothed = np.zeros(len(subsets)), 0, 0
    for batch in accountant.batches(steps=8):
        before, drawn = flat(model.parameters()), torch.tensor(batch.indices)
        grads = looped_gradients(model, inputs, targets)[drawn]
        if "clip_norm" in options:
            grads *= (0.8 / (1 + 1e-6) / grads.norm(dim=1, keepdim=True)).clamp(max=1)
        parts = torch.zeros(count, 51, dtype=torch.float64).index_add(0, homes[drawn], grads)
        smoothed = smoothing * smoothed + (1 - smoothing) * parts
        accountant.backward(batch)
        accountant.backward(batch)  # A second pass must not smooth twice.
        accountant.optimizer.step()

        lr, std = by_weight(0.6 / batch.step, 0.3), by_weight(0.05, 0.02)
        change = flat(model.parameters()) - before
        released = (change - by_weight(0.3, 0.8) * velocity + lr * by_weight(0, 0.1) * before) / std
        velocity, shares = change, -lr * smoothed / (options.get("batch_size", 60) * std)
        for number, subset in enumerate(subsets):
            others = [k for k in range(count) if k not in subset]
            without = released - count / len(others) * shares[others].sum(0)
            expected[number] += (
                without.square().sum() - (released - shares.sum(0)).square().sum()
            ) / 2

    gram, noise = fold_sums(accountant)
    assert [log_ratio(gram, noise, j) for j in subsets] == pytest.approx(
        expected, rel=1e-7, abs=1e-7
    )
    report, wrong = accountant.report(), model(inputs).argmax(1) != targets
    errors = np.bincount(homes, wrong.double())
    risk = subset_certificate(gram, noise, errors, [12] * count, delta=0.025 + 0.025 / 72)
    assert report.bounds["certificate"].risk == pytest.approx(risk, rel=1e-10)
    assert report.bounds["folds"].information == pytest.approx(1.25**2 * np.trace(gram) / 2)
    assert ("incoherence" in report.bounds) == (not smoothing and "clip_norm" in options)


class Coordinates(nn.Module):
    """Each example has a weight of its own, in one of two layers."""

    def __init__(self, count):
        super().__init__()
        self.halves = nn.ModuleList(nn.Linear(count // 2, 1, bias=False) for _ in range(2))
        for half in self.halves:
            nn.init.zeros_(half.weight)

    def forward(self, inputs):
        return sum(half(x) for half, x in zip(self.halves, inputs.chunk(2, 1), strict=True))


@pytest.mark.slow
def test_coin_labels_are_covered_and_would_not_be_with_a_wrong_noise_sum():
    labels = torch.randint(2, (400,), generator=torch.Generator().manual_seed(0))
    model = Coordinates(400)
    groups = [
        {"params": model.halves[0].parameters(), "lr": 32.0, "noise_std": 0.1},
        {"params": model.halves[1].parameters(), "lr": 96.0, "noise_std": 0.3},
    ]  # With smoothing of one half, each example contributes 0.4 times its label.
    accountant = make_accountant(
        model,
        TensorDataset(torch.eye(400), labels),
        {"params": groups, "momentum": 0.5, "independent_start": True},
        loss_fn=lambda outputs, targets: -(outputs.ravel() * (2 * targets.ravel() - 1)).mean(),
        folds=8,
        smoothing=0.5,
        delta=0.05 / 0.75,
    )
    weights, state = copy.deepcopy(model.state_dict()), accountant.optimizer.state_dict()
    right, flipped, foreign, other_noise = [], [], [], np.zeros(8)
    for seed in range(200):
        model.load_state_dict(weights)
        accountant.optimizer.load_state_dict(state | {"seed": seed})
        right.append(train(accountant, 1).bounds()["certificate"].risk)
        gram, noise = fold_sums(accountant)
        wrong = (flat(model.parameters()) > 0) != labels
        by_fold = np.bincount(deal_folds(400, 8, seed=seed), wrong), [50] * 8
        flipped.append(subset_certificate(gram, -noise, *by_fold, delta=0.05))
        foreign.append(subset_certificate(gram, other_noise, *by_fold, delta=0.05))
        other_noise = noise
    assert np.trace(gram) == pytest.approx(400 * 0.16 * 7 / 8, rel=1e-4)
    failures = [sum(risk < 0.5 for risk in risks) for risks in (right, foreign, flipped)]
    assert failures[0] <= 4 and failures[1] > 10 and failures[2] > 50


def resumed(accountant, state=None, **options):
    fresh = make_accountant(**options)
    fresh.model.load_state_dict(accountant.model.state_dict())
    fresh.optimizer.load_state_dict(state or accountant.optimizer.state_dict())
    return fresh


@pytest.mark.slow
@pytest.mark.parametrize("folds", [4, 24])
def test_a_resume_keeps_the_sums_the_smoothing_and_the_planned_step(folds, tmp_path):
    options = {"sampling": "poisson", "batch_size": 9, "smoothing": 0.8, "folds": folds}
    whole = train(make_accountant(**options), 9)
    begun = train(make_accountant(planned_steps=9, **options), 4)
    torch.save(begun.optimizer.state_dict(), tmp_path / "state.pt")
    state = torch.load(tmp_path / "state.pt", weights_only=True)
    continued = train(resumed(begun, state, planned_steps=7, **options), 5)
    assert continued.report() == whole.report() == whole.report()

    unplanned = train(train(make_accountant(**options), 4), 5)
    assert unplanned.bounds()["certificate"].risk > whole.bounds()["certificate"].risk
    with pytest.raises(itgen.InputError, match=r"smoothing=0\.8"):
        resumed(begun, **options | {"smoothing": 0.5})


def divergence_form(accountant, folds):
    report = accountant.report()
    divergence = report.bounds["folds"].information
    return fold_certificate(
        report.train_error, divergence, n=60, folds=folds, step=report.steps, delta=0.05
    )


def test_a_state_without_the_sums_keeps_its_folds_and_the_looser_form():
    begun = train(make_accountant(folds=2), 3)
    state = begun.optimizer.state_dict()
    for key in ("sums", "planned", "warnings"):
        del state["ledger"][key]
    continued = train(resumed(begun, state), 2)
    assert continued.bounds()["certificate"].risk == pytest.approx(divergence_form(continued, 2))
    information = train(begun, 2).bounds()["folds"].information
    assert continued.bounds()["folds"].information == pytest.approx(information)


def test_folds_that_are_too_many_to_hold_take_the_looser_form(monkeypatch):
    monkeypatch.setattr(folds_module, "MOST_FOLDS", 5)
    accountant = train(make_accountant(folds=6), 3)
    assert accountant.bounds()["certificate"].risk == pytest.approx(divergence_form(accountant, 6))
    with pytest.raises(itgen.InputError, match="fewer folds"):
        train(make_accountant(folds=6, smoothing=0.5), 1)


def test_the_default_folds_grow_with_the_batch_and_shrink_with_the_model():
    assert choose_folds(n=60_000, batch_size=60_000, parameters=8_000) == 256
    assert 16 <= choose_folds(n=1_400, batch_size=1_400, parameters=650) < 256
    assert choose_folds(n=60_000, batch_size=128, parameters=700_000) == 4
    assert choose_folds(n=60_000, batch_size=60_000, parameters=10**8) == 2
    assert choose_folds(n=3, batch_size=3, parameters=5) == 3


@pytest.mark.slow
def test_a_certificate_that_a_constant_guess_would_match_says_so():
    inputs, labels = blobs(400).tensors
    for targets, useless in ((labels, False), ((torch.arange(400) % 20 == 0).long(), True)):
        report = train(make_accountant(data=TensorDataset(inputs, targets)), 20).report()
        assert any("commonest class" in note for note in report.notes) == useless
