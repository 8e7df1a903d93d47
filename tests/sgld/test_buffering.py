"""Work that is done for many steps at once must be the work of each step alone."""

import copy
import functools
import itertools
import sys

import numpy as np
import pytest
import torch
from torch import nn

import itgen
from itgen.core.checksums import all_modules
from itgen.core.samplers import Sampler
from itgen.sgld.ahead import STRETCH
from itgen.sgld.audit import recorder
from tests.helpers import flat, make_accountant, mlp, train


@pytest.mark.slow
@pytest.mark.parametrize("sampling", ["shuffle", "uniform", "poisson"])
def test_each_step_gets_its_own_batch(sampling):
    accountant = make_accountant(sampling=sampling, batch_size=9)
    sampler = Sampler(sampling, n=60, batch_size=9, seed=0)
    for batch in accountant.batches(steps=2 * STRETCH + 2):
        np.testing.assert_array_equal(batch.indices, sampler.indices(batch.step))
        accountant.backward(batch)
        accountant.optimizer.step()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_no_noise_is_used_twice(dtype):
    weights = torch.zeros(8, dtype=dtype, requires_grad=True)
    optimizer, noises = itgen.SGLD([weights], lr=1, noise_std=1, seed=0), []
    for _ in range(2 * STRETCH + 2):
        weights.data.zero_()
        optimizer.step()
        noises += weights.tolist()
    assert len(set(noises)) == len(noises)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
def test_a_loaded_state_replaces_what_was_drawn_ahead(seed):
    options = {"sampling": "poisson", "batch_size": 9, "clip_norm": 1}
    original = train(make_accountant(**options), 3)
    weights, state = copy.deepcopy(original.model.state_dict()), original.optimizer.state_dict()
    used = train(make_accountant(sgld={"seed": seed}, **options), 2 if seed else 7)
    used.model.load_state_dict(weights)
    used.optimizer.load_state_dict(state)
    assert train(used, 9).report() == train(original, 9).report()
    assert torch.equal(flat(used.model.parameters()), flat(original.model.parameters()))


def test_few_large_batches_wait_for_their_rows(monkeypatch):
    monkeypatch.setattr(recorder, "_MOST_EXAMPLES_HELD", 150)
    accountant = make_accountant()
    waiting = [len(train(accountant, 1).optimizer.release.recorder.pending) for _ in range(6)]
    assert waiting == [1, 2, 0, 1, 2, 0]


def interrupted(action, *, at_line):
    """Whether `action` got as far as that line of the accounting, where it meets a Ctrl-C."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == at_line:
            raise KeyboardInterrupt
        name = frame.f_globals["__name__"].rpartition(".")[2]
        return (
            trace if name in ("recorder", "ledger", "information", "optimizer", "release") else None
        )

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        with torch.enable_grad():  # A `with` that is interrupted as it closes restores nothing.
            action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


def restarter(**options):
    """Takes one accountant back to its start, which spares the checks of a new one."""
    accountant = make_accountant(sgld={"independent_start": True}, **options)
    weights, state = copy.deepcopy(accountant.model.state_dict()), accountant.optimizer.state_dict()

    def fresh():
        accountant.model.load_state_dict(weights)
        accountant.optimizer.load_state_dict(state)
        return accountant

    return fresh


@pytest.mark.slow
def test_ctrl_c_at_any_line_of_a_report_loses_no_step():
    fresh = restarter(sampling="poisson", batch_size=30, clip_norm=1)

    def waiting():
        return train(fresh(), 2).optimizer

    expected = waiting().bounds(n=60)
    for line in itertools.count():
        optimizer = waiting()
        if not interrupted(functools.partial(optimizer.report, n=60), at_line=line):
            break
        assert optimizer.steps == 2
        for name, bound in optimizer.bounds(n=60).items():
            assert bound.information == expected[name].information
            assert bound.gap >= expected[name].gap
    assert line > 100


@pytest.mark.slow
def test_ctrl_c_at_any_line_of_a_step_leaves_it_counted_or_not_applied():
    fresh = restarter()
    for line in itertools.count():
        accountant = train(fresh(), 1)
        before = flat(accountant.model.parameters())
        accountant.backward(next(accountant.batches(1)))
        if not interrupted(accountant.optimizer.step, at_line=line):
            break
        moved = not torch.equal(before, flat(accountant.model.parameters()))
        assert accountant.report(evaluate=False).steps >= 1 + moved
        # The certificate's sums are whole too, or it would change its form in mid-run.
        assert accountant.optimizer.release.settle().total("folds") is not None
    assert line > 50


def test_the_returned_loss_is_the_callers_own():
    accountant = make_accountant()
    loss = accountant.backward(next(accountant.batches(1)))
    accountant.optimizer.step()
    recorded = loss.item()
    loss *= 60
    assert accountant.optimizer.state_dict()["ledger"]["columns"]["loss"].tolist() == [recorded]


def test_modules_come_in_torchs_order():
    shared = mlp()
    model = nn.Sequential(nn.Sequential(nn.ReLU(), shared), shared, nn.ModuleList([mlp(shared)]))
    model.register_module("absent", None)
    assert all_modules(model) == list(model.modules())
