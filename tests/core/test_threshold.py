"""A single output is read as its user reads it, or there is a warning."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import itgen


class Head(nn.Linear):
    def __init__(self, width, finish):
        torch.manual_seed(0)
        super().__init__(3, width)
        self.finish = finish

    def forward(self, x):
        return self.finish(super().forward(x))


def rows(shift=0.0):
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(400, 3, generator=generator)
    chances = (2 * inputs[:, 0] + shift).sigmoid()
    return inputs, torch.bernoulli(chances, generator=generator)


def first(h):
    return h[:, 0]


def by_accountant(model, loss_fn, data, **options):
    optimizer = itgen.SGLD(model.parameters(), lr=0.5, noise_std=0.002, seed=0)
    accountant = itgen.Accountant(
        model, optimizer, TensorDataset(*data), loss_fn=loss_fn, **options
    )
    for batch in accountant.batches(steps=12):
        accountant.backward(batch)
        optimizer.step()
    return accountant.report(), accountant.predictor()


def by_certifier(model, loss_fn, data):
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    loader = DataLoader(TensorDataset(*data), 50)
    certifier = itgen.Certifier(model, optimizer, loader, steps=12, seed=0, folds=2)
    for inputs, labels in certifier.batches():
        loss_fn(model(inputs), labels).backward()
        certifier.step()
    return certifier.report(), certifier.predictor()


def noisy_or(h):
    return 1 - (1 - h.sigmoid()).prod(1)


@pytest.mark.parametrize(
    ("train", "width", "finish", "loss_fn", "threshold"),
    [
        (by_accountant, 1, first, lambda o, y: F.binary_cross_entropy(o.sigmoid(), y), 0),
        (by_accountant, 1, first, lambda o, y: F.binary_cross_entropy((o.tanh() + 1) / 2, y), 0),
        (by_accountant, 1, first, lambda o, y: F.binary_cross_entropy(o.clamp(0.1, 0.9), y), 0.5),
        (by_accountant, 1, first, lambda o, y: (1 - o * (2 * y - 1)).relu().mean(), 0),
        (by_accountant, 16, lambda h: h.sigmoid().amax(1), F.mse_loss, 0.5),
        (by_certifier, 16, lambda h: h.sigmoid().amax(1), F.binary_cross_entropy, 0.5),
        (by_certifier, 8, noisy_or, F.binary_cross_entropy, 0.5),
        (by_certifier, 1, first, F.binary_cross_entropy_with_logits, 0),
    ],
)
def test_the_threshold_is_the_users_own(train, width, finish, loss_fn, threshold):
    inputs, labels = data = rows(-1)
    report, predictor = train(Head(width, finish), loss_fn, data)
    assert report.train_error == ((predictor(inputs) > threshold) != labels).double().mean().item()
    assert any(note.endswith(f"above {threshold}.") for note in report.notes)
    assert not report.warnings


@pytest.mark.parametrize(
    ("train", "finish", "loss_fn", "cause"),
    [
        (by_accountant, first, F.mse_loss, "the labels 0 and 1"),
        (by_certifier, first, F.mse_loss, "like probabilities"),
        (by_certifier, lambda h: F.logsigmoid(h[:, 0]), lambda o, y: -(o * y).mean(), "its sign"),
        (by_accountant, lambda h: h[:, 0].sigmoid(), F.binary_cross_entropy_with_logits, "a logit"),
    ],
)
def test_a_doubtful_threshold_gets_a_warning(train, finish, loss_fn, cause):
    with pytest.warns(UserWarning, match=f"{cause}.*ANOTHER PREDICTOR"):
        report, _ = train(Head(1, finish), loss_fn, rows())
    assert any(cause in text for text in report.warnings)


def test_recall_beside_a_loss_of_ones_own_gets_that_warning_too():
    squared = itgen.EvaluatedLoss(lambda o, y: (o - y).square().clamp(max=1), low=0, high=1)
    with pytest.warns(UserWarning, match="ANOTHER PREDICTOR"):
        by_accountant(Head(1, first), F.mse_loss, rows(), evaluated_loss=squared, claims=["recall"])


def test_held_out_log_probabilities_get_a_warning():
    with pytest.warns(UserWarning, match="its sign"):
        itgen.certify_held_out(nn.Sequential(nn.Linear(3, 1), nn.LogSigmoid()), *rows())


def test_a_loss_that_squeezes_its_outputs_is_no_other_objective():
    def loss_fn(outputs, labels):
        return F.mse_loss(outputs[:, 0].sigmoid(), labels)

    with warnings.catch_warnings(action="error"):
        report, _ = by_accountant(Head(1, nn.Identity()), loss_fn, rows())
    assert not report.warnings


def test_a_function_around_batch_norm_in_training_mode_is_refused():
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
    with pytest.raises(itgen.InputError, match=r"call eval\(\)"):
        itgen.certify_held_out(lambda x: model(x).argmax(1), *rows())
