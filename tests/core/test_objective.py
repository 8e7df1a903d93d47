"""The gradient is that of the user's ordinary loop, or the report says what differs."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

from itgen import InputError
from itgen.errors import ItgenWarning
from tests.helpers import Apply, blobs, flat, make_accountant, mlp, train

WEIGHT = torch.tensor([1.0, 7.0, 2.0]).double()


def gradient(accountant):
    accountant.backward(next(accountant.batches(1)))
    return flat(p.grad for p in accountant.model.parameters())


def ordinary(loss, model):
    return flat(torch.autograd.grad(loss, list(model.parameters())))


@pytest.mark.parametrize(
    "loss_fn",
    [
        nn.CrossEntropyLoss(WEIGHT),
        lambda o, t: F.cross_entropy(o, t, WEIGHT),
        lambda o, t: nn.NLLLoss(WEIGHT)(o.log_softmax(1), t),
    ],
)
def test_class_weights_count_however_they_are_written(loss_fn):
    accountant, (inputs, targets) = make_accountant(loss_fn=loss_fn), blobs().tensors
    expected = ordinary(loss_fn(accountant.model(inputs), targets), accountant.model)
    torch.testing.assert_close(gradient(accountant), expected * WEIGHT[targets].mean())
    report = accountant.report()
    assert not report.warnings
    assert any("mean weight" in note for note in report.notes)


def test_clipping_that_undoes_class_weights_is_named():
    with pytest.warns(ItgenWarning, match="class weights above 1.*largest weight, 7"):
        train(make_accountant(loss_fn=lambda o, t: F.cross_entropy(o, t, WEIGHT), clip_norm=1), 1)
    for weight, clip in ((WEIGHT / 7, 1), (WEIGHT, 1e6)):
        accountant = make_accountant(loss_fn=nn.CrossEntropyLoss(weight), clip_norm=clip)
        assert not accountant.report().warnings


def tagging(lengths):
    torch.manual_seed(0)
    targets = torch.randint(3, (len(lengths), 6))
    targets[torch.arange(6) >= torch.tensor(lengths)[:, None]] = -100
    return nn.Conv1d(4, 3, 1).double(), torch.randn(len(lengths), 4, 6).double(), targets


@pytest.mark.filterwarnings("error::itgen.errors.ItgenWarning")
@pytest.mark.parametrize(
    ("loss_fn", "lengths", "factor"),
    [
        (F.cross_entropy, [2] * 8, 1),
        (nn.CrossEntropyLoss(), [2] * 7 + [0], 7 / 8),
        (lambda o, t: F.cross_entropy(o.mT.flatten(0, 1), t.flatten()), [2] * 7 + [0], 7 / 8),
        (functools.partial(F.cross_entropy, reduction="sum"), [1, 6, 3, 2] * 2, 1 / 8),
    ],
)
def test_ignored_positions_are_left_out_of_the_mean(loss_fn, lengths, factor):
    model, inputs, targets = tagging(lengths)
    accountant = make_accountant(model, TensorDataset(inputs, targets), loss_fn=loss_fn)
    expected = ordinary(loss_fn(model(inputs), targets), model)
    torch.testing.assert_close(gradient(accountant), factor * expected)


def test_a_mean_over_tokens_of_unequal_rows_is_said_to_differ():
    model, inputs, targets = tagging([1, 6, 3, 2] * 2)
    with pytest.warns(ItgenWarning, match="reduction='sum'"):
        train(make_accountant(model, TensorDataset(inputs, targets)), 1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("clip_norm", [None, 1e6])
def test_checkpointing_gives_the_true_gradient_unless_it_is_reentrant(clip_norm):
    def build(reentrant):
        block = mlp()
        model = Apply(
            lambda x: checkpoint(block, x.clone().requires_grad_(), use_reentrant=reentrant)
        )
        model.block = block
        return make_accountant(model, clip_norm=clip_norm)

    torch.testing.assert_close(gradient(build(False)), gradient(make_accountant()))
    with pytest.raises(InputError, match="use_reentrant=False"):
        gradient(build(True))
