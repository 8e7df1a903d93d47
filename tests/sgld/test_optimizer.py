import copy
import io
import itertools
import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import itgen
from itgen import InputError, schedules
from tests.helpers import blobs, flat, make_accountant, mlp, train


def zeros(*shape, dtype=torch.float64):
    return nn.Parameter(torch.zeros(*shape, dtype=dtype))


def moves(optimizer, parameters, steps, gradient=None):
    result = []
    for _ in range(steps):
        before = flat(parameters)
        for p in parameters:
            p.grad = None if gradient is None else torch.full_like(p, gradient)
        optimizer.step()
        result.append((flat(parameters) - before).numpy())
    return np.array(result)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_noise_is_normal_with_the_given_deviation_whatever_the_rate(dtype):
    weights = [zeros(200_001, dtype=dtype)]
    noise = moves(itgen.SGLD(weights, lr=7.0, noise_std=0.3, seed=0), weights, 1)[0]
    assert noise.std() == pytest.approx(0.3, rel=0.005)
    assert stats.kstest(noise / 0.3, "norm").pvalue > 0.01
    assert np.mean(np.abs(noise) > 0.9) == pytest.approx(2 * stats.norm.sf(3), rel=0.15)


@pytest.mark.parametrize("power", [1, 2])
def test_noise_is_independent_across_tensors_groups_steps_and_seeds(power):
    pieces = []
    for seed in (0, 2**32):
        weights = [zeros(2**15, dtype=torch.float32) for _ in range(5)]
        groups = [{"params": weights[:4]}, {"params": weights[4:]}]
        pieces += list(
            moves(itgen.SGLD(groups, lr=1, noise_std=1, seed=seed), weights, 2).reshape(10, -1)
        )
    correlations = np.corrcoef(np.array(pieces) ** power) - np.eye(20)
    assert np.abs(correlations).max() < 4.5 / math.sqrt(2**15)


def test_noise_leaves_the_global_generator_alone():
    runs = []
    for global_seed in (1, 2):
        state, weights = torch.manual_seed(global_seed).get_state(), [zeros(5)]
        runs.append(moves(itgen.SGLD(weights, lr=1, noise_std=1, seed=0), weights, 2))
        assert torch.equal(state, torch.get_rng_state())
    assert np.array_equal(*runs)


@pytest.mark.parametrize("momentum", [0, 0.6])
def test_stationary_variance_on_a_quadratic(momentum):
    lr, std, curvature, w = 0.2, 0.1, 1.5, zeros(100_000)
    optimizer = itgen.SGLD([w], lr=lr, noise_std=std, momentum=momentum, seed=0)
    for _ in range(50):
        w.grad = curvature * w.detach()
        optimizer.step()
    # The variance of the autoregression w_t = (1 + m − ηh)·w_{t−1} − m·w_{t−2} + σξ.
    pull = lr * curvature
    exact = std**2 * (1 + momentum) / ((1 - momentum) * pull * (2 + 2 * momentum - pull))
    assert w.var().item() == pytest.approx(exact, rel=0.015)


def test_update_follows_the_recursion_with_noise_before_momentum():
    free = [zeros(7)]
    noise = moves(itgen.SGLD(free, lr=0, noise_std=1, seed=3), free, 4)
    p = zeros(7)
    optimizer = itgen.SGLD(
        [p], lr=lambda t: 1 / t, noise_std=schedules.FromLr(), momentum=0.5, weight_decay=0.1,
        average_power=2, seed=3,
    )  # fmt: skip
    moves(optimizer, [p], 4, gradient=2.0)
    w, v, iterates = np.zeros(7), np.zeros(7), []
    for t in range(1, 5):
        v = 0.5 * v - (2 + 0.1 * w) / t + noise[t - 1] / math.sqrt(t)
        iterates.append(w := w + v)
    with optimizer.predictor_weights():
        assert flat([p]).numpy() == pytest.approx(np.average(iterates, 0, [1, 4, 9, 16]))
    assert flat([p]).numpy() == pytest.approx(w)


def test_groups_have_their_own_noise_and_an_inverse_temperature_sets_it():
    weights = [zeros(50_000), zeros(50_000)]
    groups = [{"params": weights[:1]}, {"params": weights[1:], "inverse_temperature": 4}]
    noise = moves(itgen.SGLD(groups, lr=0.5, noise_std=0.1, seed=0), weights, 1).reshape(2, -1)
    assert noise.std(1) == pytest.approx([0.1, 0.5], rel=0.02)


def test_closure_and_torch_scheduler():
    w = nn.Parameter(torch.ones(1, dtype=torch.float64))
    optimizer = itgen.SGLD([w], lr=0.4, noise_std=0.1, gradient_bound=1, seed=0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    def closure():
        optimizer.zero_grad()
        w.sum().backward()
        return 17

    for _ in range(3):
        assert optimizer.step(closure) == 17
        scheduler.step()
    bounds = optimizer.bounds(n=10)
    assert bounds["gradient_norm"].information == pytest.approx((16 + 4 + 1) / 2)
    assert bounds["pensia"].information == pytest.approx(math.log(17 * 5 * 2) / 2)
    assert set(bounds) == {"gradient_norm", "pensia"}


def test_batch_clipping_takes_one_norm_over_all_tensors():
    weights = [zeros(9), zeros(16)]
    optimizer = itgen.SGLD(weights, lr=1, noise_std=1e-9, max_grad_norm=2, seed=0)
    assert np.linalg.norm(moves(optimizer, weights, 1, gradient=3.0)) == pytest.approx(2, rel=1e-5)
    assert optimizer.bounds(n=9)["gradient_norm"].information == pytest.approx(2e18, rel=1e-5)


def test_a_false_declared_bound_withdraws_pensia_for_good():
    weights = [zeros(4)]
    optimizer = itgen.SGLD(weights, lr=1, noise_std=1, gradient_bound=1, seed=0)
    for gradient in (0.1, 3.0, 0.1):
        moves(optimizer, weights, 1, gradient)
    assert "6 at step 2" in optimizer.report(n=9).unavailable["pensia"]


def test_a_step_without_a_rate_is_free_and_one_without_noise_leaves_no_bound():
    weights = [zeros(4)]
    optimizer = itgen.SGLD(weights, lr=lambda t: [0, 1][t - 1], noise_std=0, seed=0)
    moves(optimizer, weights, 1, gradient=1.0)
    assert optimizer.bounds(n=9)["gradient_norm"].information == 0
    moves(optimizer, weights, 1, gradient=1.0)
    assert not optimizer.bounds(n=9)
    assert "no noise" in optimizer.report(n=9).unavailable["gradient_norm"]


@pytest.mark.parametrize(
    "how", ["assignment", "assignment beside a scheduler", "plateau", "plateau beside a scheduler"]
)
def test_a_rate_that_may_react_to_the_data_leaves_no_bound(how):
    weights = [zeros(4)]
    optimizer = itgen.SGLD(weights, lr=1, noise_std=1, seed=0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9) if "beside" in how else None
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    for _ in range(3):
        moves(optimizer, weights, 1, gradient=1.0)
        if "assignment" in how:
            optimizer.param_groups[0]["lr"] /= 2
        else:
            plateau.step(1.0)
        if scheduler:
            scheduler.step()
    assert "may read the data" in optimizer.report(n=9).unavailable["gradient_norm"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"lr": -1}, "lr must"),
        ({"lr": math.nan}, "lr must"),
        ({"noise_std": -1}, "noise_std must"),
        ({"noise_std": lambda t: math.nan}, "noise_std at step 1"),
        ({"noise_std": None}, "exactly one"),
        ({"inverse_temperature": 1}, "exactly one"),
        ({"momentum": 1}, "momentum"),
        ({"seed": 1.5}, "seed"),
    ],
)
def test_bad_settings_are_named(settings, cause):
    with pytest.raises(InputError, match=cause):
        itgen.SGLD([zeros(1)], **{"lr": 1, "noise_std": 1} | settings)


def test_noise_that_rounding_would_lose_is_refused():
    with pytest.raises(InputError, match="float32 or float64"):
        itgen.SGLD([zeros(1, dtype=torch.bfloat16)], lr=1, noise_std=1)
    with pytest.raises(InputError, match="round it away"):
        itgen.SGLD([nn.Parameter(torch.ones(3))], lr=1, noise_std=1e-7).step()


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_non_finite_gradient_is_neither_applied_nor_quietly_skipped(value):
    weights = [zeros(4)]
    optimizer = itgen.SGLD(weights, lr=1, noise_std=1, max_grad_norm=1, seed=0)
    moves(optimizer, weights, 1, gradient=1.0)
    before = flat(weights)
    with pytest.raises(InputError, match="step 2, the gradient is not finite"):
        moves(optimizer, weights, 1, gradient=value)
    assert torch.equal(flat(weights), before)
    assert optimizer.steps == 1
    assert optimizer.bounds(n=9)
    moves(optimizer, weights, 1, gradient=1.0)
    assert not optimizer.bounds(n=9)


def resumable(seed):
    sgld = {"lr": schedules.Polynomial(scale=1), "momentum": 0.5, "average_power": 1, "seed": seed}
    model = mlp(nn.Dropout(0.3), dtype=torch.float32)
    return make_accountant(model, sgld=sgld, sampling="shuffle", batch_size=25, clip_norm=1)


@pytest.mark.slow
def test_resume_is_exact_through_a_weights_only_file():
    whole, first, second = train(resumable(5), 9), resumable(5), resumable(None)
    for batch in itertools.islice(first.batches(steps=9), 4):
        first.backward(batch)
        first.optimizer.step()
    torch.save([first.model.state_dict(), first.optimizer.state_dict()], file := io.BytesIO())
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    second.optimizer.load_state_dict(state)
    second.model.load_state_dict(weights)
    train(second, 5)
    assert torch.equal(flat(second.predictor().parameters()), flat(whole.predictor().parameters()))
    assert second.report() == whole.report()
    assert "certificate" in whole.bounds()


@pytest.mark.slow
def test_a_copy_keeps_the_ledger():
    original = train(resumable(5), 3)
    duplicate = copy.deepcopy(original)
    assert train(duplicate, 3).report() == train(original, 3).report()


@pytest.mark.slow
@pytest.mark.parametrize("route", ["same model", "state_dict", "predictor", "copy", "backbone"])
def test_weights_without_their_ledger_get_no_bound(route):
    earlier = train(make_accountant(), 2)
    model = earlier.predictor().requires_grad_() if route == "predictor" else earlier.model
    if route == "state_dict":
        (model := mlp()).load_state_dict(earlier.model.state_dict())
    if route == "copy":
        model = copy.deepcopy(model)
    options = {}
    if route == "backbone":
        model[0].requires_grad_(False)
        model[2] = nn.Linear(6, 3).double()
        options = {"params": list(model[2].parameters())}
    report = train(make_accountant(model, sgld=options), 2).report()
    assert not report.bounds
    assert "without their ledger" in report.unavailable["certificate"]
    assert train(make_accountant(model, blobs(seed=1), {"independent_start": True}), 1).bounds()


def test_an_independent_start_does_not_replay_the_noise_in_its_weights():
    weights = [zeros(5)]
    first = moves(itgen.SGLD(weights, lr=1, noise_std=1, seed=0), weights, 1)
    again = itgen.SGLD(weights, lr=1, noise_std=1, seed=0, independent_start=True)
    assert not np.allclose(first, moves(again, weights, 1))


def test_a_ledger_without_its_weights_gets_no_bound():
    fresh = make_accountant()
    fresh.optimizer.load_state_dict(train(make_accountant(), 2).optimizer.state_dict())
    assert not fresh.bounds()


@pytest.mark.parametrize(
    ("change", "cause"), [({"clip_norm": 2}, "clip_norm=None"), ({"folds": 3}, "folds=4")]
)
def test_a_ledger_is_refused_under_other_settings(change, cause):
    state = train(make_accountant(), 2).optimizer.state_dict()
    with pytest.raises(InputError, match=cause):
        make_accountant(**change).optimizer.load_state_dict(state)


def test_chained_schedulers_keep_their_bounds_across_a_resume():
    def build():
        accountant, schedulers = make_accountant(), torch.optim.lr_scheduler
        optimizer = accountant.optimizer
        parts = [schedulers.LinearLR(optimizer), schedulers.LambdaLR(optimizer, lambda t: 0.9**t)]
        return accountant, schedulers.SequentialLR(optimizer, parts, [3])

    def go(accountant, scheduler, steps):
        for _ in range(steps):
            train(accountant, 1)
            scheduler.step()
        return accountant, scheduler

    first, second = go(*build(), 2), build()
    second[0].model.load_state_dict(first[0].model.state_dict())
    second[0].optimizer.load_state_dict(first[0].optimizer.state_dict())
    second[1].load_state_dict(first[1].state_dict())
    assert go(*second, 4)[0].bounds() == go(*build(), 6)[0].bounds() != {}


def test_a_layer_may_join_the_optimizer_later():
    model = mlp()
    accountant = train(make_accountant(model, sgld={"params": model[2].parameters()}), 2)
    accountant.optimizer.add_param_group({"params": model[0].parameters()})
    assert "certificate" in train(accountant, 2).bounds()
    assert not torch.equal(model[0].weight, mlp()[0].weight)


class BoldDriver(torch.optim.lr_scheduler.LRScheduler):
    loss = 1.0

    def step(self, loss=None):
        self.loss = loss or self.loss
        super().step()

    def get_lr(self):
        return [self.loss / (1 + self.last_epoch)]


@pytest.mark.parametrize("loss", [None, 0.7, torch.tensor(0.7)])
def test_a_scheduler_of_ones_own_may_not_be_given_the_loss(loss):
    scheduler = BoldDriver((accountant := make_accountant()).optimizer)
    for _ in range(2):
        train(accountant, 1)
        scheduler.step(loss)
    assert bool(accountant.bounds()) == (loss is None)


def test_a_rate_that_is_changed_in_place_is_warned_of():
    accountant = train(make_accountant(sgld={"lr": (rate := torch.tensor(0.1))}), 2)
    assert not accountant.report().warnings
    rate *= 0.5
    with pytest.warns(UserWarning, match="changed in place"):
        assert train(accountant, 1).report().warnings


def test_the_optimizer_too_withholds_expected_gaps_from_a_picked_run():
    accountant = train(make_accountant(candidates=8), 1)
    assert not accountant.optimizer.bounds(n=accountant.report().n)
