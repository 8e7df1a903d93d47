"""Outside rows steer the steps, and the bounds still read the very release that was applied."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Subset, TensorDataset

import itgen
from itgen.core.samplers import deal_folds
from itgen.errors import InputError
from itgen.sgld.audit.ledger import FOLD_SUMS
from itgen.sgld.gradients.layers import Dense, Outer
from itgen.sgld.outside.kronecker import Whitening, sketches

KEYS = ("kronecker_left", "kronecker_right", "kronecker_scale")


def rows(count, seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 1, 4, 4, generator=generator, dtype=torch.float64) + 1
    return TensorDataset(x, torch.randint(3, (count,), generator=generator))


def build(precondition="kfac", train=None, outside=None, **options):
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 2, 3), nn.Tanh(), nn.Flatten(), nn.Linear(8, 3)
    model = nn.Sequential(*layers).double()
    optimizer = itgen.SGLD(model.parameters(), lr=0.3, noise_std=0.05, weight_decay=0.1, seed=1)
    accountant = itgen.Accountant(
        model,
        optimizer,
        train or rows(24, 0),
        loss_fn=F.cross_entropy,
        clip_norm=0.7,
        folds=4,
        outside_set=outside or rows(40, 1),
        precondition=precondition,
        **options,
    )
    return model, optimizer, accountant


def advance(accountant, steps):
    for batch in accountant.batches(steps):
        accountant.backward(batch)
        accountant.optimizer.step()


def as_matrix(model, optimizer):
    """A over all parameters, as one block-diagonal matrix of Kronecker products."""
    blocks = []
    for p in model.parameters():
        if KEYS[0] not in optimizer.state[p]:
            blocks.append(torch.eye(p.numel()).double())
            continue
        left, right, scale = (optimizer.state[p][key] for key in KEYS)
        sides = [torch.eye(len(v)).double() - v @ v.T for v in (left, right)]
        blocks.append(scale * torch.kron(*sides))
    return torch.block_diag(*blocks)


def clipped(model, dataset, matrix):
    grads = []
    for x, y in dataset:
        parts = torch.autograd.grad(F.cross_entropy(model(x[None]), y[None]), [*model.parameters()])
        grads.append(matrix @ torch.cat([part.ravel() for part in parts]))
    grads = torch.stack(grads)
    return grads * (0.7 / grads.norm(dim=1, keepdim=True)).clamp(max=1)


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().clone()


@pytest.mark.parametrize("precondition", ["none", "kfac"])
def test_the_ledger_holds_the_release_that_the_weights_show(precondition):
    model, optimizer, accountant = build(precondition)
    before = copy.deepcopy(model)
    advance(accountant, 1)
    matrix = as_matrix(model, optimizer)
    assert torch.equal(matrix, torch.eye(len(matrix))) == (precondition == "none")

    own, free = clipped(before, rows(24, 0), matrix), clipped(before, rows(40, 1), matrix)
    step = flat(model) - flat(before) + 0.3 * 0.1 * flat(before)
    released = (torch.linalg.solve(matrix.T, step) + 0.3 * free.sum(0) / 24) / 0.05
    folds = torch.from_numpy(deal_folds(24, 4, seed=1))
    parts = torch.zeros(4, len(matrix)).double().index_add_(0, folds, -0.3 * own / 24 / 0.05)
    noise, centred = released - parts.sum(0), parts - parts.mean(0)

    sums = optimizer.release.settle().total(FOLD_SUMS)
    expected = torch.vstack([centred @ centred.T, centred @ noise])
    np.testing.assert_allclose(sums, expected, atol=1e-4)
    assert "certificate" in accountant.bounds()


def test_a_resumed_run_goes_on_with_the_same_factors():
    model, optimizer, accountant = build(planned_steps=7)
    advance(accountant, 3)
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    advance(accountant, 4)
    again, optimizer, resumed = build(planned_steps=7)
    again.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    advance(resumed, 4)
    assert torch.equal(flat(again), flat(model))
    assert resumed.bounds() == accountant.bounds()


def test_the_factors_never_read_the_training_rows():
    found = []
    for seed in (0, 5):
        model, optimizer, accountant = build(train=rows(24, seed))
        advance(accountant, 1)
        found.append(as_matrix(model, optimizer))
    assert torch.equal(*found)


@pytest.mark.parametrize("written_out", [False, True])
def test_whitening_has_the_damped_inverse_roots_and_keeps_the_norm(written_out):
    torch.manual_seed(0)
    spreads = torch.tensor([3.0, 1.0, 0.3]), torch.tensor([5.0, 1.0, 1.0, 0.2])
    grads, inputs = (torch.randn(20_000, 1, len(s)) * s for s in spreads)
    weight, gradient = torch.zeros(3, 4), Outer(inputs, grads)
    if written_out:
        gradient = Dense(gradient.written_out(slice(None), weight))
    whitening = Whitening.fit(*sketches(gradient, weight, torch.ones(20_000)))
    for v, s in zip((whitening.left, whitening.right), spreads, strict=True):
        expected = (s**2 / (s**2).mean() + 1).rsqrt().diag()
        np.testing.assert_allclose(torch.eye(len(s)) - v @ v.T, expected, atol=0.02)
    after = whitening.of_examples(gradient, weight).norms().square().mean()
    assert 0.9 < after / gradient.norms().square().mean() < 1.1


def test_outside_rows_that_are_training_rows_are_refused():
    whole = rows(60, 0)
    with pytest.raises(InputError, match="30 rows of outside_set are rows of train_set"):
        build(train=Subset(whole, range(30)), outside=whole)
    with pytest.warns(UserWarning, match="outside_set"):
        build(outside=rows(24, 0))
    inputs, targets = rows(24, 0).tensors
    with pytest.warns(UserWarning, match="outside_set"):
        build(outside=TensorDataset(inputs.float(), targets))


def test_a_group_may_not_be_on_both_sides():
    groups = [f"p{k // 2}" for k in range(24)]
    with pytest.raises(InputError, match="both groups and outside_groups"):
        build(groups=groups)
    with pytest.raises(InputError, match="such as 'p11'"):
        build(groups=groups, outside_groups=[f"p{11 + k // 2}" for k in range(40)])


def test_preconditioning_needs_outside_rows_and_no_declared_bound():
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 3)).double()
    for bound, outside, cause in ((None, None, "outside_set"), (1.0, rows(9, 1), "gradient_bound")):
        optimizer = itgen.SGLD(model.parameters(), lr=0.1, noise_std=0.1, gradient_bound=bound)
        with pytest.raises(InputError, match=cause):
            itgen.Accountant(
                model,
                optimizer,
                rows(9, 0),
                loss_fn=F.cross_entropy,
                outside_set=outside,
                precondition="kfac",
            )
