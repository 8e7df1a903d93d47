"""Gaussian weights in any network: the KL, the law of the draws, and the certificate."""

import copy
import io
import math
import pickle

import numpy as np
import pytest
import torch
from scipy import optimize, special, stats
from torch import nn
from torch.distributions import Normal, kl_divergence

from itgen.lightning import PacBayesModule
from itgen.pacbayes import GaussianNetwork, Learner, evaluate, learn_prior, predict, transfer_prior
from itgen.pacbayes.posteriors.gaussian import evaluation
from tests.helpers import Apply, blobs, flat, make_trainer, mlp


def moved(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for tensor in model.weights:
        tensor.data.normal_(0, 0.7, generator=generator)
    return model


@pytest.mark.parametrize("scale", [0.3, [0.01, 0.1, 1.0]])
def test_the_kl_is_that_of_the_drawn_weights_plus_the_price_of_the_grid(scale):
    network = mlp(nn.BatchNorm1d(6))
    network[0].bias.requires_grad_(False)
    model = moved(GaussianNetwork(network, classes=3, prior_scale=scale))
    assert model.prior_scale in np.atleast_1d(scale)
    expected, drawn = math.log(np.size(scale)), model.gaussians()
    for name, start in network.named_parameters():
        assert (name in drawn) == start.requires_grad
        if start.requires_grad:
            size = flat(network[int(name[0])].parameters()).square().mean().sqrt()
            posterior = Normal(drawn[name].mean, drawn[name].unit * drawn[name].ratio)
            expected += kl_divergence(posterior, Normal(start, model.prior_scale * size)).sum()
    assert model.kl().item() == pytest.approx(expected.item(), rel=1e-9)


class Wrapped(nn.Module):
    def __init__(self, layer, *, branches):
        super().__init__()
        self.layer, self.branches = layer, branches

    def forward(self, x):
        return self.layer(x if not self.branches or x.isfinite().all() else -x)


WAYS = {
    "outputs": lambda layer: layer,
    "vmap": lambda layer: Wrapped(layer, branches=False),
    "loop": lambda layer: Wrapped(layer, branches=True),
}


@pytest.mark.parametrize(("size", "bias"), [(1.0, True), (1e-30, False)])
@pytest.mark.parametrize("way", WAYS)
def test_the_sampled_error_of_a_linear_model_is_its_closed_form(way, size, bias):
    torch.manual_seed(1)
    model = moved(GaussianNetwork(WAYS[way](nn.Linear(2, 1, bias=bias)), prior_scale=1.0))
    row = torch.tensor([0.3, -0.4, 1.0][: 2 + bias])
    drawn = model.gaussians().values()
    mean, deviation = flat(x.mean for x in drawn), flat(x.unit * x.ratio for x in drawn)
    chance = stats.norm.cdf(float(mean @ row / (deviation * row).norm()))
    draws = 500 if way == "loop" else 40_000
    found = evaluate(model, (size * row[None, :2], [0]), draws=draws).gibbs
    assert 0.02 < chance < 0.98
    assert abs(found - chance) < 4 * math.sqrt(chance * (1 - chance) / draws)


def twice(same_layer):
    first = nn.Linear(1, 1, bias=False)
    second = first if same_layer else nn.Linear(1, 1, bias=False)
    second.weight = first.weight
    return nn.Sequential(first, second)


@pytest.mark.parametrize("same_layer", [True, False])
def test_tied_weights_count_once_and_share_their_draw(same_layer):
    model = GaussianNetwork(twice(same_layer), prior_scale=100.0)
    assert model.shift.numel() == 1
    assert evaluate(model, ([[1.0], [-1.0]], [1, 0]), draws=200).gibbs == 0  # w² > 0


def test_a_layer_that_reads_two_vectors_of_a_row_has_one_draw_for_both():
    difference = Apply(lambda x: x[:, 0] - x[:, 1] + 1e-3)
    model = GaussianNetwork(nn.Sequential(nn.Linear(1, 1), difference), prior_scale=1.0)
    assert evaluate(model, (torch.ones(1, 2, 1), [1]), draws=200).gibbs == 0


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTM(1, 3, batch_first=True)

    def forward(self, x):
        return self.cell(x[..., None])[0][:, -1]


def convolution():
    norm = nn.utils.parametrizations.weight_norm
    layers = nn.Conv1d(1, 2, 3), nn.GroupNorm(1, 2), nn.Flatten(), norm(nn.Linear(4, 3))
    return nn.Sequential(nn.Unflatten(1, (1, 4)), *layers)


@pytest.mark.parametrize("build", [Recurrent, convolution])
def test_every_layer_runs_with_the_posteriors_weights(build):
    torch.manual_seed(0)
    model, x = moved(GaussianNetwork(build(), classes=3, prior_scale=4.0)), torch.randn(30, 4)
    model.log_ratio.data.fill_(-20)
    expected = model.mean_network()(x).argmax(1)
    assert not torch.equal(expected, model.network(x).argmax(1))
    assert predict(model, x).tolist() == expected.tolist()


def coin():
    """Each draw of its weight is right on all of these rows or on none, at even odds."""
    layer = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(layer.weight)
    rows = torch.linspace(1, 2, 50)[:, None], [1] * 50
    return GaussianNetwork(Wrapped(layer, branches=False)), rows


@pytest.mark.slow
def test_the_errors_are_as_independent_as_the_certificate_counts_them():
    model, rows = coin()
    found = np.array([evaluate(model, rows, draws=12, seed=seed).gibbs for seed in range(40)])
    assert 0.6 < np.sqrt(np.square(found - 0.5).mean() / (0.25 / 600)) < 1.4


def kl_inverse(p, room):
    return optimize.brentq(
        lambda q: special.rel_entr([p, 1 - p], [q, 1 - q]).sum() - room, p, 1 - 1e-12
    )


@pytest.mark.parametrize(("draws", "networks"), [(3, 150), (None, 30)])
def test_the_certificate_pays_for_the_networks_that_were_drawn(draws, networks, monkeypatch):
    monkeypatch.setattr(evaluation, "_MOST_NETWORKS", 30)
    model, rows = coin()
    model.shift.data.fill_(1.0)
    report = Learner(model, rows, draws=draws, candidates=2, independent_prior=True).report()
    share = 0.1 * 0.025 / 4
    error = kl_inverse(report.train_error, math.log(1 / share) / networks)
    expected = kl_inverse(error, (0.5 + math.log(2 * math.sqrt(50) / (0.9 * 0.025))) / 50)
    assert report.bounds["certificate"].risk == pytest.approx(expected, abs=1e-6)
    assert "Sampling the training error adds" in report.notes[0]


@pytest.mark.slow
@pytest.mark.parametrize("learned", [False, True])
def test_coin_labels_are_memorized_but_never_certified(learned):
    for seed in range(3):
        torch.manual_seed(seed)
        rows = torch.randn(80, 120), torch.randint(2, (80,))
        model = GaussianNetwork(nn.Linear(120, 2), prior_scale=[0.1, 1.0])
        rows = learn_prior(model, rows, steps=10) if learned else rows
        options = {"objective": "linear", "lam": 3000, "decay_steps": 20, "lr": 0.3, "draws": 50}
        report = Learner(model, rows, delta=0.5, seed=seed, **options).fit().report()
        assert report.train_error < 0.35
        assert report.bounds["certificate"].risk >= 0.5  # The risk of any classifier.


@pytest.mark.slow
def test_training_certifies_an_easy_task_and_leaves_the_users_network_alone():
    network = mlp()
    before = flat(network.parameters())
    model = GaussianNetwork(network, classes=3, prior_scale=[0.5, 1, 2, 4])
    report = Learner(model, blobs(1500), decay_steps=60, draws=20).fit().report()
    certificate, test = report.bounds["certificate"], evaluate(model, blobs(2000, seed=1), draws=11)
    assert test.vote < test.gibbs < certificate.risk < 0.35
    assert "picked from 4" in certificate.conditions
    assert "it is assumed that the network's initial weights never" in certificate.conditions
    assert torch.equal(flat(network.parameters()), before)
    x, y = blobs(200, seed=2).tensors
    assert (predict(model, x, vote=True, seed=0) != y.numpy()).mean() < 0.22
    assert (model.mean_network()(x).argmax(1) != y).float().mean() < 0.22


def test_groups_count_once_and_claims_divide_delta():
    model, (x, _) = coin()
    model.shift.data.fill_(9.0)
    labels, groups = [0] * 41 + [1] * 9, [0] * 41 + list(range(1, 10))
    options = {"draws": 40, "independent_prior": True, "claims": ["recall/1"]}
    report = Learner(model, (x, labels), groups=groups, **options).report()
    assert (report.n, report.train_error) == (10, pytest.approx(0.1))
    claim = report.claims["recall/1"]
    assert (claim.n, claim.train, claim.delta) == (9, 1, 0.025)


def test_a_row_of_zeros_is_no_false_alarm_unless_it_is_predicted_so():
    model, _ = coin()
    model.shift.data.fill_(9.0)
    rows = torch.tensor([[0.0], [1.0], [2.0], [3.0]]), [0, 1, 1, 0]
    report = Learner(model, rows, draws=5, independent_prior=True, claims=["precision/1"]).report()
    assert report.claims["precision/1"].train == pytest.approx(2 / 3)


@pytest.mark.slow
def test_a_state_brings_its_learned_prior_and_resumes_exactly_under_lightning(tmp_path):
    model = GaussianNetwork(mlp(nn.BatchNorm1d(6), nn.Dropout()), classes=3)
    rows = learn_prior(model, blobs(), steps=10)
    statistics = model.network[1].running_mean.clone()
    learner = Learner(model, rows, draws=5).fit(2)
    torch.save(learner.state_dict(), saved := io.BytesIO())
    twin = pickle.loads(pickle.dumps(copy.deepcopy(learner)))
    saved.seek(0)
    fresh = GaussianNetwork(mlp(nn.BatchNorm1d(6), nn.Dropout()), classes=3)
    resumed = Learner(fresh, rows, draws=5)
    resumed.load_state_dict(torch.load(saved, weights_only=True))
    make_trainer(tmp_path).fit(module := PacBayesModule(resumed, steps=4, evaluate_every=4))
    assert module.report == learner.fit(2).report() == twin.fit(2).report()
    assert statistics.any()
    assert torch.equal(fresh.network[1].running_mean, statistics)


def test_a_transferred_prior_is_the_sources_mean():
    source = moved(GaussianNetwork(mlp(), classes=3))
    Learner(source, (*blobs().tensors, np.arange(60)))
    model = transfer_prior(source, classes=("a", "b", "c"))
    assert torch.equal(flat(model.network.parameters()), flat(source.mean_network().parameters()))
    assert (model.kl().item(), len(model.seen)) == (0, 60)
