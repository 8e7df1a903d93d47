"""State that no checksum sees: in the model, the losses and the dataset's transforms."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import default_collate

import itgen
from itgen.core.guards.probes import Reading
from itgen.errors import ItgenWarning
from tests.core.test_rows_and_start import Lazy, X, Y
from tests.helpers import flat, make_accountant, mlp, train

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::itgen.errors.ItgenWarning")]


class Shifted(nn.Module):
    """A linear model, plus whatever `shift` makes of the module and the inputs."""

    def __init__(self, shift, **state):
        super().__init__()
        self.linear, self.shift = nn.Linear(4, 3).double(), shift
        vars(self).update(state)

    def forward(self, inputs):
        self.last = self.linear(inputs).detach()
        return self.linear(inputs) + self.shift(self, inputs)


def reason(accountant):
    warning = accountant.report().warnings[-1]
    assert "THE BOUNDS DO NOT HOLD" in warning
    return warning


def with_number(when=lambda model: True):
    return Shifted(lambda m, x: m.number * x[:, :3] * when(m), number=0.0)


@pytest.mark.parametrize(
    ("state", "shift", "learn"),
    [
        ([nn.Linear(4, 3).double()], lambda s, x: s[0](x), lambda s: s[0].bias.data.add_(0.01)),
        (torch.zeros(3), lambda s, x: s, lambda s: s.add_(0.01)),
        (np.zeros(3), lambda s, x: torch.from_numpy(s), lambda s: s.fill(0.01)),
        ({"a": 0}, lambda s, x: s["a"] * x[:, :3], lambda s: s.update(a=0.01)),
    ],
)
def test_unregistered_state_that_changes_is_warned_of(state, shift, learn):
    accountant = train(make_accountant(Shifted(lambda _, x: shift(state, x))), 2)
    unchecked = ["itgen cannot check" in x for x in accountant.report().warnings]
    assert unchecked == [True] * isinstance(state, list)  # Only a layer may have been trained.
    learn(state)
    assert "not registered" in reason(accountant)


@pytest.mark.parametrize("training", [False, True])
def test_state_that_only_one_mode_reads_is_seen(training):
    accountant = train(make_accountant(model := with_number(lambda m: m.training == training)), 1)
    model.number = 0.1
    assert "not registered" in reason(accountant)


def test_state_below_a_layer_that_starts_at_zero_is_seen():
    nn.init.zeros_((head := nn.Linear(3, 3).double()).weight)
    accountant = train(make_accountant(nn.Sequential(body := with_number(), head)), 1)
    body.number = 0.1
    assert "not registered" in reason(accountant)


def test_state_that_is_gone_by_the_report_is_seen():
    accountant = train(make_accountant(model := with_number()), 1)
    model.number = 0.1
    train(accountant, 2)
    model.number = 0.0
    assert "not registered" in reason(accountant)


@pytest.mark.parametrize("way", ["saved", "taken over", "copied", "unfrozen"])
def test_a_change_is_not_forgotten(way):
    model = with_number()
    model.linear.bias.requires_grad_(False)
    accountant = train(make_accountant(model), 3)
    if way == "copied":
        accountant = copy.deepcopy(accountant)
    accountant.model.number, data = 0.1, {"loss_fn": F.cross_entropy}
    if way == "saved":
        state, accountant = accountant.optimizer.state_dict(), make_accountant(model)
        accountant.optimizer.load_state_dict(state)
    elif way == "taken over":
        rows = accountant._units.rows.dataset
        accountant = itgen.Accountant(model, accountant.optimizer, rows, **data)
    elif way == "unfrozen":
        model.linear.bias.requires_grad_(True)
    assert "not registered" in reason(train(accountant, 1))


def test_harmless_state_keeps_the_certificate_and_the_run():
    def run(reports):
        torch.manual_seed(0)
        model = Shifted(lambda m, x: F.dropout(x[:, :3], 0.5, m.training) * m.ramp(), ramp=float)
        model.linear.bias.requires_grad_(False)
        accountant = make_accountant(model, sgld={"average_power": 0})
        model.ramp = lambda: accountant.optimizer.steps / 4
        for batch in accountant.batches(4):
            model.linear.bias.requires_grad_(batch.step > 2)
            accountant.backward(batch)
            last = model.last
            assert not reports or accountant.report(evaluate=False).bounds
            assert model.last is last or batch.step == 1  # The start is checked as well.
            accountant.optimizer.step()
        model.eval()
        assert not accountant.report().warnings
        return flat(model.parameters())

    assert torch.equal(run(True), run(False))


def test_state_behind_a_schedule_that_starts_at_zero_is_seen():
    accountant = make_accountant(model := with_number(lambda _: accountant.optimizer.steps))
    train(accountant, 3)
    model.number = 0.1
    assert "not registered" in reason(accountant)


def test_a_stored_schedule_keeps_its_bounds():
    accountant = train(make_accountant(model := with_number()), 1)
    model.number = 0.1
    assert "certificate" in train(accountant, 1).bounds()


def test_a_loss_that_learns_is_warned_of():
    loss = nn.CrossEntropyLoss(torch.ones(3).double())
    accountant = train(make_accountant(loss_fn=loss), 1)
    loss.weight[0] = 0.9
    assert "loss_fn gives other values" in reason(accountant)


@pytest.mark.slow
@pytest.mark.parametrize("where", ["dataset", "collate_fn"])
def test_a_transform_that_changes_is_warned_of(where):
    own, means = np.random.default_rng(0), {"dataset": 0, "collate_fn": 0}

    def collate(rows):
        inputs, targets = default_collate(rows)
        return inputs - means["collate_fn"], targets

    data = Lazy(lambda i: (X[i] + own.normal() - means["dataset"], Y[i]))
    accountant = train(make_accountant(data=data, collate_fn=collate), 1)
    assert ["random variants" in message for message in accountant.report().warnings] == [True]
    means[where] = 0.1
    assert "a transform has changed" in accountant.report().warnings[1]


def missed_by(margin):
    def loss(outputs, targets):
        return outputs.softmax(1).gather(1, targets[:, None])[:, 0] < margin[0]

    return itgen.EvaluatedLoss(loss, low=0, high=1)


@pytest.mark.parametrize("of", ["loss", "claim's loss", "claim's condition"])
def test_a_threshold_that_is_tuned_after_training_leaves_no_bound(of):
    loss = missed_by(margin := [0.6])
    options = {
        "loss": {"evaluated_loss": loss},
        "claim's loss": {"claims": [itgen.Claim("a", loss=loss)]},
        "claim's condition": {
            "claims": [itgen.Claim("a", given=lambda x, o, y: loss.function(o, y))]
        },
    }
    accountant = train(make_accountant(**options[of]), 1)
    assert not accountant.report().warnings
    margin[0] = 0.55
    assert "choose any threshold before training" in accountant.report().unavailable["certificate"]


@pytest.mark.slow
@pytest.mark.parametrize("first", [{}, {"evaluated_loss": missed_by([0.6])}])
def test_a_run_that_resumes_with_another_evaluated_loss_is_warned_of(first):
    accountant = train(make_accountant(**first), 2)

    def resumed(**options):
        other = make_accountant(accountant.model, chunk_size=7, **options)
        other.optimizer.load_state_dict(accountant.optimizer.state_dict())
        return other.report()

    assert not resumed(**first).warnings
    with pytest.warns(ItgenWarning, match="another evaluated_loss"):
        assert "THE BOUNDS DO NOT HOLD" in resumed(evaluated_loss=missed_by([0.5])).warnings[0]


def test_readings_allow_for_the_rounding_of_another_device():
    here = Reading.of(values := torch.linspace(-1, 1, 50))

    def elsewhere(values):
        return Reading([values.double()], {torch.device("meta")}, 0)

    assert not here.differs(Reading.of(values * (1 + 1e-6)))
    assert here.differs(Reading.of(values * 1.001))
    assert not here.differs(elsewhere(values * 1.001))
    assert here.differs(elsewhere(values * 1.1))


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norm_is_refused_for_its_true_reason(norm):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 64), norm(nn.Linear(64, 64)), nn.Linear(64, 3)).double()
    with pytest.raises(itgen.InputError, match=r"spectral_norm refines .* reads no data"):
        train(make_accountant(model), 1)


def test_the_exact_spectral_norm_that_the_refusal_advises_trains():
    class Exact(nn.Module):
        def forward(self, w):
            return w / torch.linalg.matrix_norm(w.flatten(1), 2)

    nn.utils.parametrize.register_parametrization((model := mlp())[0], "weight", Exact())
    assert "certificate" in train(make_accountant(model, clip_norm=1), 2).bounds()
