"""The mathematics of a certified step, and that nothing else links the folds."""

import itertools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from itgen.core.samplers import deal_folds
from itgen.sgld.certifier.contributions import Contributions
from itgen.theory import subset_certificate
from itgen.theory.subsets import step_delta
from tests.certifier.problems import make, normed, same_state, train
from tests.helpers import blobs, flat, mlp


def test_the_certificate_follows_from_the_loops_own_gradients_and_the_weights_it_saw():
    data, model, folds, beta, rate, steps = blobs(96), mlp(), 4, 0.6, 0.3, 5
    optimizer = torch.optim.SGD(model.parameters(), rate)
    _, _, certifier = make(model, data, optimizer=optimizer, steps=steps, smoothing=beta)
    homes = deal_folds(96, folds, seed=0)
    home_of = {float(x[0]): home for (x, _), home in zip(data, homes, strict=True)}
    z = (steps * (folds - 1) * ((1 - beta) / (1 + beta) + 8 / 24) / (2 * 96 / 8)) ** 0.5
    smoothed = np.zeros((folds, len(flat(model.parameters()))))
    gram, r, iterates, noises = 0, 0, [flat(model.parameters())], []
    for x, y in certifier.batches():
        (fold,) = {home_of[float(value)] for value in x[:, 0]}
        F.cross_entropy(model(x), y).backward()
        gradient = flat(p.grad for p in model.parameters()).numpy()
        smoothed[fold] = beta * smoothed[fold] + (1 - beta) * gradient / np.linalg.norm(gradient)
        if certifier.step():
            iterates.append(flat(model.parameters()))
            released = (iterates[-2] - iterates[-1]).numpy() / rate * folds / z
            noises.append(released - smoothed.sum(0) / z)
            centred = (smoothed - smoothed.mean(0)) / z
            gram, r = gram + centred @ centred.T, r + centred @ noises[-1]

    assert np.std(noises) == pytest.approx(1, abs=0.12)
    weights = torch.arange(1.0, steps + 1).double() ** 3
    predictor = certifier.predictor()
    average = weights @ torch.stack(iterates[1:]) / weights.sum()
    torch.testing.assert_close(flat(predictor.parameters()), average)
    errors = (predictor(data.tensors[0]).argmax(1) != data.tensors[1]).numpy()
    by_fold = np.bincount(homes, errors), np.bincount(homes)
    expected = subset_certificate(gram, r, *by_fold, delta=step_delta(0.05, steps, steps))
    report = certifier.report()
    assert expected < 1 and report.bounds["certificate"].risk == pytest.approx(expected, rel=1e-9)
    assert report.bounds["folds"].information == pytest.approx((4 / 3) ** 2 * np.trace(gram) / 2)
    assert set(report.bounds) == {"certificate", "folds"}


class Greedy(TensorDataset):
    """How many random numbers a row uses depends on the row."""

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        for _ in range(int(y)):
            torch.rand(1), np.random.rand(), random.random()  # noqa: NPY002
        return x + 0.1 * torch.randn_like(x) * np.random.rand() * random.random(), y  # noqa: NPY002


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_with_the_same_releases_one_folds_data_reaches_nothing_else(monkeypatch, workers):
    real, runs = Contributions.release, []

    def run(tensors, replayed):
        rows, releases, seen = [], [], []

        def release(self, *arguments):
            releases.append(real(self, *arguments))
            rows.append(self.rows.clone())
            return (replayed or releases)[len(releases) - 1].clone()

        monkeypatch.setattr(Contributions, "release", release)
        model = normed()
        model.register_buffer("centre", torch.zeros(4, dtype=torch.float64))
        loader = DataLoader(Greedy(*tensors), batch_size=8, num_workers=workers)
        _, _, certifier = make(model, loader=loader, eval_set=TensorDataset(*tensors))
        for x, y in certifier.batches():
            seen.append(x[:, 0])
            torch.rand(int(y.sum())), np.random.rand(int(y.sum()))  # noqa: NPY002
            share = np.random.beta(1, 1)  # noqa: NPY002
            outputs = model(share * x + (1 - share) * x.roll(1, 0) - model.centre)
            model.centre = x.mean(0)
            F.cross_entropy(outputs, y).backward()
            certifier.step()
        runs.append((torch.stack(rows), model, certifier.predictor()))
        return releases, certifier

    x, y = blobs(120).tensors
    with pytest.warns(UserWarning, match="'centre' .* is put back"):
        releases, certifier = run((x, y), None)
        certified = certifier._setting.rows.certified
        changed = certified[deal_folds(len(certified), 4, seed=0) == 1]
        other_x, other_y = x.clone(), y.clone()
        other_x[changed], other_y[changed] = 50 - 7 * x[changed], (y[changed] + 1) % 3
        run((other_x, other_y), releases)

    (rows, model, predictor), (other_rows, other_model, other_predictor) = runs
    assert torch.equal(rows[:, [0, 2, 3]], other_rows[:, [0, 2, 3]])
    assert not torch.isclose(rows[:, 1], other_rows[:, 1]).all(1).any()
    assert same_state(model, other_model) and same_state(predictor, other_predictor)
    assert predictor[1].running_mean.abs().min() > 0


def coin_run(seed, noise):
    """Each row has a weight of its own, so the model can do nothing but memorize."""
    coins = torch.randint(2, (200,), generator=torch.Generator().manual_seed(seed))
    model = nn.Linear(200, 1, bias=False)
    nn.init.zeros_(model.weight)
    loader = DataLoader(TensorDataset(torch.eye(200), coins), batch_size=50)
    _, _, certifier = make(model, loader=loader, steps=1, seed=seed, noise=noise, delta=0.1)
    for x, y in certifier.batches():
        F.binary_cross_entropy_with_logits(model(x)[:, 0], y.float()).backward()
        certifier.step()
    return certifier.report()


@pytest.mark.slow
def test_certificates_cover_on_coin_labels_that_the_model_memorizes():
    reports = [coin_run(*pair) for pair in itertools.product(range(20), (0.5, 1.25))]
    risks = np.array([report.bounds["certificate"].risk for report in reports])
    assert np.mean([report.train_error for report in reports]) < 0.3
    assert (risks < 0.5).sum() <= 2 and np.median(risks) < 0.7


def test_batch_norm_statistics_are_those_of_the_reserved_rows_which_n_leaves_out():
    data = blobs(200)
    model, _, certifier = make(data=data, steps=8)
    seen = set()
    for x, y in certifier.batches():
        seen.update(x[:, 0].tolist())
        F.cross_entropy(model(x), y).backward()
        certifier.step()
    x, y = data.tensors
    trained = torch.tensor([value in seen for value in x[:, 0].tolist()])
    predictor, report = certifier.predictor(), certifier.report()
    assert report.n == trained.sum() == 190
    torch.testing.assert_close(predictor[1].running_mean, predictor[0](x[~trained]).mean(0))
    errors = predictor(x[trained]).argmax(1) != y[trained]
    assert report.train_error == errors.double().mean()
    assert model[1].num_batches_tracked == 8


def test_a_frozen_batch_norm_keeps_its_statistics():
    model = normed()
    model[1].eval().running_mean.fill_(0.25)
    _, _, certifier = make(model)
    assert (train(model, certifier).predictor()[1].running_mean == 0.25).all()


def test_a_weight_without_a_gradient_gets_noise_and_a_bad_gradient_counts_as_zero():
    def weights(factor):
        model = mlp()
        model.unused = nn.Parameter(torch.ones(3, dtype=torch.float64))
        _, _, certifier = make(model, steps=2)
        for x, y in certifier.batches():
            (factor * F.cross_entropy(model(x), y)).backward()
            certifier.step()
        assert "certificate" in certifier.report().bounds and (model.unused != 1).all()
        return flat(model.parameters())

    with pytest.warns(UserWarning, match="counts as zero"):
        assert torch.equal(weights(0), weights(torch.nan))
        assert torch.equal(weights(0), weights(torch.inf))


@pytest.mark.slow
def test_more_noise_spends_less_information_and_one_line_says_what_changed(capsys):
    def information(noise):
        model, _, certifier = make(mlp(), blobs(640), steps=1, folds=None, noise=noise)
        return train(model, certifier).report().bounds["certificate"].information

    assert information(1) == pytest.approx(9 * information(3))
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 2 and "one optimizer step for every 16 batches" in lines[0]


def test_the_bound_on_the_average_is_only_for_the_planned_step():
    model, _, certifier = make()
    report = train(model, certifier, 3).report()
    assert list(report.bounds) == ["certificate"] and "fixed in" in report.unavailable["folds"]


def test_bfloat16_autocast_leaves_the_release_in_full_precision():
    def risk(outside):
        model, _, certifier = make(mlp(dtype=torch.float32), blobs(120, dtype=torch.float32))
        for x, y in certifier.batches():
            with torch.autocast("cpu", torch.bfloat16):
                F.cross_entropy(model(x), y).backward()
            with torch.autocast("cpu", torch.bfloat16, enabled=outside):
                certifier.step()
        with torch.autocast("cpu", torch.bfloat16, enabled=outside):
            return certifier.report().bounds["certificate"].risk

    assert risk(True) == risk(False) < 1
