import copy
import io
import math
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import optimize, special, stats

from itgen.data import Rows
from itgen.errors import InputError
from itgen.pacbayes import Learner, SignNetwork, evaluate
from itgen.theory import kl_inverse
from itgen.theory.pacbayes import seeger_bound

KINDS = {
    "linear": {},
    "quadrature": {"hidden": [15], "weight_scale": 1},
    "tree": {"hidden": [3, 2], "posterior": "tree"},
    "shared": {"hidden": [3, 2]},
    "classes": {"hidden": [4], "classes": 3},
}


def blobs(n=200, classes=2, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.integers(classes, size=n)
    return 3 * np.eye(4)[y] + rng.standard_normal((n, 4)), y


def learner_for(kind, **options):
    model = SignNetwork(4, **KINDS[kind])
    return Learner(model, blobs(classes=len(model.classes)), **{"batch_size": 64} | options)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_trains_and_counts_as_its_original_does(duplicate):
    original = learner_for("shared", draws=2).fit(3)
    report = duplicate(original).fit(4).report()
    assert (report.steps, original.steps) == (7, 3)
    assert report == original.fit(4).report()


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["catoni", "linear"])
def test_the_linear_learner_reaches_the_minimum_of_its_objective(objective):
    x, y = blobs()
    directions = (2 * y - 1)[:, None] * x / np.linalg.norm(x, axis=1, keepdims=True)

    def value(w):
        error, kl = special.ndtr(-directions @ w).mean(), w @ w / 2
        return (
            seeger_bound(error, kl, n=200, delta=0.05) if objective == "catoni" else error + kl / 50
        )

    best = optimize.minimize(value, np.zeros(4))
    model = SignNetwork(4, bias=False)
    lam = 50 if objective == "linear" else None
    learner = Learner(model, (x, y), objective=objective, lam=lam, lr=0.2, decay_steps=300).fit()
    np.testing.assert_allclose(model.layers[0].mean.detach()[0], best.x, atol=0.02)
    if objective == "catoni":
        assert learner.bounds()["certificate"].risk == pytest.approx(best.fun, abs=1e-4)
        assert learner.record()["batch_bound"][-1] == pytest.approx(best.fun, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_training_gives_a_useful_certificate_that_covers_the_test_error(kind):
    learner = learner_for(kind, lr=0.2, decay_steps=100, draws=300).fit()
    test = evaluate(learner.model, blobs(2000, len(learner.model.classes), seed=1), draws=20)
    bounds = learner.bounds()
    assert test.gibbs < bounds["certificate"].risk < 0.45
    assert bounds["vote"].risk == pytest.approx(2 * bounds["certificate"].risk)
    assert bounds["kl"].gap == pytest.approx(math.sqrt(learner.model.kl().item() / 400))
    assert learner.model.describe() in bounds["certificate"].conditions


@pytest.mark.parametrize("aggregation", ["quadrature", "sampling"])
def test_every_aggregation_follows_the_same_gradient(aggregation):
    gradients = []
    for method in ("enumeration", aggregation):
        learner = learner_for("tree", aggregation=method, samples=2000)
        learner.backward()
        gradients.append(torch.cat([x.mean.grad.flatten() for x in learner.model.layers]))
    assert (gradients[0] - gradients[1]).norm() < 0.03 * gradients[0].norm()


@pytest.mark.parametrize(("warmup_steps", "lam"), [(0, 7), (7, 3.5)])
def test_the_gradient_is_that_of_error_plus_kl_over_lambda(warmup_steps, lam):
    options = {"objective": "linear", "lam": lam, "warmup_steps": warmup_steps}
    learner = learner_for("tree", batch_size=200, **options).fit(3)
    model = learner.model.double()
    learner.backward()
    weight, values = model.layers[0].mean, []
    for shift in (1e-5, -2e-5):
        weight.data[0, 0] += shift
        values.append(evaluate(model, blobs()).gibbs + model.kl().item() / 7)
    assert weight.grad[0, 0].item() == pytest.approx((values[0] - values[1]) / 2e-5, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("hidden", [[], [3], [3, 2]], ids=str)
def test_certificates_cover_on_fair_coin_labels(hidden):
    for seed in range(4):
        rng = np.random.default_rng(seed)
        rows = rng.standard_normal((60, 200)), rng.integers(2, size=60)
        model = SignNetwork(200, hidden, seed=seed)
        report = (
            Learner(model, rows, objective="linear", lam=300, lr=0.3, draws=50).fit(20).report()
        )
        assert seeger_bound(report.train_error, 0, n=60, delta=0.05) < 0.5  # It has memorized.
        assert report.bounds["certificate"].risk >= 0.5


def test_candidates_divide_delta_and_withdraw_the_estimate():
    learner = learner_for("linear", candidates=1000, delta=0.1).fit(20)
    report, kl = learner.report(), learner.model.kl().item()
    epsilon = (kl + math.log(2 * math.sqrt(200) * 1000 / 0.1)) / 200
    assert report.bounds["certificate"].risk == pytest.approx(
        kl_inverse(report.train_error, epsilon)
    )
    assert list(report.unavailable) == ["kl"]
    assert "kl" not in report.bounds


@pytest.mark.parametrize(("quick", "draws"), [(False, 40), (True, 2)])
def test_a_sampled_error_pays_for_its_draws_at_every_step(quick, draws):
    learner = learner_for("classes", draws=40, candidates=3).fit(9)
    report, errors = learner.certify(quick=quick)
    delta = 0.05 / 3
    corrected = kl_inverse(errors.gibbs, math.log(2 * 10 * 11 / (0.1 * delta)) / (200 * draws))
    expected = seeger_bound(corrected, learner.model.kl().item(), n=200, delta=0.9 * delta)
    assert report.bounds["certificate"].risk == pytest.approx(expected)
    assert learner.certify(quick=quick)[0] == report  # Asking again is no second chance.


@pytest.mark.slow
def test_draws_are_independent_across_rows():
    model, rows = (
        SignNetwork(1, [2], classes=3, weight_scale=0.01),
        (np.ones((1024, 1)), [0] * 1024),
    )
    errors = [evaluate(model, rows, draws=1, seed=seed).gibbs for seed in range(200)]
    assert np.var(errors) == pytest.approx(stats.binom.var(1024, 2 / 3) / 1024**2, rel=0.3)


@pytest.mark.parametrize("kind", ["linear", "classes"])
def test_a_class_without_an_output_is_an_error_with_no_gradient(kind):
    model = SignNetwork(4, **KINDS[kind])
    learner = Learner(model, Rows(blobs(9)[0], np.full(9, -1), np.arange(9)), draws=5)
    assert learner.backward() == 1
    assert not any(layer.mean.grad.any() for layer in model.layers)
    assert learner.report().train_error == 1


def test_rows_of_one_class_and_rows_of_zeros_train():
    x = np.vstack([np.zeros((50, 4)), blobs(50)[0]])
    learner = Learner(SignNetwork(4, [2], input_scale=0.1), (x, np.ones(100, bool)), lr=0.3).fit(40)
    assert learner.bounds()["certificate"].risk < 0.2


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["quadrature", "shared", "classes"])
def test_resume_is_bit_identical(kind):
    whole, first = learner_for(kind, draws=9).fit(12), learner_for(kind, draws=9).fit(5)
    torch.save(first.state_dict(), buffer := io.BytesIO())
    second = learner_for(kind, draws=9)
    second.load_state_dict(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))
    assert second.fit(7).report() == whole.report()
    for name, column in whole.record().items():
        np.testing.assert_array_equal(second.record()[name], column)
        np.testing.assert_array_equal(second.record(after=3)[name], column[3:])


def test_a_state_from_other_data_or_settings_is_refused():
    state = learner_for("linear").fit(1).state_dict()
    with pytest.raises(InputError, match="other data"):
        Learner(SignNetwork(4), blobs(seed=1), batch_size=64).load_state_dict(state)
    with pytest.raises(InputError, match="seed=0, not 1"):
        learner_for("linear", seed=1).load_state_dict(state)


def test_a_step_reads_nothing_back_from_the_device(monkeypatch):
    learners = [learner_for(kind).fit(1) for kind in KINDS]
    for name in ("item", "tolist", "cpu", "numpy", "__float__", "__bool__", "__int__"):
        monkeypatch.setattr(torch.Tensor, name, lambda *_, name=name: pytest.fail(name))
    errors = [learner.backward() for learner in learners]
    monkeypatch.undo()
    assert all(0 < error < 1 for error in errors)


def test_weights_that_are_not_finite_get_no_certificate():
    learner = learner_for("linear")
    learner.model.layers[0].mean.data[0, 0] = math.nan
    with pytest.raises(InputError, match="not finite"):
        learner.report()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks, and names the loopback interface")
@pytest.mark.long
def test_two_and_three_processes_equal_one(tmp_path):
    script = Path(__file__).with_name("ranks_script.py")
    subprocess.run([sys.executable, script, tmp_path], check=True, timeout=300)
    alone = torch.load(tmp_path / "1-0.pt")
    for size in (2, 3):
        replicas = [torch.load(tmp_path / f"{size}-{rank}.pt") for rank in range(size)]
        torch.testing.assert_close(replicas[0], alone, rtol=1e-9, atol=1e-9)
        for replica in replicas[1:]:
            torch.testing.assert_close(replica, replicas[0], rtol=0, atol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("kind", KINDS)
def test_a_gpu_gives_the_same_certificate(kind):
    risks = []
    for device in ("cpu", "cuda"):
        learner = learner_for(kind, draws=50)
        learner.model.double()
        learner.fit(3).model.to(device)
        risks.append(learner.fit(10).bounds()["certificate"].risk)
    assert risks[1] == pytest.approx(risks[0], abs=1e-6)
