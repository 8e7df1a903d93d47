import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from torch import nn
from torch.utils.data import TensorDataset

import itgen
from itgen import InputError, theory
from itgen.core.samplers import deal_folds
from itgen.sgld import release as release_module
from itgen.sgld.audit.ledger import Setup
from itgen.sgld.bounds.planning import Plan
from tests.helpers import Apply, blobs, flat, looped_gradients, make_accountant, mlp, train


def test_a_priori_bounds_have_the_known_values():
    setup = Setup(n=60000, sampling="poisson", batch_size=600, clip_norm=1.0, folds=4)
    plan = Plan(setup=setup, parameters=25450, seed=0, lr=[0.5] * 500, noise_std=[0.0025] * 500)
    information, gaps = plan.curves("information"), plan.curves("gap")
    known = {
        "pensia": (6016244.126, 7.0806),
        "per_example": (16666.66667, 0.372678),
        "subsampled": (176.0650751, 0.0383042),
    }
    for name, (nats, gap) in known.items():
        assert information[name][-1] == pytest.approx(nats, rel=1e-9)
        assert gaps[name][-1] == pytest.approx(gap, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sampling", "b", "folds"),
    [("full", 20, 3), ("poisson", 2, 4), ("shuffle", 8, 2), ("uniform", 1, 3), ("uniform", 6, 20)],
)
def test_every_bound_equals_its_definition_worked_out_example_by_example(sampling, b, folds):
    n, clip, steps, q = 20, 0.9, 14, b / 20
    model, data = mlp(), blobs(n)
    groups = [
        {"params": model[0].parameters(), "lr": lambda t: 0.4 / t},
        {"params": model[2].parameters(), "noise_std": 0.1},
    ]
    accountant = make_accountant(
        model,
        data,
        {"params": groups},
        sampling=sampling,
        batch_size=b,
        clip_norm=clip,
        folds=folds,
    )
    fold_of = deal_folds(n, folds, seed=0)
    names = ["pensia", "gradient_norm", "per_example", "incoherence", "folds"]
    names += ["subsampled", "subsampled_measured"] * (sampling in ("full", "poisson"))
    expected, exposure, sizes = dict.fromkeys(names, 0.0), np.zeros(n), []
    for batch in accountant.batches(steps=steps):
        g = looped_gradients(model, *data.tensors).numpy()
        g *= np.minimum(1, clip / np.linalg.norm(g, axis=1))[:, None]
        drawn = np.isin(np.arange(n), batch.indices)
        g *= drawn[:, None]
        ratio = np.repeat([0.4 / batch.step / 0.05, 0.3 / 0.1], [30, 21])
        shifts, a = g * ratio / b, ratio.max() ** 2
        total = shifts.sum(0)

        def divergence(left_out, count, shifts=shifts, total=total):
            reference = shifts[~left_out].sum(0) * count / (count - 1)
            return np.sum((total - reference) ** 2) / 2

        inflation = 1 + (1 - q) / b if sampling == "poisson" else 1
        terms = {
            "pensia": 51 / 2 * math.log(1 + a * clip**2 * inflation / 51),
            "gradient_norm": total @ total / 2,
            "per_example": a * clip**2 * (b if sampling == "poisson" else len(batch)) / (2 * b * b),
            "incoherence": sum(divergence(np.arange(n) == i, n) for i in range(n)),
            "folds": sum(divergence(fold_of == k, folds) for k in range(folds)),
            "subsampled": n * theory.subsampled_kl(q, math.sqrt(a) * clip / b),
            "subsampled_measured": sum(theory.subsampled_kl(q, np.linalg.norm(s)) for s in shifts)
            / q,
        }
        expected = {name: expected[name] + terms[name] for name in names}
        exposure += drawn * a * clip**2 / (2 * b * b)
        sizes.append(len(batch))
        accountant.backward(batch)
        assert flat(p.grad for p in model.parameters()).numpy() == pytest.approx(
            g.sum(0) / b, abs=1e-5
        )
        accountant.optimizer.step()

    assert (0 in sizes) == (sampling == "poisson")
    report = accountant.report()
    error = (model(data.tensors[0]).argmax(1) != data.tensors[1]).double().mean().item()
    assert (report.train_error, report.steps) == (error, steps)
    assert set(report.bounds) == {*names, "individual", "certificate"}
    for name, information in expected.items():
        bound, tolerance = report.bounds[name], 2e-3 if name == "subsampled_measured" else 1e-5
        assert bound.information == pytest.approx(information, rel=tolerance), name
        assert bound.gap == pytest.approx(math.sqrt(information / (2 * n)), rel=tolerance)
        assert bound.risk == pytest.approx(theory.kl_inverse(error, information / n), rel=tolerance)
        assert bound.vacuous == (bound.gap >= 1)
    assert report.bounds["individual"].gap == pytest.approx(np.sqrt(exposure / 2).mean())
    assert report.bounds["individual"].information == pytest.approx(exposure.sum())


def test_certificate_uses_the_average_and_shares_delta_among_candidates():
    data = blobs(600)
    accountant = make_accountant(
        data=data, sgld={"average_power": 0}, delta=0.1, candidates=7, folds=3
    )
    report = train(accountant, 6).report()
    errors = [
        (m(data.tensors[0]).argmax(1) != data.tensors[1]).sum() / 600
        for m in (accountant.predictor(), accountant.model)
    ]
    assert report.train_error == pytest.approx(errors[0]) != errors[1]
    (certificate,) = report.bounds.values()
    sums = accountant.optimizer.state_dict()["ledger"]["sums"]["folds"][1].numpy()
    wrong = accountant.predictor()(data.tensors[0]).argmax(1) != data.tensors[1]
    by_fold = np.bincount(deal_folds(600, 3, seed=0), wrong), [200] * 3
    delta = 0.1 / 7 * (1 / 2 + 1 / 84)
    risk = theory.subset_certificate(sums[:-1], sums[-1], *by_fold, delta=delta)
    assert certificate.risk == pytest.approx(risk, rel=1e-10)
    assert "candidates" in report.unavailable["folds"]


class Location(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(torch.zeros(1, size).double(), freeze=False)

    def forward(self, inputs):
        return self.table(inputs)


@pytest.mark.slow
def test_gaussian_case_has_its_exact_gap_and_every_estimate_lies_above_its_information():
    n, d, lr, std, steps = 8, 400, 0.4, 0.3, 4
    estimates, gaps = [], []
    for seed in range(12):
        z = torch.randn(n, d, generator=torch.Generator().manual_seed(seed)).double()
        accountant = make_accountant(
            Location(d),
            TensorDataset(torch.zeros(n, dtype=torch.long), z),
            {"lr": lr, "noise_std": std, "seed": seed},
            loss_fn=lambda w, z: (w - z).square().sum() / 2,
            folds=2,
        )
        estimates.append({k: b.information for k, b in train(accountant, steps).bounds().items()})
        w = flat(accountant.model.parameters())
        gaps.append(float((w @ w + d) / 2 - (w - z).square().sum(1).mean() / 2))
    exact = theory.gaussian_case([lr] * steps, std, n=n, parameters=d)
    assert np.mean(gaps) == pytest.approx(exact.gap, rel=0.08)
    assert set(estimates[0]) == {"gradient_norm", "incoherence", "subsampled_measured", "folds"}
    means = {name: np.mean([run[name] for run in estimates]) for name in estimates[0]}
    assert min(means.values()) > exact.information
    # Here g_i − G/n = mean(z) − z_i at every step, so two of them are known exactly as well.
    per_step = (lr / std) ** 2 * d / 2
    assert means["incoherence"] == pytest.approx(steps * per_step / (n - 1), rel=0.03)
    assert means["folds"] == pytest.approx(steps * per_step * 2 / n, rel=0.08)


@pytest.mark.slow
@pytest.mark.parametrize("noise", [0.02, 0.1, 0.4])
def test_no_certificate_is_below_a_half_on_coin_labels_that_the_model_memorizes(noise):
    n, errors, failures = 200, [], 0
    for seed in range(8):
        generator = torch.Generator().manual_seed(seed)
        inputs = F.normalize(torch.randn(n, 1500, generator=generator))
        data = TensorDataset(inputs, torch.randint(2, (n,), generator=generator))
        model = nn.Linear(1500, 2, bias=False)
        nn.init.zeros_(model.weight)
        accountant = make_accountant(
            model, data, {"lr": 20, "noise_std": noise, "seed": seed}, delta=0.002, folds=8
        )
        reports = [train(accountant, 1).report() for _ in range(4)]
        failures += min(report.bounds["certificate"].risk for report in reports) < 0.5
        errors.append(reports[-1].train_error)
    assert np.mean(errors) < 0.42
    assert failures == 0


@pytest.mark.slow
def test_a_users_loss_rescales_the_bounds():
    def wrong(outputs, targets):
        return (outputs.argmax(1) != targets).double()

    def bounds(loss):
        return train(make_accountant(data=blobs(400), evaluated_loss=loss), 3).bounds()

    unit = bounds(itgen.EvaluatedLoss(wrong, low=0, high=1))
    wide = bounds(itgen.EvaluatedLoss(lambda o, y: 4 * wrong(o, y) - 1, low=-1, high=3))
    light = bounds(itgen.EvaluatedLoss(wrong, sub_gaussian=1.5))
    assert wide["folds"].gap == pytest.approx(4 * unit["folds"].gap)
    assert wide["certificate"].risk == pytest.approx(4 * unit["certificate"].risk - 1)
    assert light["folds"].gap == pytest.approx(3 * unit["folds"].gap)
    assert "certificate" not in light
    with pytest.raises(InputError, match=r"not in \[0, 0.5\]"):
        bounds(itgen.EvaluatedLoss(wrong, low=0, high=0.5))
    with pytest.raises(InputError, match="one value for each"):
        bounds(itgen.EvaluatedLoss(F.cross_entropy, low=0, high=9))


@pytest.mark.parametrize("negative", [0, -1])
def test_one_logit_is_scored_by_its_sign_without_broadcasting(negative):
    inputs, labels = blobs(classes=2).tensors
    data = TensorDataset(inputs, torch.where(labels == 1, 1.0, negative))
    accountant = make_accountant(model := nn.Linear(4, 1).double(), data, loss_fn=F.mse_loss)
    outputs = model(inputs)[:, 0]
    loss = accountant.backward(next(accountant.batches(1)))
    assert loss.item() == pytest.approx((outputs - data.tensors[1]).square().mean().item())
    assert accountant.evaluate() == ((outputs > 0) != labels).double().mean().item()


BCE = F.binary_cross_entropy_with_logits


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss_fn", "distance"),
    [
        (lambda o, t: BCE(o.squeeze(-1), t), lambda p, t: (p[:, 0] - t).abs()),
        (lambda o, t: BCE(o.squeeze(), t), lambda p, t: (p.squeeze() - t).abs()),
        (lambda o, t: BCE(o.view(-1), t), lambda p, t: (p - t).abs().mean(1)),
        (lambda o, t: BCE(o, t.unsqueeze(1)), lambda p, t: (p - t.unsqueeze(1)).abs().mean(1)),
        (BCE, lambda p, t: np.abs(p.numpy()[:, 0] - t.numpy())),
    ],
)
def test_losses_may_match_the_shapes_themselves_or_not(loss_fn, distance):
    inputs, labels = blobs(classes=2).tensors
    model, data = nn.Linear(4, 1).double(), TensorDataset(inputs, labels.double())
    evaluated = itgen.EvaluatedLoss(lambda o, t: distance(o.sigmoid(), t), low=0, high=1)
    accountant = make_accountant(model, data, loss_fn=loss_fn, evaluated_loss=evaluated)
    outputs = model(inputs)[:, 0]
    loss = accountant.backward(next(accountant.batches(1)))
    assert loss.item() == pytest.approx(BCE(outputs, labels.double()).item())
    assert accountant.evaluate() == pytest.approx((outputs.sigmoid() - labels).abs().mean().item())


def test_unavailable_bounds_say_why_and_are_not_printed():
    report = train(make_accountant(sampling="shuffle", batch_size=10), 2).report()
    assert "Poisson or full" in report.unavailable["subsampled_measured"]
    assert "clip_norm" in report.unavailable["per_example"]
    assert not any(line.startswith("per_example") for line in str(report).splitlines())
    assert not set(report.bounds) & set(report.unavailable)


@pytest.mark.slow
def test_buffering_for_an_accelerator_changes_nothing(monkeypatch):
    options = {"sampling": "poisson", "batch_size": 9, "clip_norm": 1}
    stepwise = make_accountant(planned_steps=60, **options)
    for _ in range(60):
        immediate = train(stepwise, 1).report()
    monkeypatch.setattr(release_module, "reads_are_free", lambda device: False)
    buffered = train(make_accountant(**options), 60)
    assert len(buffered.optimizer.release.recorder.pending) == 10
    assert buffered.report() == immediate

    data = blobs()
    data.tensors[0][40] = math.nan
    spoiled = train(make_accountant(data=data), 2)
    with pytest.raises(InputError, match="step 1, the gradient is not finite"):
        spoiled.report()
    assert not spoiled.bounds()


def test_tiny_increments_still_add_up():
    setup = Setup(n=10, sampling="full", batch_size=10, clip_norm=1.0, folds=2)
    plan = Plan(setup=setup, parameters=10**9, seed=0, lr=[1e-5] * 3, noise_std=[1.0] * 3)
    assert plan.curves("information")["pensia"][-1] == pytest.approx(1.5e-10, rel=1e-9, abs=0)


class Probability(nn.Linear):
    def forward(self, x):
        return super().forward(x).sigmoid().squeeze()


@pytest.mark.slow
@pytest.mark.parametrize("loss_fn", [nn.BCELoss(), lambda p, y: (p - y).square().mean()])
def test_a_probability_is_read_at_one_half(loss_fn):
    inputs, labels = blobs(classes=2).tensors
    model, data = Probability(4, 1).double(), TensorDataset(inputs, labels.double())
    report = train(make_accountant(model, data, loss_fn=loss_fn, clip_norm=1), 30).report()
    assert report.train_error == ((model(inputs) > 0.5) != labels).double().mean().item() < 0.25
    assert "above 0.5" in report.notes[1]


def test_a_report_says_when_its_risks_are_about_augmented_examples():
    class Augmented(TensorDataset):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x + torch.randn_like(x), y

    with pytest.warns(UserWarning, match="random variants"):
        report = make_accountant(data=Augmented(*blobs().tensors)).report()
    assert "random variants" in report.warnings[0]


def test_augmenting_in_a_training_layer_certifies_the_plain_rows():
    model = mlp(Apply(lambda x: x + torch.randn_like(x), only_training=True))
    report = train(make_accountant(model, clip_norm=1), 2).report()
    inputs, labels = blobs().tensors
    assert not report.warnings
    assert report.train_error == (model.eval()(inputs).argmax(1) != labels).double().mean().item()


def test_a_declared_bound_pays_for_poisson_batches_that_run_over():
    sgld = {"gradient_bound": 20, "lr": 0.01, "noise_std": 0.1}
    accountant = train(make_accountant(sgld=sgld, sampling="poisson", batch_size=3), 5)
    sizes = stats.binom(60, 3 / 60)
    mean_square = 20**2 * sizes.moment(2) / 3**2
    expected = 5 * 51 / 2 * math.log1p(0.01 * mean_square / 51)
    assert accountant.bounds()["pensia"].information == pytest.approx(expected)


def test_the_clipped_share_counts_the_examples_above_the_limit():
    norms = looped_gradients(mlp(), *blobs().tensors).norm(dim=1).sort().values
    accountant = train(make_accountant(clip_norm=norms[44:46].mean().item()), 1)
    assert accountant.optimizer.state_dict()["ledger"]["columns"]["clipped_share"].item() == 15 / 60
