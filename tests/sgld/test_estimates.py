"""What the noise says about single examples: leave-one-out, and the two forms of CMI."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import special, stats
from torch import nn
from torch.utils.data import TensorDataset

import itgen
from itgen.sgld.gradients.tracing import deal_partners
from tests.helpers import blobs, flat, looped_gradients, make_accountant, mlp, train


def embedded():
    torch.manual_seed(0)
    layers = nn.Embedding(5, 4), nn.Conv1d(6, 2, 2), nn.Flatten(), nn.LayerNorm(6), nn.Linear(6, 3)
    return nn.Sequential(*layers).double()


def tokens(n, seed):
    generator = torch.Generator().manual_seed(seed)
    shapes = (5, (n, 6)), (3, (n,))
    return TensorDataset(*(torch.randint(*shape, generator=generator) for shape in shapes))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["one_pass", "embedded", "no rule"])
def test_all_three_follow_from_the_real_change_of_the_weights(kind):
    model = {"one_pass": mlp, "embedded": embedded, "no rule": lambda: mlp(nn.PReLU())}[kind]()
    data, partners = ((tokens if kind == "embedded" else blobs)(n, seed=n) for n in (60, 20))
    first, *others = model.parameters()
    sgld = {"params": [{"params": [first], "noise_std": 0.04}, {"params": others}], "momentum": 0.6}
    options = {"sampling": "poisson", "batch_size": 20, "clip_norm": 0.9, "chunk_size": 8}
    accountant = make_accountant(model, data, sgld, partners=partners, **options)
    std = torch.full_like(flat(model.parameters()), 0.05)
    std[: first.numel()] = 0.04

    def shares(rows):
        grads = looped_gradients(model, *rows.tensors)
        return -0.3 / (20 * std) * grads * (0.9 / grads.norm(dim=1, keepdim=True)).clamp(max=1)

    def log_density(released, mean):
        return stats.norm.logpdf(released - mean).sum()

    partner_of = deal_partners(60, 20, seed=0)
    exposures, log_weights, log_odds, paper, velocity = *np.zeros((4, 60)), 0
    for batch in accountant.batches(steps=6):
        before, own, foreign = flat(model.parameters()), shares(data), shares(partners)
        accountant.backward(batch)
        accountant.optimizer.step()
        change = flat(model.parameters()) - before
        released, velocity = (change - 0.6 * velocity) / std, change
        mean = own[batch.indices.copy()].sum(0)
        for i in batch.indices:
            exposures[i] += own[i].square().sum()
            log_weights[i] += log_density(released, mean - own[i]) - log_density(released, mean)
            if partner_of[i] >= 0:
                shift = own[i] - foreign[partner_of[i]]
                paper[i] += shift.square().sum() * special.expit(-log_odds[i]) ** 2 / 2
                log_odds[i] += log_density(released, mean) - log_density(released, mean - shift)

    report, paired = accountant.report(), partner_of >= 0
    wrong = (model(data.tensors[0]).argmax(1) != data.tensors[1]).numpy()
    risk = np.average(wrong, weights=np.exp(log_weights))
    estimate = report.estimates["leave_one_out"]
    assert (estimate.risk, estimate.gap) == pytest.approx((risk, risk - wrong.mean()), abs=1e-5)
    listed = accountant.memorized(5)
    assert [index for index, _ in listed] == np.argsort(-exposures, kind="stable")[:5].tolist()
    assert listed[0][1] == pytest.approx(exposures.max() / 2, rel=1e-4)
    exact = np.log(2) - stats.bernoulli.entropy(special.expit(log_odds[paired]))
    for name, values in (("trajectory_cmi", exact), ("haghifam", paper[paired])):
        bound = report.bounds[name]
        assert (bound.kind, bound.information) == (
            "estimate",
            pytest.approx(60 * values.mean(), rel=1e-4),
        )
        assert bound.gap == pytest.approx(np.sqrt(2 * values.mean()), rel=1e-4)
        assert bound.risk == pytest.approx(report.train_error + bound.gap)


def test_measuring_changes_nothing_in_the_run():
    def weights(**options):
        model = mlp(nn.Dropout(0.3), dtype=torch.float32)
        return flat(train(make_accountant(model, chunk_size=16, **options), 4).model.parameters())

    traced = weights(partners=blobs(30, seed=1), leave_one_out=True)
    assert torch.equal(traced, weights(leave_one_out=False))


def pair_means(steps, shift):
    """Each of 3,000 examples and partners has a weight of its own, so pairs are `shift` apart."""
    n = 3000
    model = nn.Sequential(nn.Embedding(2 * n, 1), nn.Flatten())
    rows = [TensorDataset(k * n + torch.arange(n)[:, None], torch.ones(n).long()) for k in (0, 1)]
    accountant = make_accountant(
        model,
        rows[0],
        {"lr": n * shift / 2**0.5, "noise_std": 1.0},
        loss_fn=lambda outputs, targets: outputs.sum(),
        partners=rows[1],
    )
    bounds = train(accountant, steps).bounds(evaluate=False)
    return [bounds[name].information / n for name in ("trajectory_cmi", "haghifam")]


def test_one_step_gives_the_known_means():
    assert pair_means(1, 2.0) == pytest.approx([0.336831, 0.5], abs=0.015)


@pytest.mark.slow
def test_several_steps_give_the_means_of_a_simulated_channel():
    generator, shift = np.random.default_rng(0), 0.9
    coins = generator.choice([-1, 1], (200_000, 1))
    seen = coins * shift / 2 + generator.normal(size=(200_000, 4))
    chances = special.expit(shift * coins * seen.cumsum(1))  # of the true coin, after each step
    exact = np.log(2) + np.log(chances[:, -1]).mean()
    paper = shift**2 / 2 * (0.25 + ((1 - chances[:, :-1]) ** 2).sum(1)).mean()
    assert exact < paper
    assert pair_means(4, shift) == pytest.approx([exact, paper], abs=0.015)


def coin_report(seed, noise_std):
    generator = torch.Generator().manual_seed(seed)
    inputs = F.normalize(torch.randn(1000, 400, generator=generator))
    rows = TensorDataset(inputs, torch.randint(2, (1000,), generator=generator))
    model = nn.Linear(400, 2, bias=False)
    nn.init.zeros_(model.weight)
    sgld = {"lr": 40.0, "noise_std": noise_std, "seed": seed}
    return train(make_accountant(model, rows, sgld, clip_norm=1.0), 10).report()


@pytest.mark.slow
def test_leave_one_out_sees_through_coin_labels_that_are_half_memorized():
    reports = [coin_report(seed, 0.12) for seed in range(6)]
    assert np.mean([report.train_error for report in reports]) < 0.37
    risks = [report.estimates["leave_one_out"].risk for report in reports]
    assert np.mean(risks) == pytest.approx(0.5, abs=0.025)
    assert "no bound" in str(reports[0])


def test_it_is_withheld_where_the_noise_hides_too_little():
    report = coin_report(0, 0.03)
    assert not report.estimates
    assert "noise hides too little" in report.unavailable["leave_one_out"]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"smoothing": 0.5}, "smoothing"),
        ({"leave_one_out": False}, "set leave_one_out"),
        ({"example_norms": False}, "set leave_one_out"),
        ({"sgld": {"max_grad_norm": 1.0}}, "mixes its examples"),
    ],
)
def test_a_run_without_the_sums_says_why(options, reason):
    accountant = train(make_accountant(**options), 2)
    assert reason in accountant.report().unavailable["leave_one_out"]
    with pytest.raises(itgen.InputError, match=reason):
        accountant.memorized()


def test_partners_that_are_training_rows_are_refused():
    data = blobs()
    with pytest.raises(itgen.InputError, match="partners"):
        make_accountant(data=data, partners=torch.utils.data.Subset(data, range(20)))
