import numpy as np
import pytest
import torch
from torch import nn

from itgen.data import Rows
from itgen.errors import InputError
from itgen.models.training import shifted
from itgen.pacbayes import Learner, PacBayesConfig, SignNetwork, learn_prior, transfer_prior
from itgen.pacbayes.recipe import build_learner, build_model, with_defaults


def xor(n=400, first_id=0):
    x = np.random.default_rng(first_id).uniform(-1, 1, (n, 2))
    return x, x.prod(1) > 0, first_id + np.arange(n)


def bars(n=120):
    rng = np.random.default_rng(0)
    targets, places = rng.integers(2, size=n), rng.integers(6, size=n)
    images = np.zeros((n, 1, 6, 6), np.float32)
    images[np.arange(n), 0, places] = 1
    images[targets == 1] = images[targets == 1].swapaxes(2, 3)
    return Rows(images, targets, np.arange(n))


def built(rows, **settings):
    config = with_defaults(PacBayesConfig(**settings), rows=len(rows), classes=2)
    model = build_model(config, rows.inputs.shape[1:], classes=2, seed=0)
    return build_learner(config, model, rows, delta=0.05, candidates=1, seed=0)


@pytest.mark.slow
def test_a_learned_prior_is_good_and_its_rows_leave_n():
    model = SignNetwork(2, [12])
    rest = learn_prior(model, xor()[:2], fraction=0.6, steps=120)
    report = Learner(model, rest).report()
    assert (report.n, len(model.seen)) == (160, 240)
    assert sorted([*rest.ids, *model.seen]) == list(range(400))
    assert report.bounds["certificate"].information == 0
    assert report.bounds["certificate"].risk < 0.3


@pytest.mark.parametrize("extractor", [None, [4]], ids=str)
def test_the_prior_and_its_feature_map_ignore_the_certified_rows(extractor):
    rows, settings = bars(), {"extractor": extractor, "extractor_epochs": 1, "prior_steps": 4}
    first = built(rows, **settings).model
    certified = ~np.isin(rows.ids, first.seen)
    rows.inputs[certified], rows.targets[certified] = 7, 1
    second = built(rows, **settings).model
    assert certified.sum() == 60
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_the_extractor_learns_and_then_stays_frozen():
    learner = built(bars(), extractor=[8], extractor_epochs=30, extractor_shift=1, prior_steps=40)
    before = {k: v.clone() for k, v in learner.model.feature_map.state_dict().items()}
    learner.model.train()
    assert learner.fit(2).report().train_error < 0.05
    learner.model.embed(bars().inputs)
    torch.testing.assert_close(learner.model.feature_map.state_dict(), before, rtol=0, atol=0)


def test_each_image_gets_its_own_shift():
    images = torch.zeros(2, 1, 5, 5)
    images[:, 0, 2, 2] = 1
    moved = shifted(images, torch.tensor([[1, -2], [0, 1]]))
    assert moved.nonzero()[:, 2:].tolist() == [[3, 2], [0, 3]]


def test_a_feature_map_with_batch_statistics_treats_each_row_on_its_own():
    model = SignNetwork(2, feature_map=nn.Sequential(nn.BatchNorm1d(2), nn.Dropout())).train()
    torch.testing.assert_close(model.embed(xor()[0])[:3], model.embed(xor()[0][:3]))


def test_rows_that_the_prior_saw_are_refused():
    model = SignNetwork(2)
    earlier = Learner(model, xor())
    learn_prior(model, xor(), steps=2)
    with pytest.raises(InputError, match="saw 200 of these 400"):
        Learner(model, xor())
    with pytest.raises(InputError, match="need ids"):
        Learner(model, xor()[:2])
    with pytest.raises(InputError, match="saw 200 of these 400"):
        earlier.report()


def test_means_that_came_without_their_rows_make_no_prior():
    state, fresh = Learner(SignNetwork(2), xor()).fit(2).model.state_dict(), SignNetwork(2)
    fresh.load_state_dict({k: v for k, v in state.items() if k.endswith("mean")}, strict=False)
    with pytest.raises(InputError, match="loaded without them"):
        transfer_prior(fresh)


def test_what_the_prior_saw_travels_with_its_weights():
    model, fresh = SignNetwork(2), SignNetwork(2)
    rest = learn_prior(model, xor(), steps=2)
    state = model.state_dict()
    with pytest.raises(InputError, match="whole state_dict"):
        fresh.load_state_dict({k: v for k, v in state.items() if "stack" in k}, strict=False)
    first, second = Learner(model, rest).fit(2), Learner(fresh, rest)
    second.load_state_dict(first.state_dict())
    assert second.fit(2).report() == first.fit(2).report()
    with pytest.raises(InputError, match="saw 200"):
        Learner(fresh, xor())


def test_a_transferred_prior_has_seen_all_that_shaped_its_source():
    source = SignNetwork(2, [3])
    Learner(source, learn_prior(source, xor(), steps=2)).fit(2)
    model = transfer_prior(source, classes=3)
    assert model.seen.tolist() == list(range(400))
    assert torch.equal(model.layers[0].prior, source.layers[0].mean)
    report = Learner(model, xor(first_id=400), draws=2).report()
    assert (report.n, report.bounds["certificate"].information) == (400, 0)


def test_a_posterior_trained_on_unknown_rows_is_no_prior():
    source = Learner(SignNetwork(2), xor()[:2]).fit(1).model
    with pytest.raises(InputError, match="without ids"):
        transfer_prior(source)


def test_a_fraction_that_leaves_nothing_is_refused():
    with pytest.raises(InputError, match="gives the prior 10 of the 10"):
        learn_prior(SignNetwork(2), xor(10), fraction=0.99)


def test_the_default_work_grows_no_faster_than_the_data():
    sizes = [with_defaults(PacBayesConfig(), rows=10**k, classes=2) for k in (5, 6)]
    work = [(c.steps + c.prior_steps) * c.batch_size for c in sizes]
    assert work[1] <= 10 * work[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hidden": 3}, "pacbayes.hidden"),
        ({"hidden": [0]}, "pacbayes.hidden"),
        ({"prior_fraction": 1}, "pacbayes.prior_fraction"),
        ({"lam": 5}, "objective=linear"),
        ({"extractor": [4], "prior_fraction": 0}, "raise pacbayes.prior_fraction"),
        ({"hidden": [30], "aggregation": "enumeration"}, "use quadrature"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        PacBayesConfig(**settings)
