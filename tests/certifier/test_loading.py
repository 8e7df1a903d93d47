"""Batches, the evaluated view, and resuming."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import data
from torch.utils.data import DataLoader, Subset, TensorDataset

from itgen import InputError
from tests.certifier.problems import make, normed, same_state, train
from tests.helpers import blobs, mlp


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "drop_last"), [(100, False), (97, False), (131, False), (99, True)]
)
def test_a_pass_reads_each_row_once_in_batches_of_the_loaders_size(rows, drop_last):
    loader = DataLoader(blobs(rows), batch_size=8, drop_last=drop_last)
    model, _, certifier = make(mlp(), loader=loader)
    batches = []
    for x, y in certifier.batches(rows // 32 if drop_last else -(-rows // 32)):
        batches.append(x[:, 0].tolist())
        F.cross_entropy(model(x), y).backward()
        certifier.step()
    read = [value for batch in batches for value in batch]
    assert len(read) == len(set(read)) == (96 if drop_last else rows)
    assert max(map(len, batches)) == 8 and min(map(len, batches)) >= 4


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(blobs())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"sampler": data.WeightedRandomSampler([1.0] * 60, 60)}, "WeightedRandomSampler"),
        ({"sampler": data.SubsetRandomSampler(range(30))}, "on a Subset"),
        ({"sampler": data.RandomSampler(range(60), replacement=True)}, "picks or weights"),
        ({"sampler": data.RandomSampler(range(60), num_samples=30)}, "picks or weights"),
        ({"batch_sampler": [[0, 1], [2, 3]]}, "sampler, a list"),
        ({"batch_size": None}, "no batch_size"),
        ({"dataset": Stream()}, "iterable dataset"),
        ({"dataset": data.ConcatDataset([Subset(blobs(), [0, 1])] * 30)}, "repeats"),
        ({"dataset": blobs(5)}, "need at least"),
    ],
)
def test_loaders_that_cannot_be_divided_into_folds_are_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        make(loader=DataLoader(**{"dataset": blobs()} | options))


class Jittered(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 3 * torch.randn_like(x), y


@pytest.mark.slow
def test_the_certificate_speaks_of_eval_set_and_says_when_the_rows_are_augmented():
    plain = blobs(120)
    model, _, certifier = make(mlp(), Jittered(*plain.tensors), eval_set=plain)
    report = train(model, certifier).report()
    x, y = plain.tensors
    assert report.train_error == (certifier.predictor()(x).argmax(1) != y).double().mean()
    assert not report.warnings and any("as eval_set gives" in note for note in report.notes)

    with pytest.warns(UserWarning, match="speaks of augmented rows"):
        model, _, certifier = make(mlp(), Jittered(*plain.tensors))
    assert "Pass eval_set=" in train(model, certifier).report().warnings[0]


@pytest.mark.parametrize("rows", [range(119, -1, -1), range(100)])
def test_an_eval_set_of_other_rows_or_in_another_order_is_refused(rows):
    with pytest.raises(InputError, match="same order"):
        make(eval_set=Subset(blobs(120), list(rows)))


def test_a_collate_fn_that_mixes_labels_needs_an_eval_loader_that_does_not():
    def mixup(rows):
        x, y = data.default_collate(rows)
        return 0.8 * x + 0.2 * x.roll(1, 0), 0.8 * F.one_hot(y, 3) + 0.2 * F.one_hot(y.roll(1), 3)

    loader = DataLoader(blobs(120), batch_size=8, collate_fn=mixup)
    with pytest.raises(InputError, match="eval_set a DataLoader"):
        make(loader=loader)
    model, _, certifier = make(loader=loader, eval_set=DataLoader(loader.dataset))
    assert "certificate" in train(model, certifier).report().bounds


@pytest.mark.slow
def test_a_users_losses_on_batches_of_any_form():
    x, y = blobs(120).tensors
    rows = TensorDataset(x, y.double(), torch.arange(120))

    def losses(model, batch):
        return (model(batch[0])[:, 0] - batch[1]).abs().clamp(max=1)

    with pytest.raises(InputError, match="losses="):
        make(data=rows)
    model, _, certifier = make(mlp(), rows, losses=losses, independent_start=False)
    for batch in certifier.batches():
        losses(model, batch).mean().backward()
        certifier.step()
    report = certifier.report()
    assert report.train_error == pytest.approx(losses(certifier.predictor(), rows[:]).mean())
    assert report.bounds["certificate"].risk > report.train_error


class Centred(nn.Module):
    def forward(self, x):
        return x - 0.02 * x.mean(0)


def errors(model, batch):
    return model(batch[0]).argmax(1) != batch[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("middle", "losses", "cause"),
    [
        (Centred(), None, "others in its batch"),
        (Centred(), errors, "others in its batch"),
        (nn.Identity(), lambda m, b: errors(lambda x: m(x) - m(x).mean(0), b), "others in its"),
        (nn.Identity(), lambda m, b: errors(m, b).double().mean(), "one value for each"),
        (nn.Identity(), lambda m, b: 2 + errors(m, b), r"not in \[0, 1\]"),
    ],
)
def test_each_row_must_be_evaluated_on_its_own_and_within_the_range(middle, losses, cause):
    with pytest.raises(InputError, match=cause):
        make(mlp(middle), losses=losses)[2].report()


@pytest.mark.slow
@pytest.mark.parametrize("batches", [12, 14])
def test_a_resume_is_exact_at_the_end_of_a_step_and_within_one(batches):
    def start(seed):
        model, optimizer, certifier = make(seed=seed)
        return model, certifier, torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=6)

    model, certifier, scheduler = start(0)
    for number, (x, y) in enumerate(certifier.batches(), 1):
        F.cross_entropy(model(x), y).backward()
        if certifier.step():
            scheduler.step()
        if number == batches:
            torch.save(
                [part.state_dict() for part in (model, certifier, scheduler)], file := io.BytesIO()
            )
    file.seek(0)
    resumed = start(None)
    for part, state in zip(resumed, torch.load(file, weights_only=True), strict=True):
        part.load_state_dict(state)
    train(resumed[0], resumed[1], scheduler=resumed[2])
    assert same_state(resumed[0], model)
    assert same_state(resumed[1].predictor(), certifier.predictor())
    assert resumed[1].report() == certifier.report() and certifier.report().bounds


@pytest.mark.slow
def test_reports_and_an_interrupted_batch_change_nothing():
    model, _, certifier = make()
    train(model, certifier)
    other, _, watched = make()
    for number, (x, y) in enumerate(watched.batches()):
        F.cross_entropy(other(x), y).backward()
        if number % 5 == 0:
            watched.report(), watched.predictor()
        if number == 9:
            break
        watched.step()
    assert train(other, watched).report() == certifier.report() and same_state(model, other)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"noise": 0.5}, "noise=1.0"),
        ({"average_power": None}, "average_power=3"),
        ({"folds": 2}, "folds=4"),
        ({"data": blobs(120, seed=1)}, "other data"),
    ],
)
def test_a_resume_with_other_settings_or_rows_is_refused(change, cause):
    model, _, certifier = make()
    state = train(model, certifier, 2).state_dict()
    with pytest.raises(InputError, match=cause):
        make(**change)[2].load_state_dict(state)


def test_a_state_without_its_weights_is_noticed():
    model, _, certifier = make()
    fresh, _, resumed = make(normed())
    resumed.load_state_dict(train(model, certifier, 2).state_dict())
    with pytest.raises(InputError, match="restore the model"):
        train(fresh, resumed)
