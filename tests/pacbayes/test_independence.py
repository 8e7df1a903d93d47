"""Priors and feature maps that may have seen the rows. With coin labels every risk is one half."""

import copy
import io
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from itgen.data import Rows
from itgen.errors import InputError, ItgenWarning
from itgen.pacbayes import GaussianNetwork, Learner, SignNetwork, learn_prior, transfer_prior
from tests.helpers import make_accountant, train

pytestmark = pytest.mark.filterwarnings("error::itgen.errors.ItgenWarning")


def coins(n=200, width=200, seed=0):
    torch.manual_seed(seed)
    return F.normalize(torch.randn(n, width)), torch.randint(2, (n,))


def conditions(learner):
    return learner.bounds()["certificate"].conditions


def by_adam(model, x, y):
    adam = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(40):
        adam.zero_grad()
        F.cross_entropy(model(x), y).backward()
        adam.step()
    return model


class Map(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_a_map_that_itgen_trained_is_refused_until_its_rows_are_named():
    x, y = coins()
    accountant = make_accountant(nn.Linear(200, 2), TensorDataset(x, y))
    predictor = train(accountant, 3).predictor()
    for trained in (predictor, copy.deepcopy(accountant.model)):
        model = SignNetwork(2, feature_map=trained)
        with pytest.raises(InputError, match="itgen trained"):
            Learner(copy.deepcopy(model), (x, y))
    with pytest.raises(InputError, match="itgen trained"):
        Learner(model, learn_prior(model, (x, y), steps=2))
    model = SignNetwork(2, feature_map=predictor)
    assert "user's word" in conditions(Learner(model, coins(seed=1), independent_prior=True))
    model.exclude(range(200))
    assert "saw 200 other rows" in conditions(Learner(model, (*coins(seed=1), range(200, 400))))


@pytest.mark.parametrize("width", [2, 64])
def test_a_map_that_another_optimizer_trained_on_the_rows_is_warned_of(width):
    x, y = coins()
    network = by_adam(nn.Sequential(nn.Linear(200, width), nn.Tanh(), nn.Linear(width, 2)), x, y)
    model = SignNetwork(width, feature_map=network[:2])
    with pytest.warns(ItgenWarning, match="better than random weights"):
        learner = Learner(model, (x, y))
    assert len(learner.report().warnings) == 1
    assert torch.equal(model.feature_map[0].weight, network[0].weight)
    assert Learner(model, coins(seed=1)).report().warnings == ()


@pytest.mark.parametrize(("inputs", "width"), [(2, 1), (4, 2), (20, 30)])
def test_a_random_map_on_an_easy_task_is_only_assumed_to_be_independent(inputs, width):
    for seed in range(8):
        x = coins(300, inputs, seed)[0]
        model = SignNetwork(width, feature_map=nn.Linear(inputs, width))
        learner = Learner(model, (x, x[:, 0] > 0))
    assert "assumed that the feature map never saw" in conditions(learner)


def test_a_prior_that_was_set_by_hand_is_warned_of_wherever_it_goes():
    x, y = coins()
    model = SignNetwork(200).double()
    learner = Learner(model, (x, y)).fit(2)
    assert "drawn without any data" in conditions(learner)
    model.layers[0].prior.copy_(model.layers[0].mean.detach())
    with pytest.warns(ItgenWarning, match="set by hand"):
        assert "assumed that the prior" in conditions(learner)
    loaded = SignNetwork(200)
    loaded.load_state_dict(model.state_dict())
    assert Learner(loaded, (x, y), independent_prior=True).report().warnings == ()
    with pytest.warns(ItgenWarning, match="set by hand"):
        Learner(loaded, learn_prior(loaded, (x, y), steps=2))
    source = SignNetwork(200)
    source.layers[0].mean.data += 1
    with pytest.warns(ItgenWarning, match="set by hand"):
        Learner(transfer_prior(source), (x, y))


@pytest.mark.parametrize(
    ("feature_map", "message"),
    [
        (Map(lambda x: x - x.mean(0)), "depends on the others"),
        (Map(lambda x: x / x.abs().max()), "depends on the others"),
        (Map(lambda x: x[x[:, 0].argsort()]), "depends on the others"),
        (nn.BatchNorm1d(4, track_running_stats=False), "batch statistics"),
        (Map(lambda x: x + torch.randn(4)), "one random draw"),
        (Map(lambda x: x * np.random.rand()), "one random draw"),  # noqa: NPY002
    ],
)
def test_a_map_that_ties_rows_together_is_refused_whatever_the_user_says(feature_map, message):
    with pytest.raises(InputError, match=message):
        Learner(SignNetwork(4, feature_map=feature_map), coins(width=4), independent_prior=True)


def test_a_map_may_draw_for_each_row():
    model = SignNetwork(4, feature_map=Map(lambda x: x + torch.randn_like(x)))
    assert Learner(model, coins(width=4)).report().warnings == ()


def test_repeated_rows_are_counted_in_a_warning():
    x, y = coins(50)
    with pytest.warns(ItgenWarning, match="450 of the 500"):
        learner = Learner(SignNetwork(200), (x.repeat(10, 1), y.repeat(10)))
    with warnings.catch_warnings(action="error"):
        assert "450 of the 500" in learner.report().warnings[0]


@pytest.mark.parametrize("transferred", [False, True])
def test_seen_rows_are_known_under_new_ids(transferred):
    x, y = (part.numpy() for part in coins(400, 30))
    model = SignNetwork(30)
    if transferred:
        Learner(model, Rows(x[:200], y[:200], np.arange(200))).fit(1)
    else:
        learn_prior(model, Rows(x[:200], y[:200], np.arange(200)), steps=2)
    torch.save(model.state_dict(), file := io.BytesIO())
    model = SignNetwork(30)
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    model, ids = transfer_prior(model) if transferred else model, np.arange(200, 400)
    with pytest.raises(InputError, match="saw about"):
        Learner(model, Rows(x[:200].round(2) * 3, y[:200], ids))
    assert Learner(model, Rows(x[200:], y[200:], ids)).n == 200
    with pytest.raises(InputError, match="independent_prior=True"):
        Learner(model, Rows(x[200:] + 1, y[200:], ids))
    assert Learner(model, Rows(x[200:] + 1, y[200:], ids), independent_prior=True).n == 200


def frozen_learner():
    model = SignNetwork(4, [3], classes=3, weight_scale=0.1)
    x = coins(width=4)[0]
    learner = Learner(model, (x[:1], [0]), draws=2000, lr=1e-30, samples=8)
    assert model.sampled
    return learner


def test_each_step_and_each_kind_of_pass_certifies_with_fresh_draws():
    learner, errors = frozen_learner(), []
    for _ in range(60):
        errors.append([learner.fit(1).certify(quick=quick)[1].gibbs for quick in (False, True)])
    errors = np.array(errors)
    chance = errors[:, 0].mean()
    np.testing.assert_allclose(errors.var(0) * [2000, 100], chance * (1 - chance), rtol=0.5)


def test_each_step_trains_with_fresh_draws():
    assert len(set(frozen_learner().fit(10).record()["batch_gibbs_error"].round(6))) == 10


def test_a_map_whose_unregistered_state_changes_is_refused():
    shift = torch.zeros(200)
    learner = Learner(SignNetwork(200, feature_map=Map(lambda x: x + shift)), coins()).fit(1)
    assert "certificate" in learner.bounds()
    shift += 0.01
    with pytest.raises(InputError, match="not registered"):
        learner.report()


def test_a_trained_layer_that_the_map_has_not_registered_is_warned_of():
    x, y = coins()
    layer = by_adam(nn.Linear(200, 2), x, y)
    weight = layer.weight.clone()
    with pytest.warns(ItgenWarning, match="better than random weights"):
        Learner(SignNetwork(2, feature_map=Map(lambda rows: layer(rows))), (x, y))
    assert torch.equal(layer.weight, weight)


@pytest.mark.parametrize("fraction", [0.5, 0.99])
def test_copies_of_the_rows_of_the_prior_are_counted(fraction):
    x, y = coins(100)
    model = SignNetwork(200, hidden=[])
    rest = learn_prior(model, (x.repeat(2, 1), y.repeat(2)), fraction=fraction, steps=1)
    shared = int((~np.isin((rest.ids + 100) % 200, rest.ids)).sum())
    torch.save(model.state_dict(), stored := io.BytesIO())
    loaded = SignNetwork(200, hidden=[])
    loaded.load_state_dict(torch.load(io.BytesIO(stored.getvalue()), weights_only=True))
    with pytest.warns(ItgenWarning):
        report = Learner(loaded, rest).report()
    assert f"{shared} of the {len(rest)} certified rows equal a row" in report.warnings[-1]


@pytest.mark.slow
def test_a_network_whose_unregistered_state_changes_is_refused():
    rows, shift = coins(40, 20), torch.zeros(2)
    network = nn.Sequential(nn.Linear(20, 2), nn.Dropout(0.1), Map(lambda x: x + shift))
    learner = Learner(GaussianNetwork(network, classes=2), rows, draws=4).fit(1)
    assert "certificate" in learner.bounds()
    shift += 0.01
    with pytest.raises(InputError, match="not registered"):
        learner.report()


@pytest.mark.slow
@pytest.mark.parametrize("learned", [False, True])
def test_copies_in_a_dataset_are_found_behind_their_index(learned):
    x, y = coins(20, 20)
    rows = [((x[i % 20], i), y[i % 20]) for i in range(60)]
    network = nn.Sequential(Map(lambda fields: fields[0]), nn.Linear(20, 2))
    model = GaussianNetwork(network, classes=2)
    rows = learn_prior(model, rows, steps=1) if learned else rows
    with pytest.warns(ItgenWarning, match="40 of the 60"):
        Learner(model, rows)


@pytest.mark.slow
def test_a_detour_through_other_rows_does_not_hide_a_trained_start():
    (x, y), (other_x, other_y) = coins(), coins(40, seed=1)
    model = GaussianNetwork(by_adam(nn.Linear(200, 2), x, y), prior_scale=0.03)
    learn_prior(model, (other_x, other_y, np.arange(1000, 1040)), fraction=1, steps=1)
    with pytest.warns(ItgenWarning, match="already beat chance"):
        Learner(transfer_prior(model), (x, y, np.arange(200)))


@pytest.mark.parametrize("learned", [False, True])
def test_a_sign_network_is_warned_of_augmented_rows(learned):
    class Noisy(TensorDataset):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x + torch.randn_like(x), y

    model, rows = SignNetwork(4), Noisy(*map(torch.as_tensor, coins(60, 4)[:2]))
    with pytest.warns(ItgenWarning, match="augmentation"):
        learner = Learner(model, learn_prior(model, rows, steps=1) if learned else rows)
    assert "augmentation" in learner.report().warnings[0]


def test_a_dataset_that_runs_an_encoder_is_warned_of(recwarn):
    (x, y), encoder = coins(), nn.Linear(200, 4).requires_grad_(False)

    class Encoded(torch.utils.data.Dataset):
        def __len__(self):
            return len(y)

        def __getitem__(self, index):
            return encoder(x[index]), y[index]

    Learner(SignNetwork(4), Encoded(), independent_prior=True)
    assert not recwarn
    with pytest.warns(ItgenWarning, match="computes its rows with a network"):
        Learner(SignNetwork(4), Encoded())
