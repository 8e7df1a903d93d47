"""Rows, weights and starts that change behind the accountant's back."""

import copy
import itertools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, TensorDataset

import itgen
from itgen.core.examples import Examples
from itgen.core.guards import RowWatch, check_repeats, check_start
from itgen.core.guards.start.features import _left_out_errors
from itgen.core.training_loss import ExampleLoss
from itgen.errors import collected_warnings
from itgen.lightning import SGLDModule
from itgen.lightning.monitor import _dataset_size
from tests.core.test_rows_and_start import Lazy
from tests.helpers import blobs, make_accountant, train


def shuffle_tensors(data):
    order = torch.randperm(60, generator=torch.Generator().manual_seed(0))
    for tensor in data.tensors:
        tensor.numpy()[:] = tensor[order].numpy()


def relabel_one(rows):
    rows[17] = (rows[17][0], (rows[17][1] + 1) % 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "edit"),
    [
        (blobs, shuffle_tensors),
        (blobs, lambda data: data.tensors[0][33, 2].add_(1e-3)),
        (lambda: list(blobs()), random.Random(0).shuffle),
        (lambda: list(blobs()), relabel_one),
    ],
)
def test_rows_that_change_during_a_run_leave_no_bound(make, edit):
    accountant = train(make_accountant(data=(data := make())), 2)
    assert "certificate" in accountant.bounds()
    edit(data)
    assert "edited in place" in accountant.report().unavailable["certificate"]


@pytest.mark.slow
def test_a_shuffle_that_is_undone_before_the_report_is_seen():
    accountant = train(make_accountant(data=(rows := list(blobs()))), 2)
    rows.reverse()
    train(accountant, 16)
    rows.reverse()
    assert not accountant.bounds()


def test_augmented_rows_are_watched_by_their_labels():
    inputs, labels = blobs(200).tensors
    own = np.random.default_rng(0)
    watch = RowWatch(Examples(Lazy(lambda i: (inputs[i] + own.normal(), labels[i]))))
    assert watch.holds(whole=True) and watch.holds(whole=False)
    labels[5] += 1
    assert not watch.holds(whole=True)


@pytest.mark.slow
def test_copies_are_found_behind_their_augmentation():
    inputs, labels = blobs(200).tensors

    def warnings(period):
        def read(index):
            return inputs[index % period] + torch.randn(4) + random.random(), labels[index % period]

        return check_repeats(Examples(Lazy(read)))

    assert "150 of the 200" in warnings(50)[0]
    assert not warnings(200)


def test_three_labels_are_not_read_from_one_output():
    labels = torch.arange(60) // 20 - 1.0
    accountant = make_accountant(
        nn.Linear(4, 1).double(),
        TensorDataset(blobs().tensors[0], labels),
        loss_fn=F.mse_loss,
        chunk_size=10,
    )
    assert "both -1 and 0" in train(accountant, 1).report().unavailable["certificate"]


def coins(n, width, seed=0):
    torch.manual_seed(seed)
    return TensorDataset(torch.randn(n, width), torch.randint(2, (n,)))


def fitted(model, data, steps, lr):
    optimizer = torch.optim.Adam(model.parameters(), lr)
    for _ in range(steps):
        optimizer.zero_grad()
        F.cross_entropy(model(data.tensors[0]), data.tensors[1]).backward()
        optimizer.step()
    return model


def start_warnings(model, data):
    return check_start(model, Examples(data), ExampleLoss(F.cross_entropy), 8192)


def test_a_trained_body_is_noticed_under_a_new_head():
    data = coins(500, 30)
    body = nn.Sequential(nn.Linear(30, 64), nn.ReLU(), nn.Linear(64, 16), nn.Tanh())
    assert not start_warnings(nn.Sequential(body, nn.Linear(16, 2)), data)
    fitted(nn.Sequential(body, nn.Linear(16, 2)), data, 60, 0.01)
    head = nn.Linear(16, 2)
    nn.init.zeros_(head.weight)
    assert "beat chance" in start_warnings(nn.Sequential(body, head), data)[0]

    class HeadFirst(nn.Module):
        def __init__(self, head):
            super().__init__()
            self.head, self.body, self.unused = head, body, nn.Linear(16, 5)

        def forward(self, x):
            return self.head(self.body(x))

    convolution = nn.Sequential(nn.Unflatten(1, (16, 1)), nn.Conv1d(16, 2, 1), nn.Flatten())
    nn.init.zeros_(convolution[1].weight)
    assert start_warnings(HeadFirst(head), data) and start_warnings(HeadFirst(convolution), data)


class Cosines(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.directions = body, nn.Parameter(torch.zeros(2, 16))

    def forward(self, x):
        return F.linear(F.normalize(self.body(x)), self.directions)


class WideAndDeep(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.head, self.wide = body, nn.Linear(16, 2), nn.Linear(4, 2)
        nn.init.zeros_(self.head.weight)

    def forward(self, x):
        return self.head(self.body(x)) + self.wide(x[:, :4])


@pytest.mark.parametrize("wrap", [Cosines, WideAndDeep])
def test_a_trained_body_is_noticed_under_a_head_that_is_not_the_last_layer(wrap):
    data = coins(500, 30)
    body = nn.Sequential(nn.Linear(30, 64), nn.ReLU(), nn.Linear(64, 16), nn.Tanh())
    assert not start_warnings(wrap(body), data)
    fitted(nn.Sequential(body, nn.Linear(16, 2)), data, 60, 0.01)
    assert "beat chance" in start_warnings(wrap(body), data)[0]


@pytest.mark.slow
def test_a_small_trained_start_is_noticed_among_many_rows():
    data = coins(30_000, 100)
    assert start_warnings(fitted(nn.Linear(100, 2), data, 40, 0.02), data)


@pytest.mark.parametrize("width", [3, 40])
def test_the_left_out_errors_are_those_of_refitting(width):
    generator = np.random.default_rng(0)
    features, columns = generator.normal(size=(12, width)), generator.normal(size=(12, 2))
    centred = features - features.mean(0)
    penalty, expected = np.square(centred).sum() / 12 * np.eye(width), []
    for row in range(12):
        x, y = np.delete(centred, row, 0), np.delete(columns, row, 0)
        predicted = centred[row] @ np.linalg.solve(x.T @ x + penalty, x.T @ y)
        expected.append(columns[row] - predicted)
    assert _left_out_errors(torch.tensor(features), columns) == pytest.approx(np.array(expected))


@pytest.mark.slow
@pytest.mark.parametrize("average_power", [None, 1])
def test_weights_that_are_tuned_inside_the_predictor_block_get_no_bound(average_power):
    accountant = train(make_accountant(sgld={"average_power": average_power}), 3)
    with accountant.optimizer.predictor_weights():
        assert "certificate" in accountant.bounds()
        fitted(accountant.model, blobs(), 1, 0.1)
        assert "outside the optimizer" in accountant.report().unavailable["certificate"]


@pytest.mark.slow
@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_gradient_from_shifted_weights_gets_no_bound(steps_before):
    accountant = train(make_accountant(), steps_before)
    weight = accountant.model[0].weight
    for batch in accountant.batches(steps=1):
        accountant.backward(batch)
        kept = weight.detach().clone()
        weight.data.add_(weight.grad)
        accountant.backward(batch)
        weight.data.copy_(kept)
        accountant.optimizer.step()
    assert "outside the optimizer" in accountant.report().unavailable["certificate"]


def test_a_module_predicts_with_the_certified_average():
    accountant, inputs = train(make_accountant(sgld={"average_power": 0}), 4), blobs().tensors[0]
    outputs = SGLDModule(accountant, steps=4)(inputs)
    assert torch.equal(outputs, accountant.predictor()(inputs))
    assert not torch.allclose(outputs, accountant.model(inputs))
    assert "average of the iterates" in str(accountant.report())


def test_the_monitor_does_not_count_a_row_twice():
    with pytest.raises(itgen.InputError, match="60 of its 120"):
        _dataset_size(DataLoader(ConcatDataset([blobs()] * 2)))


def test_settings_from_as_many_rows_as_are_trained_on_are_warned_of():
    with pytest.warns(UserWarning, match="as many as n"):
        itgen.default_settings(*blobs().tensors, n=60)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:There will be no bound")
@pytest.mark.parametrize("averaged", [False, True])
def test_independent_start_does_not_excuse_a_run_on_the_same_rows(averaged):
    first = train(make_accountant(sgld={"average_power": 0}), 3)
    start = first.predictor().requires_grad_() if averaged else first.model

    def second(data):
        model = copy.deepcopy(start)
        return train(make_accountant(model, data, {"independent_start": True}), 1).report()

    assert "these very rows" in second(blobs()).unavailable["certificate"]
    assert "certificate" in second(blobs(seed=1)).bounds


class Prototypes(nn.Module):
    def __init__(self, means, keep):
        super().__init__()
        self.layer = nn.Linear(means.shape[1], len(means))
        keep(self, "means", means)

    def forward(self, x):
        return self.layer(x) + (0 if self.training else x @ self.means.T)


@pytest.mark.parametrize("keep", [nn.Module.register_buffer, setattr])
def test_class_means_of_the_rows_are_noticed_in_a_fixed_tensor(keep):
    x, other = torch.randn(2, 200, 300, generator=torch.Generator().manual_seed(0))
    y = torch.arange(200) % 2

    def warned(source):
        means = 10 * torch.stack([source[y == k].mean(0) for k in (0, 1)])
        model, before = Prototypes(means, keep), means.clone()
        found = check_start(model, Examples(TensorDataset(x, y)), ExampleLoss(F.cross_entropy), 200)
        assert model.means is means
        assert means.equal(before)
        return found

    assert warned(x)
    assert not warned(other)


def test_a_skip_connection_beside_a_buffer_is_no_trained_start():
    class Denoiser(Prototypes):
        def forward(self, x):
            return x + 0.1 * self.layer(x + self.means[0])

    x, noise = torch.randn(2, 200, 8, generator=torch.Generator().manual_seed(0))
    model = Denoiser(torch.arange(64.0).sin().view(8, 8), nn.Module.register_buffer)
    rows = Examples(TensorDataset(x + 0.1 * noise, x))
    assert not check_start(model, rows, ExampleLoss(F.mse_loss), 200)


class Means(nn.Module):
    def __init__(self, data, as_buffer):
        super().__init__()
        inputs, labels = data.tensors
        means = torch.stack([inputs[labels == k].mean(0) for k in (0, 1)])
        self.register_buffer("means", means) if as_buffer else setattr(self, "means", means)

    def forward(self, x):
        return x @ self.means.T


@pytest.mark.parametrize("as_buffer", [True, False])
@pytest.mark.parametrize("own_rows", [True, False])
def test_class_means_are_noticed_below_a_new_head(own_rows, as_buffer):
    data = coins(600, 400)
    first, second = (TensorDataset(*data[part]) for part in (slice(300), slice(300, 600)))
    body = Means(first if own_rows else second, as_buffer)
    stored, values = body.means, body.means.clone()
    assert bool(start_warnings(nn.Sequential(body, nn.Linear(2, 2)), first)) == own_rows
    assert body.means is stored and torch.equal(stored, values)
    with collected_warnings() as shown:
        itgen.pacbayes.Learner(itgen.pacbayes.SignNetwork(2, feature_map=body), first.tensors)
    assert any("tells these rows' labels" in message for message in shown) == own_rows


def test_a_whitening_from_reserved_rows_is_not_taken_for_a_trained_body():
    split = itgen.data.load_split(itgen.data.DataConfig(name="digits"), seed=0)
    whiten = itgen.models.fit_features(
        itgen.models.FeaturesConfig(whiten=10), split.reserved.inputs
    )
    data = TensorDataset(torch.tensor(split.train.inputs), torch.tensor(split.train.targets))
    torch.manual_seed(0)
    assert not start_warnings(nn.Sequential(whiten, nn.Linear(10, 10)), data)


class Masked(nn.Linear):
    """The first input says whether the last class is on offer."""

    def forward(self, x):
        absent = (x[:, :1] > 0) & (torch.arange(3) == 2)
        return super().forward(x).masked_fill(absent, -torch.inf)


def test_a_mask_of_infinities_does_not_hide_a_trained_start():
    inputs, labels = coins(200, 200).tensors
    data = TensorDataset(inputs, labels + (inputs[:, 0] < 0))
    assert not start_warnings(Masked(200, 3), data)
    assert start_warnings(fitted(Masked(200, 3), data, 60, 0.05), data)


@pytest.mark.parametrize("gap", ["input", "target"])
@pytest.mark.parametrize("new_head", [True, False])
def test_a_nan_in_one_row_does_not_hide_a_trained_start(gap, new_head):
    data = coins(500, 30)
    body = nn.Sequential(nn.Linear(30, 64), nn.ReLU(), nn.Linear(64, 16), nn.Tanh())
    inputs, targets = data.tensors[0].clone(), F.one_hot(data.tensors[1]).float()
    (inputs if gap == "input" else targets)[7, 0] = torch.nan
    rows, loss = Examples(TensorDataset(inputs, targets)), ExampleLoss(F.cross_entropy)
    model = nn.Sequential(body, nn.Linear(16, 2))
    assert not check_start(model, rows, loss, 512)
    fitted(model, data, 60, 0.01)
    if new_head:
        nn.init.zeros_(model[1].weight)
    assert check_start(model, rows, loss, 512)


@pytest.mark.parametrize("widths", [(4,), (16, 4), (64,)])
def test_a_trained_body_is_noticed_under_new_layers_that_are_narrow_or_zero(widths):
    data = coins(500, 30)
    body = nn.Sequential(nn.Linear(30, 64), nn.ReLU())
    layers = [
        x for a, b in itertools.pairwise((64, *widths, 2)) for x in (nn.Linear(a, b), nn.ReLU())
    ]
    model = nn.Sequential(body, *layers[:-1])
    if widths == (64,):
        nn.init.zeros_(layers[0].weight)
    assert not start_warnings(model, data)
    fitted(nn.Sequential(body, nn.Linear(64, 2)), data, 100, 0.01)
    assert start_warnings(model, data)
