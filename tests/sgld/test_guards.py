import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Subset, WeightedRandomSampler

from itgen import InputError
from tests.helpers import blobs, flat, make_accountant, mlp, train


def test_batch_norm_is_fine_frozen_and_refused_in_training_mode():
    model = mlp(nn.BatchNorm1d(6))
    with pytest.raises(InputError, match="batch normalization '1'"):
        make_accountant(model)
    model[1].eval()
    accountant = train(make_accountant(model, clip_norm=1), 2)
    assert "certificate" in accountant.bounds()
    assert (model.training, model[1].training) == (True, False)
    model.train()
    with pytest.raises(InputError, match="batch normalization '1'"):
        train(accountant, 1)
    assert not model[1].running_mean.any()


class Remembering(nn.Module):
    def __init__(self, how, active=True):
        super().__init__()
        self.how, self.active = how, active
        self.register_buffer("mean", torch.zeros(6))

    def forward(self, x):
        if self.active and self.how == "in place":
            self.mean.data.add_(x.detach().mean(0))
        elif self.active:
            self.mean = x.detach().mean(0)
        return x


@pytest.mark.parametrize("how", ["in place", "assigned"])
def test_a_buffer_that_changes_is_refused_and_put_back(how):
    model = mlp(Remembering(how))
    before = flat(model.state_dict().values())
    with pytest.raises(InputError, match=r"'1\.mean' changes"):
        train(make_accountant(model), 1)
    assert torch.equal(flat(model.state_dict().values()), before)


def test_a_buffer_that_changes_later_stops_the_run_and_its_bounds():
    model = mlp(Remembering("in place", active=False))
    accountant = train(make_accountant(model), 2)
    model[1].active = True
    with pytest.raises(InputError, match="step 3, a buffer"):
        train(accountant, 1)
    assert accountant.optimizer.steps == 2
    assert not accountant.bounds()


class Centring(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


def test_mixing_examples_is_seen_behind_a_layer_that_starts_at_zero():
    model = mlp(Centring())
    nn.init.zeros_(model[-1].weight)
    with pytest.raises(InputError, match="depends on the others"):
        train(make_accountant(model), 1)


def test_an_embedding_that_the_batch_rescales_is_refused():
    with pytest.raises(InputError, match="max_norm"):
        make_accountant(nn.Embedding(3, 3, max_norm=1))


@pytest.mark.slow
@pytest.mark.parametrize("edit", ["clip", "scale", "replace", "second backward", "own gradient"])
def test_a_gradient_that_is_not_the_accountants_leaves_only_gradient_norm(edit):
    accountant = train(make_accountant(clip_norm=1), 1)
    model, (inputs, targets) = accountant.model, blobs().tensors
    for batch in accountant.batches(1):
        if edit != "own gradient":
            accountant.backward(batch)
        if edit == "clip":
            nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
        elif edit == "scale":
            model[0].weight.grad.data.mul_(2)
        elif edit == "replace":
            model[0].weight.grad = model[0].weight.grad * 2
        else:
            F.cross_entropy(model(inputs), targets).backward()
        accountant.optimizer.step()
    assert set(train(accountant, 1).bounds()) == {"gradient_norm"}


def test_batch_clipping_leaves_pensia_and_gradient_norm():
    accountant = train(make_accountant(sgld={"max_grad_norm": 0.1}, clip_norm=1), 2)
    assert set(accountant.bounds()) == {"pensia", "gradient_norm"}


@pytest.mark.parametrize("more_steps", [0, 1])
def test_a_second_optimizer_leaves_no_bound(more_steps):
    accountant = train(make_accountant(), 1)
    torch.optim.SGD(accountant.model.parameters(), lr=0.1).step()
    assert "outside the optimizer" in train(accountant, more_steps).report().unavailable["folds"]


def test_a_parameter_that_sgld_does_not_own_must_stay_fixed():
    model = mlp()
    accountant = train(make_accountant(model, sgld={"params": model[0].parameters()}), 1)
    assert accountant.bounds()
    model[2].bias.data += 1
    assert not accountant.bounds()


def test_a_batch_cannot_be_skipped_or_used_twice():
    accountant = make_accountant(sampling="poisson", batch_size=5)
    with pytest.raises(InputError, match="was not called"):
        list(accountant.batches(2))
    batch = next(accountant.batches(1))
    accountant.backward(batch)
    accountant.optimizer.step()
    with pytest.raises(InputError, match="last gave"):
        accountant.backward(batch)
    accountant.optimizer.step()
    assert set(accountant.bounds()) == {"gradient_norm"}


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_clipping_does_not_hide_a_non_finite_example(value):
    data = blobs()
    data.tensors[0][33, 0] = value
    accountant = make_accountant(data=data, clip_norm=1)
    with pytest.raises(InputError, match="not finite"):
        train(accountant, 1)
    assert torch.equal(flat(accountant.model.parameters()), flat(mlp().parameters()))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"data": DataLoader(blobs(), sampler=WeightedRandomSampler([1] * 60, 9))}, "not a loader"),
        ({"data": Subset(blobs(), [0, 1, 1])}, "repeats an index"),
        ({"data": [1, 2, 3]}, "pair"),
        ({"sampling": "uniform", "batch_size": 61}, "larger than the 60"),
        ({"folds": 61}, "folds"),
        ({"clip_norm": 0}, "clip_norm"),
        ({"delta": 1}, "delta"),
    ],
)
def test_bad_arguments_are_named(options, cause):
    with pytest.raises(InputError, match=cause):
        make_accountant(**options)


def test_a_ledger_is_refused_on_other_data():
    state = train(make_accountant(), 1).optimizer.state_dict()
    with pytest.raises(InputError, match="other data"):
        make_accountant(data=blobs(seed=1)).optimizer.load_state_dict(state)


class RunningMean(nn.Module):
    mean = 0.0

    def forward(self, x):
        if self.training:
            self.mean = x.detach().mean(0)
        return x if self.training else x - self.mean


def test_statistics_in_a_plain_attribute_are_refused():
    with pytest.raises(InputError, match="remembers"):
        train(make_accountant(mlp(RunningMean())), 1)


def test_a_lazy_layer_is_refused_with_its_fix():
    with pytest.raises(InputError, match="call the model once"):
        make_accountant(nn.LazyLinear(3))
