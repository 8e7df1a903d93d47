"""Rows, weights and arithmetic in other dtypes than that of the trained weights."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import itgen
from itgen import Certifier, InputError
from itgen.sgld.certifier.guards.autocast import Autocast
from tests.certifier.problems import make, train

X = torch.randn(200, 3, generator=torch.Generator().manual_seed(0))
STAMPS = 1.7e9 + 20 * X[:, 0].double()


def losses(model, batch):
    return ((1.7e9 + model(batch[0])[:, 0] - batch[1]).abs() > 10).float()


def certified(inputs):
    model, loader = nn.Linear(3, 1), DataLoader(TensorDataset(inputs, STAMPS), 50)
    certifier = Certifier(
        model, torch.optim.Adam(model.parameters()), loader, steps=1, losses=losses
    )
    for x, _ in certifier.batches():
        model(x.float()).square().mean().backward()
        certifier.step()
    return certifier


def test_the_function_gets_the_batch_in_its_own_dtypes():
    certifier = certified(X)
    expected = losses(certifier.predictor(), (X, STAMPS)).mean().item()
    assert expected > 0.5
    assert (report := certifier.report()).train_error == pytest.approx(expected, abs=0.03)
    assert report.bounds["certificate"].risk > expected


def test_where_it_needs_a_cast_the_rounding_is_refused():
    with pytest.raises(InputError, match="would round the targets"):
        certified(X.double()).report()


class Quantized(nn.Module):
    """Its frozen weight comes first, and its inputs lie too close together for that dtype."""

    def __init__(self, dtype):
        super().__init__()
        self.frozen = nn.Parameter(torch.eye(3).to(dtype), requires_grad=False)
        self.head = nn.Linear(3, 2)

    def forward(self, x):
        return self.head((x.float() - 100) @ self.frozen.float())


class Overflowing(nn.Linear):
    def forward(self, x):
        return super().forward((x / x.square().mean(1, keepdim=True).sqrt()).float())


@pytest.mark.parametrize(
    ("build", "rows"),
    [
        (lambda: Quantized(torch.int8), 100 + X / 4),
        (lambda: Quantized(torch.bfloat16), 100 + X / 4),
        (lambda: Overflowing(3, 2), (400 * X).half()),
    ],
)
def test_the_error_is_that_of_the_users_own_call(build, rows):
    labels = (X[:, 0] > 0).long()
    data = TensorDataset(rows, labels)

    def error(predictor):
        return pytest.approx((predictor(rows).argmax(1) != labels).double().mean().item())

    torch.manual_seed(0)
    model, _, certifier = make(build(), data)
    assert train(model, certifier).report().train_error == error(certifier.predictor())
    assert itgen.certify_held_out(model, rows, labels).error == error(model)
    model = build()
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = itgen.SGLD(trained, lr=5, noise_std=0.01, seed=0)
    accountant = itgen.Accountant(model, optimizer, data, loss_fn=F.cross_entropy)
    for batch in accountant.batches(3):
        accountant.backward(batch)
        optimizer.step()
    assert accountant.report().train_error == error(accountant.predictor())


class Shifted(nn.Linear):
    def __init__(self, shift):
        super().__init__(3, 2)
        self.shift = shift

    def forward(self, x):
        return super().forward(F.linear(x, torch.eye(3)) - self.shift)


@pytest.mark.parametrize(("shift", "autocast"), [(1000, True), (0, True), (1000, False)])
def test_autocast_is_noted_and_is_warned_of_where_it_costs(shift, autocast, recwarn):
    torch.manual_seed(0)
    model, _, certifier = make(Shifted(shift), TensorDataset(X + shift, (X[:, 0] > 0).long()))
    model.weight.data = torch.tensor([[-1.0, 0, 0], [1, 0, 0]])
    for x, y in certifier.batches():
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = F.cross_entropy(model(x), y)
        loss.backward()
        certifier.step()
    report = certifier.report()
    assert any("autocast to bfloat16" in note for note in report.notes) == autocast
    assert ["under autocast" in text for text in report.warnings] == [True] * (shift and autocast)
    assert not model._forward_pre_hooks


class Inner(nn.Linear):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return super().forward(x).float()


@pytest.mark.filterwarnings("ignore:1 of the 2")
def test_an_accountant_clips_exactly_in_a_model_with_its_own_autocast():
    model, row = Inner(3, 2), TensorDataset(10 * X[[0, 0]], torch.tensor([0, 0]))
    model.weight.data.zero_()
    optimizer = itgen.SGLD(model.parameters(), lr=1, noise_std=1, seed=0)
    accountant = itgen.Accountant(model, optimizer, row, loss_fn=F.cross_entropy, clip_norm=0.1)
    accountant.backward(next(iter(accountant.batches(1))))
    assert 0.0999 < torch.cat([p.grad.flatten() for p in model.parameters()]).norm() <= 0.1


def test_an_outer_autocast_does_not_lend_its_cached_weights_to_an_inner_one():
    torch.manual_seed(0)
    model, _, certifier = make(Inner(3, 2), TensorDataset(X, labels := (X[:, 0] > 0).long()))
    with torch.autocast("cpu", torch.bfloat16):
        report = train(model, certifier).report()
    errors = certifier.predictor()(X).argmax(1) != labels
    assert report.train_error == pytest.approx(errors.double().mean().item())


@pytest.mark.parametrize(
    ("worse", "rows", "warned"),
    [(8, 100, False), (10, 100, True), (40, 10_000, False), (60, 10_000, True)],
)
def test_autocast_must_cost_three_standard_errors_and_half_a_percent(worse, rows, warned):
    (autocast := Autocast(nn.Linear(1, 1))).dtype = torch.bfloat16

    def losses():
        return (torch.arange(rows) < worse * torch.is_autocast_enabled("cpu")).double().numpy()

    assert bool(autocast.warnings(losses)) == warned
