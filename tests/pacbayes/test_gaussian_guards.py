"""Networks and rows of every shape, and those that would make a certificate false."""

import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from itgen.errors import InputError, ItgenWarning
from itgen.pacbayes import GaussianNetwork, Learner, learn_prior, predict
from tests.helpers import Apply, blobs, make_accountant, mlp, train


class Remembering(nn.Module):
    """From its `patience`-th call with gradients on, it keeps a running mean in `place`."""

    def __init__(self, place, patience):
        super().__init__()
        self.place, self.patience = place, patience
        self.register_buffer("buffer", torch.zeros(6))
        self.attribute = torch.zeros(6)

    def forward(self, x):
        self.patience -= x.requires_grad
        result = x - getattr(self, self.place)
        if self.patience <= 0:
            setattr(self, self.place, getattr(self, self.place) + x.detach().mean(0))
        return result


REFUSED = {
    "depends on the others": lambda: mlp(Apply(lambda x: x - x.mean(0))),
    "batch statistics": lambda: mlp(nn.BatchNorm1d(6, track_running_stats=False)),
    "'1.buffer' changes": lambda: mlp(Remembering("buffer", 0)),
    "remembers": lambda: mlp(Remembering("attribute", 0)),
    "one random draw": lambda: mlp(Apply(lambda x: x + torch.randn(6))),
    "3 scores for each row": lambda: nn.Linear(4, 5),
    "fails on these inputs": lambda: nn.Linear(5, 3),
    "requires a gradient": lambda: mlp().requires_grad_(False),
    "lazy layers": lambda: nn.LazyLinear(3),
}


@pytest.mark.parametrize("words", REFUSED)
def test_networks_that_are_refused(words):
    with pytest.raises(InputError, match=words):
        Learner(GaussianNetwork(REFUSED[words](), classes=3), blobs())


def test_mixing_is_found_below_a_layer_of_zeros_and_before_a_prior_is_trained():
    network = mlp(Apply(lambda x: x - x.mean(0)))
    nn.init.zeros_(network[-1].weight)
    with pytest.raises(InputError, match="depends on the others"):
        learn_prior(GaussianNetwork(network, classes=3), blobs())


def test_a_probability_is_not_taken_for_a_logit():
    network = nn.Sequential(nn.Linear(4, 1), nn.Sigmoid(), nn.Flatten(0))
    with pytest.raises(InputError, match="sigmoid"):
        Learner(GaussianNetwork(network), blobs(classes=2))


@pytest.mark.parametrize("place", ["buffer", "attribute"])
def test_state_that_changes_only_after_the_trials_is_refused_and_reaches_no_certificate(place):
    model = GaussianNetwork(mlp(Remembering(place, 2)), classes=3)
    learner = Learner(model, blobs())
    with pytest.raises(InputError, match=r"changes in a forward pass|remembers"):
        learner.fit(2)
    assert not getattr(model.network[1], place).any()


def test_state_outside_the_network_is_noticed_at_the_certificate():
    outside = {"shift": 0.0}
    network = mlp(Apply(lambda x: x + outside["shift"]))
    learner = Learner(GaussianNetwork(network, classes=3), blobs(), draws=1).fit(2)
    outside["shift"] = 1.0
    with pytest.raises(InputError, match="other outputs"):
        learner.report()


@pytest.mark.slow
@pytest.mark.parametrize("learned", [False, True])
def test_a_start_that_knows_the_rows_is_warned_of_unless_the_user_vouches(learned):
    torch.manual_seed(0)
    x, y = torch.randn(200, 300), torch.randint(2, (200,))
    network = nn.Linear(300, 1)
    network.weight.data = (2.0 * y[None] - 1) @ x / 100

    def report(**options):
        model = GaussianNetwork(network, prior_scale=0.01)
        rows = learn_prior(model, (x, y), steps=10) if learned else (x, y)
        return Learner(model, rows, draws=1, **options).report()

    with pytest.warns(ItgenWarning, match="THE BOUNDS DO NOT HOLD"):
        assert "already beat chance" in report().warnings[0]
    assert not report(independent_prior=True).warnings


@pytest.mark.slow
def test_weights_that_itgen_trained_are_no_prior():
    posterior = Learner(GaussianNetwork(mlp(), classes=3), blobs()).fit(1).model
    sgld = train(make_accountant(), 1).model
    for network in (posterior.mean_network(), sgld):
        with pytest.raises(InputError, match=r"trained the weights"):
            Learner(GaussianNetwork(network, classes=3), blobs())
    with pytest.raises(InputError, match="on these very rows, so"):
        Learner(GaussianNetwork(sgld, classes=3), blobs(), independent_prior=True)
    Learner(GaussianNetwork(sgld, classes=3), blobs(seed=1), independent_prior=True)


def test_the_rows_of_a_learned_prior_are_refused():
    model = GaussianNetwork(mlp(), classes=3)
    learn_prior(model, blobs(), steps=10)
    with pytest.raises(InputError, match="need ids"):
        Learner(model, blobs())
    with pytest.raises(InputError, match="saw 30 of these 60"):
        Learner(model, (*blobs().tensors, np.arange(60)))


class Reader(nn.Module):
    def __init__(self, *, masks=True):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.last, self.masks = nn.Embedding(30, 4), nn.Linear(4, 2), masks

    def forward(self, ids, mask=None):
        weights = mask[..., None] if self.masks and mask is not None else 1
        return types.SimpleNamespace(logits=self.last((weights * self.words(ids)).sum(1)))


def padded(rows):
    ids = pad_sequence([torch.tensor(row["ids"]) for row in rows], batch_first=True)
    return {"ids": ids, "mask": ids > 0, "labels": torch.tensor([row["labels"] for row in rows])}


WORDS = np.random.default_rng(0).integers(1, 30, (24, 8))
LABELS = WORDS[:, 0] % 2
DICTS = [{"ids": x.tolist(), "labels": int(y)} for x, y in zip(WORDS, LABELS, strict=True)]
RAGGED = [row | {"ids": row["ids"][: 4 + k % 5]} for k, row in enumerate(DICTS)]
SHAPES = {
    "whole numbers": ((WORDS, LABELS), WORDS, None),
    "pairs": (list(zip(torch.tensor(WORDS), LABELS, strict=True)), WORDS, None),
    "fields": (({"ids": WORDS}, LABELS), {"ids": WORDS}, None),
    "dicts": (DICTS, DICTS, None),
    "ragged": (RAGGED, RAGGED, padded),
}


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_rows_of_any_shape_get_the_errors_of_the_plain_network(shape):
    rows, inputs, collate_fn = SHAPES[shape]
    model = GaussianNetwork(Reader(), prior_scale=1e-4, collate_fn=collate_fn)
    rest = learn_prior(model, rows, steps=10)
    report = Learner(model, rest, draws=1, independent_prior=True).fit(1).report()
    batch = padded(RAGGED if collate_fn else DICTS)
    expected = model.mean_network()(batch["ids"], batch["mask"]).logits.argmax(1).numpy()
    assert predict(model, inputs, seed=0).tolist() == expected.tolist()
    assert report.train_error == pytest.approx((expected != LABELS)[rest.ids].mean())


def test_padding_that_is_not_masked_is_refused():
    with pytest.raises(InputError, match="mask any padding"):
        Learner(GaussianNetwork(Reader(masks=False), collate_fn=padded), RAGGED)


class Noisy(Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return torch.arange(4.0) * index + 0.01 * torch.randn(4), index % 3


def test_augmented_rows_are_warned_of_and_a_loader_is_refused():
    with pytest.warns(ItgenWarning, match="augmentation"):
        Learner(GaussianNetwork(mlp(), classes=3), Noisy())
    with pytest.raises(InputError, match="not a loader"):
        Learner(GaussianNetwork(mlp(), classes=3), DataLoader(blobs()))
