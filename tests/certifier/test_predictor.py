"""`predictor()` is the function that was certified, or it is refused."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import TensorDataset

from itgen import InputError
from itgen.theory.bound import format_bound
from tests.certifier.problems import make, normed, train, why_void
from tests.helpers import blobs, make_accountant, mlp


class Indirect(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.net, self.drop = mlp(), nn.Dropout(0.7)
        outside = [self]
        self.block = {
            "closure": lambda x: self.net(self.drop(x)),
            "hook": nn.Identity(),
            "hidden layer": lambda x: self.net(outside[0].drop(x)),
            "hidden weight": lambda x: self.net(x) + outside[0].net[2].bias,
        }[way]
        if way == "hook":
            self.block.register_forward_hook(lambda _, inputs, x: self.net(self.drop(x)))

    def forward(self, x):
        return self.block(x)


@pytest.mark.slow
@pytest.mark.parametrize("losses", [None, lambda m, b: m(b[0]).argmax(1) != b[1]])
@pytest.mark.parametrize("way", ["closure", "hook"])
def test_functions_that_close_over_the_model_run_the_copy(way, losses):
    model, _, certifier = make(Indirect(way), losses=losses)
    predictor, (x, y) = train(model, certifier).predictor(), blobs(120).tensors
    assert torch.equal(predictor(x), predictor.net(x))
    assert (predictor(x).argmax(1) != y).double().mean() == certifier.report().train_error


@pytest.mark.parametrize(
    ("way", "cause"), [("hidden layer", "original's Dropout"), ("hidden weight", "other outputs")]
)
def test_a_copy_that_still_reaches_the_original_is_refused(way, cause):
    model, _, certifier = make(Indirect(way))
    with pytest.raises(InputError, match=cause):
        train(model, certifier, 2).predictor()
    assert train(model, certifier).report().bounds


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_weight_norm():
    model, _, certifier = make(nn.Sequential(nn.utils.weight_norm(nn.Linear(4, 3).double())))
    predictor, (x, y) = train(model, certifier).predictor(), blobs(120).tensors
    assert (predictor(x).argmax(1) != y).double().mean() == certifier.report().train_error


def test_independent_start_does_not_excuse_a_run_on_the_same_rows():
    model, _, first = make()
    train(model, first, 2)
    with pytest.warns(UserWarning, match="very rows"):
        assert "very rows" in why_void(train(model, make(model)[2], 2))


def test_the_report_ends_with_the_verdict_and_advice_for_a_poor_model():
    model = normed()
    idle = torch.optim.SGD(model.parameters(), 1e-9)
    report = train(model, make(model, optimizer=idle, steps=1)[2]).report()
    assert format_bound(report.bounds["certificate"].risk) in report.notes[-2]
    assert "ten times the learning rate" in report.notes[-1]


def test_rows_without_a_target_count_as_errors_under_losses():
    x = blobs(120).tensors[0]
    y = x[:, :1].masked_fill(x[:, 1:2] > 0, torch.nan)
    _, _, certifier = make(
        nn.Linear(4, 1).double(),
        torch.utils.data.TensorDataset(x, y),
        losses=lambda model, batch: (model(batch[0]) - batch[1]).abs() > 1e9,
    )
    list(certifier.batches(0))
    assert certifier.report().train_error == pytest.approx(float(y.isnan().double().mean()))


def test_losses_that_score_another_model_are_refused():
    baseline = mlp()

    def slip(model, batch):
        return baseline(batch[0].to(next(model.parameters()).device)).argmax(1) != batch[1]

    with pytest.raises(InputError, match="reads none of the weights"):
        make(mlp(), losses=slip)
    make(
        nn.Linear(4, 3).double(),
        losses=lambda model, batch: (batch[0] @ model.weight.T).argmax(1) != batch[1],
    )


def test_losses_that_show_the_model_its_targets_are_warned_of():
    class Forced(nn.Linear):
        def forward(self, x, labels=None):
            return super().forward(x) + (0 if labels is None else torch.eye(3)[labels])

    def warnings(given):
        def losses(model, batch):
            return model(*batch[:given]).argmax(1) != batch[1]

        certifier = make(Forced(4, 3).double(), losses=losses)[2]
        list(certifier.batches(0))
        return certifier.report().warnings

    with pytest.warns(UserWarning, match="teacher forcing"):
        assert warnings(2)
    assert not warnings(1)


def test_pruning_after_the_run_is_named_as_the_cause():
    model, _, certifier = make(mlp(), steps=1)
    train(model, certifier)
    prune.l1_unstructured(model[0], "weight", 0.5)
    for result in (certifier.report, certifier.predictor):
        with pytest.raises(InputError, match=r"lost its parameter '0.weight'.*pruning"):
            result()


def test_rows_that_never_repeat_do_not_make_the_copy_look_different():
    class Noisy(TensorDataset):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x + np.random.default_rng().normal(), y

    with pytest.warns(UserWarning, match="augmented rows"):
        model, _, certifier = make(mlp(), Noisy(*blobs(120).tensors), steps=1)
        predictor = train(model, certifier).predictor()
    inputs, labels = (rows := blobs(seed=1)).tensors
    assert certifier.evaluate(rows) == (predictor(inputs).argmax(1) != labels).double().mean()


def test_labels_that_the_loop_shifts_are_warned_of():
    inputs, labels = blobs(120).tensors
    model, _, certifier = make(mlp(), TensorDataset(inputs, labels + 1), steps=1)
    for x, y in certifier.batches():
        nn.functional.cross_entropy(model(x), y - 1).backward()
        certifier.step()
    with pytest.warns(UserWarning, match="labels 0 to 2, but there is a label 3"):
        assert certifier.report().warnings


@pytest.mark.parametrize("own", [True, False])
def test_a_models_own_predict_is_named_as_not_certified(own):
    kind = type("Own", (nn.Sequential,), {"predict": lambda self, x: self(x) > 2} if own else {})
    model, _, certifier = make(kind(*mlp()), steps=1)
    for report in (train(model, certifier).report(), make_accountant(kind(*mlp())).report()):
        assert any("its own predict" in note for note in report.notes) == own
