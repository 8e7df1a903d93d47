"""Missing values and huge losses must neither hide a trained start nor accuse a fresh one."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from torch import nn
from torch.utils.data import TensorDataset, default_collate

from itgen.core.examples import Examples
from itgen.core.guards import check_start
from itgen.core.guards.start.check import _SCALES, _Fit
from itgen.core.guards.start.features import _centred, _far_below
from itgen.core.guards.start.stored import copied_tables
from itgen.core.training_loss import ExampleLoss
from tests.core.test_edits_and_bodies import coins, fitted, start_warnings


def with_code(data, rows, code):
    """The data with a code in its first rows, and the rows without one."""
    inputs, labels = data.tensors
    inputs = inputs.clone()
    inputs[:rows, 0] = code
    return TensorDataset(inputs, labels), TensorDataset(*data[rows:])


@pytest.mark.parametrize(("rows", "code"), [(2, -9999), (40, 999_999), (280, torch.nan)])
def test_codes_among_the_inputs_do_not_hide_a_trained_start(rows, code):
    data, complete = with_code(coins(400, 300), rows, code)
    assert not start_warnings(nn.Linear(300, 2), data)
    assert start_warnings(fitted(nn.Linear(300, 2), complete, 60, 0.05), data)


@pytest.mark.parametrize("rows", [2, 40, 180])
def test_codes_among_the_inputs_do_not_hide_a_trained_body(rows):
    data, complete = with_code(coins(500, 30), rows, 999_999)
    model = nn.Sequential(nn.Linear(30, 64), nn.ReLU(), nn.Linear(64, 16), nn.Linear(16, 2))
    assert not start_warnings(model, data)
    nn.init.zeros_(fitted(model, complete, 60, 0.01)[-1].weight)
    assert start_warnings(model, data)


def test_a_start_is_judged_on_the_few_rows_that_have_a_target():
    inputs, labels = coins(400, 300).tensors
    targets = F.one_hot(labels).float()
    targets[120:] = torch.nan
    rows, loss = Examples(TensorDataset(inputs, targets)), ExampleLoss(F.cross_entropy)
    model = nn.Linear(300, 2)
    assert not check_start(model, rows, loss, 512)
    fitted(model, TensorDataset(inputs[:120], labels[:120]), 60, 0.05)
    assert check_start(model, rows, loss, 512)


@pytest.mark.parametrize("fill", [-1e4, -1e9, torch.finfo().min])
def test_a_finite_mask_on_a_few_rows_does_not_hide_a_trained_start(fill):
    class Masked(nn.Linear):
        def forward(self, x):
            return super().forward(x).masked_fill((x[:, :1] > 2) & (torch.arange(2) == 0), fill)

    inputs, labels = coins(400, 300).tensors
    data = TensorDataset(inputs, labels | (inputs[:, 0] > 2))
    assert not start_warnings(Masked(300, 2), data)
    assert start_warnings(fitted(Masked(300, 2), data, 60, 0.05), data)


@pytest.mark.parametrize("scale", _SCALES)
def test_weights_that_fail_on_most_rows_do_not_win_by_the_others(scale):
    steady, failing = np.full(100, 0.5), np.repeat([np.inf, 0.1], [60, 40])
    assert _Fit(steady, steady).beats(_Fit(failing, failing), scale)
    assert not _Fit(failing, failing).beats(_Fit(steady, steady), scale)
    assert not _Fit(failing, failing).beats(_Fit(failing, failing), scale)


def test_a_large_gain_on_a_rare_class_counts_beside_small_losses_elsewhere():
    own = np.ones(1000)
    assert _Fit(own, own + np.repeat([5, -0.01], [50, 950])).beats_chance()


@pytest.mark.parametrize(("far", "kept"), [(4.0, 4.0), (900.0, 5.0)])
def test_only_far_rows_are_drawn_in(far, kept):
    column = np.array([-1.0, 1.0] * 10 + [far, -far])[:, None]
    assert _centred(column)[-3:, 0] == pytest.approx([1, kept, -kept])


def test_a_body_that_memorized_a_rare_class_is_noticed():
    inputs, _ = coins(1000, 40).tensors
    data = TensorDataset(inputs, (torch.arange(1000) < 15).long())
    model = nn.Sequential(nn.Linear(40, 64), nn.ReLU(), nn.Linear(64, 2))
    assert not start_warnings(model, data)
    nn.init.zeros_(fitted(model, data, 200, 0.01)[-1].weight)
    assert start_warnings(model, data)


@pytest.mark.parametrize(
    ("pack", "label"),
    [
        (lambda y, k: {"weight": 1.0, "label": y}, lambda t: t["label"]),
        (lambda y, k: (k, 0, 0, 0, 0, y), lambda t: t[-1]),
    ],
)
def test_a_trained_body_is_noticed_behind_a_target_with_fields(pack, label):
    data = coins(500, 30)
    rows = Examples([(x, pack(y, k)) for k, (x, y) in enumerate(data)])
    loss = ExampleLoss(lambda outputs, targets: F.cross_entropy(outputs, label(targets)))
    model = nn.Sequential(nn.Linear(30, 64), nn.ReLU(), nn.Linear(64, 2))
    assert not check_start(model, rows, loss, 128)
    nn.init.zeros_(fitted(model, data, 100, 0.01)[-1].weight)
    assert check_start(model, rows, loss, 128)


def test_an_encoder_that_makes_the_batches_is_warned_of():
    model, encoder = nn.Linear(8, 2), nn.Linear(30, 8).requires_grad_(False)

    def encoded(rows):
        inputs, labels = default_collate(rows)
        return encoder(inputs), labels

    rows = Examples(coins(100, 30), collate_fn=encoded)
    assert "itgen cannot check" in check_start(model, rows, ExampleLoss(F.cross_entropy), 64)[0]

    def placed(rows):
        inputs, labels = default_collate(rows)
        return inputs.type_as(model.weight).to(model.weight), labels.to(model.weight.device)

    rows = Examples(coins(100, 8), collate_fn=placed)
    assert not check_start(model, rows, ExampleLoss(F.cross_entropy), 64)


@pytest.mark.parametrize("convert", [lambda layer: layer, torch.jit.script])
def test_an_encoder_outside_the_model_is_warned_of_until_it_is_registered(convert):
    data, encoder = coins(100, 30), convert(nn.Linear(30, 8).requires_grad_(False))

    class Head(nn.Linear):
        def forward(self, x):
            return super().forward(encoder(x))

    model = Head(8, 2)
    assert "itgen cannot check" in start_warnings(model, data)[0]
    model.encoder = encoder
    assert not start_warnings(model, data)


class Scaled(nn.Module):
    """A stored linear model, under a new last layer or under Platt's scaling."""

    def __init__(self, coefficients, platt):
        super().__init__()
        self.register_buffer("coefficients", coefficients)
        self.head = nn.ParameterList([torch.ones(1)]) if platt else nn.Linear(1, 2)

    def forward(self, x):
        score = (x @ self.coefficients.reshape(1, -1).T).reshape(-1, 1)
        if isinstance(self.head, nn.Linear):
            return self.head(score)
        return torch.cat([0 * score, self.head[0] * score], 1)


@pytest.mark.parametrize("platt", [False, True])
@pytest.mark.parametrize("shape", [(300,), (1, 300)])
def test_a_stored_vector_of_fitted_coefficients_is_noticed(platt, shape):
    data = coins(400, 300)
    assert not start_warnings(Scaled(torch.randn(shape), platt), data)
    first, second = fitted(nn.Linear(300, 2), data, 60, 0.05).weight.detach()
    assert start_warnings(Scaled((second - first).reshape(shape), platt), data)


def test_a_trained_body_is_noticed_under_a_new_head_for_each_position():
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(60, 30, 32), torch.randint(2, (60, 32)))
    model = nn.Sequential(nn.Conv1d(30, 64, 1), nn.ReLU(), nn.Conv1d(64, 2, 1))
    assert not start_warnings(model, data)
    nn.init.zeros_(fitted(model, data, 150, 0.01)[-1].weight)
    assert start_warnings(model, data)


def test_a_trained_branch_behind_a_closed_gate_is_noticed():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.new = nn.Sequential(nn.Linear(30, 64), nn.ReLU()), nn.Linear(30, 64)
            self.gate, self.head = nn.Parameter(torch.zeros(1)), nn.Linear(64, 2)

        def forward(self, x):
            return self.head(self.new(x) + self.gate * self.body(x))

    data, model = coins(500, 30), Gated()
    assert not start_warnings(model, data)
    fitted(nn.Sequential(model.body, nn.Linear(64, 2)), data, 100, 0.01)
    assert start_warnings(model, data) and model.gate == 0


@pytest.mark.parametrize("hold", [list, lambda rows: dict(enumerate(rows))])
@pytest.mark.parametrize("compare", [torch.matmul, F.cosine_similarity])
def test_class_means_in_a_plain_collection_are_noticed(hold, compare):
    class Prototypes(nn.Module):
        def __init__(self, means):
            super().__init__()
            self.means, self.head = hold(means), nn.Linear(2, 2)
            nn.init.zeros_(self.head.weight)

        def forward(self, x):
            return self.head(torch.stack([compare(x, self.means[k]) for k in (0, 1)], 1))

    inputs, labels = (data := coins(400, 300)).tensors
    assert not start_warnings(Prototypes(torch.randn(2, 300)), data)
    means = [inputs[labels == k].mean(0) for k in (0, 1)]
    model = Prototypes(means)
    assert start_warnings(model, data) and model.means[0] is means[0]


def test_a_layer_with_packed_weights_is_warned_of():
    model = nn.Sequential(nn.Tanh(), nn.Linear(30, 2))
    model[0]._packed_params = None  # Where torch's quantized layers keep theirs.
    assert "quantized" in start_warnings(model, coins(100, 30))[0]


class Lookup(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.head = nn.Linear(1, 2)
        register = (
            self.register_parameter if isinstance(table, nn.Parameter) else self.register_buffer
        )
        register("table", table)

    def forward(self, items):
        return self.head(self.table[items].reshape(-1, 1))


@pytest.mark.parametrize("keep", [nn.Parameter, torch.clone, lambda table: table[:, None]])
def test_targets_that_are_looked_up_below_a_new_head_are_noticed(keep):
    labels = coins(400, 1).tensors[1]
    data = TensorDataset(torch.arange(400), labels)
    assert not start_warnings(Lookup(keep(torch.randn(400))), data)
    model = Lookup(keep(labels.float()))
    nn.init.zeros_(model.head.weight)
    assert start_warnings(model, data)
    assert torch.equal(model.table.flatten(), labels.float())


@pytest.mark.parametrize(("lowest", "counts"), [(-1.0, True), (0.1, False)])
def test_a_factor_counts_as_weights_unless_it_may_be_a_scale(lowest, counts):
    model = nn.Module()
    model.register_buffer("factor", torch.linspace(lowest, 1, 8))
    with copied_tables(model, lambda: torch.ones(3, 8) * model.factor[None]) as tables:
        assert len(tables) == counts


def test_the_gain_is_students_statistic_of_the_differences_or_of_their_signed_ranks():
    own, swapped = np.random.default_rng(0).exponential([[1], [2]], size=(2, 50))
    differences = swapped - own
    ranks = (np.abs(differences).argsort().argsort() + 1) * np.sign(differences)
    expected = [stats.ttest_1samp(x, 0).statistic for x in (differences, ranks)]
    assert [_Fit(own, swapped).gain(scale) for scale in _SCALES] == pytest.approx(expected)


@pytest.mark.parametrize(("signal", "significant"), [(0.015, False), (0.025, True)])
def test_a_gain_on_a_rare_class_is_measured_against_shuffled_rows(signal, significant):
    generator = np.random.default_rng(0)
    targets = _centred(1.0 * (np.arange(1000) < 8)[:, None])
    predicted = signal * targets + 0.01 * generator.normal(size=(1000, 1)) * (targets < 0)
    level = 2 * targets - predicted
    by_chance = np.std([(predicted * generator.permutation(level)).mean() for _ in range(2000)])
    errors = (predicted * level).mean() / by_chance
    assert (4.4 < errors < 7) if significant else (2.2 < errors < 3.6), errors
    assert _far_below(targets - predicted, targets) == significant
