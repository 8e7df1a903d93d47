"""Each way around the release, in a plain loop."""

import copy
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler, swa_utils
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

import itgen
from itgen import InputError
from tests.certifier.problems import make, normed, same_state, train, why_void
from tests.helpers import blobs, mlp


def test_batches_from_elsewhere():
    model, _, certifier = make()
    with pytest.raises(InputError, match="from elsewhere"):
        certifier.step()
    x, y = blobs(120).tensors
    with pytest.raises(InputError, match="from elsewhere"):
        for _ in certifier.batches():
            F.cross_entropy(model(x), y).backward()
            certifier.step()
    assert "from elsewhere" in why_void(certifier)


@pytest.mark.slow
def test_a_batch_without_a_step_and_a_direct_step_are_refused_before_any_harm():
    model, optimizer, certifier = make()
    with pytest.raises(InputError, match="drawn but got no"):
        list(certifier.batches())
    with pytest.raises(InputError, match="in its place"):
        for x, y in certifier.batches():
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
    other, _, untouched = make()
    assert train(model, certifier).report() == train(other, untouched).report()


def test_gradients_left_between_batches_reach_nothing():
    model, _, certifier = make(mlp())
    everything = blobs(120).tensors
    for x, y in certifier.batches():
        F.cross_entropy(model(x), y).backward()
        certifier.step()
        F.cross_entropy(model(everything[0]), everything[1]).backward()
    other, _, clean = make(mlp())
    train(other, clean)
    assert same_state(model, other)


def test_a_gradient_left_on_a_frozen_weight_moves_nothing():
    model = mlp()
    frozen = model[0].bias.requires_grad_(False)
    first, (_, _, certifier) = frozen.clone(), make(model)
    for x, y in certifier.batches(1):
        F.cross_entropy(model(x), y).backward()
        frozen.grad = model[0].weight.grad[:, 0].clone()
        certifier.step()
    assert torch.equal(frozen, first)


@pytest.mark.parametrize("inside", [True, False])
def test_a_second_optimizer_voids_the_certificate_even_for_weights_outside_the_model(inside):
    model, head = mlp(), nn.Linear(3, 3).double()
    first = torch.optim.Adam(model[0].parameters())
    second = torch.optim.SGD((model[2] if inside else head).parameters(), 0.1)
    _, _, certifier = make(model, optimizer=first)
    with pytest.warns(UserWarning, match="second optimizer"):
        for x, y in certifier.batches(1):
            F.cross_entropy(head(model(x)), y).backward()
            if not certifier.step():
                second.step()
            if inside:
                break
    assert "second optimizer" in why_void(certifier)


def test_a_gradient_scaler():
    model, optimizer, certifier = make(mlp(dtype=torch.float32), blobs(120, dtype=torch.float32))
    scaler = torch.amp.GradScaler("cpu")
    with pytest.raises(InputError, match="gradient scaler"):
        for x, y in certifier.batches():
            scaler.scale(F.cross_entropy(model(x), y)).backward()
            scaler.unscale_(optimizer)
            certifier.step()
            scaler.update()


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: make(mlp(nn.SyncBatchNorm(6))), "synchronized batch norm"),
        (lambda: make(torch.jit.script(mlp())), "the model is scripted"),
        (lambda: make(mlp(torch.jit.trace(nn.Tanh(), torch.ones(6)))), "scripted or traced"),
        (lambda: make(nn.Embedding(5, 3, max_norm=1)), "max_norm"),
        (lambda: make(m := mlp(), optimizer=torch.optim.LBFGS(m.parameters())), "LBFGS"),
        (lambda: make(m := mlp(), optimizer=itgen.SGLD(m.parameters(), lr=1, noise_std=1)), "SGLD"),
        (lambda: make(optimizer=torch.optim.SGD(mlp().parameters())), "not the model's"),
        (lambda: make(noise=0), "noise must be"),
        (lambda: make(smoothing=1), "smoothing must be"),
    ],
)
def test_unfit_models_optimizers_and_options(build, cause):
    with pytest.raises(InputError, match=cause):
        build()


class Remembering(nn.Module):
    """Subtracts what `read` gives, after `write` has kept something of a training batch."""

    def __init__(self, write, read):
        super().__init__()
        self.write, self.read = write, read
        self.mean, self.bank, self.box = 0.0, [], types.SimpleNamespace(sum=np.zeros(()))
        self.shift, self.rng = torch.zeros(()), np.random.default_rng(0)
        self.weight = nn.Parameter(torch.zeros(()).double(), requires_grad=False)

    def forward(self, x):
        result = x - self.read(self)
        if self.training:
            self.write(self, float(x.detach().mean()))
        return result


@pytest.mark.slow
@pytest.mark.parametrize(
    ("write", "read", "name"),
    [
        (lambda m, x: setattr(m, "mean", x), lambda m: m.mean, "attribute .1.mean"),
        (lambda m, x: setattr(m, "new", x), lambda m: getattr(m, "new", 0), "attribute .1.new"),
        (lambda m, x: m.shift.add_(x), lambda m: m.shift, "attribute .1.shift"),
        (lambda m, x: m.box.sum.fill(x), lambda m: float(m.box.sum), "attribute .1.box.sum"),
        (lambda m, x: m.bank.append(x), lambda m: sum(m.bank[20:]), "attribute .1.bank"),
        (lambda m, x: m.bank.append(x), lambda m: sum(m.bank) * (not m.training), "1.bank"),
        (
            lambda m, x: m.rng.random(1 + (x > 0)),
            lambda m: m.rng.random() if m.training else 0,
            "1.rng",
        ),
        (lambda m, x: m.weight.data.add_(x), lambda m: m.weight, "parameter '1.weight'"),
    ],
)
def test_state_that_carries_data_between_folds(write, read, name):
    model, _, certifier = make(mlp(Remembering(write, read)), steps=9)
    with pytest.raises(InputError, match=name):
        train(model, certifier)
    assert "between folds" in why_void(certifier)


def test_attributes_that_only_keep_a_record_are_left_alone_and_stay_out_of_the_predictor():
    model, _, certifier = make(mlp(Remembering(lambda m, x: m.bank.append(x), lambda m: 0)))
    report = train(model, certifier).report()
    assert "certificate" in report.bounds and not report.warnings
    assert len(model[1].bank) == 24 and certifier.predictor()[1].bank == []


def test_validation_in_training_mode_and_a_batch_norm_update_on_the_rows():
    model, _, certifier = make()
    train(model, certifier, 2)
    model(blobs(seed=1).tensors[0])
    with pytest.raises(InputError, match="validate in evaluation mode"):
        train(model, certifier)

    model, _, certifier = make()
    train(model, certifier)
    swa_utils.update_bn(DataLoader(blobs(120), batch_size=8), model)
    assert "weight averaging" in why_void(certifier)


def test_unfreezing_is_refused_and_keeps_the_certificate_so_far():
    model = mlp()
    model[0].requires_grad_(False)
    _, _, certifier = make(model)
    before = train(model, certifier, 2).report()
    model.requires_grad_(True)
    with pytest.raises(InputError, match="set of trained parameters"):
        train(model, certifier)
    assert certifier.report() == before


@pytest.mark.slow
@pytest.mark.parametrize("follow", ["validation", "training", "assignment", "betas"])
def test_the_rate_may_follow_validation_rows_and_nothing_else(follow):
    model, optimizer, certifier = make()
    plateau = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
    validation = blobs(30, seed=1)
    for _ in range(2):
        train(model, certifier, 1)
        error = certifier.evaluate(validation)
        if follow in ("validation", "training"):
            plateau.step(error if follow == "validation" else certifier.report().train_error)
    if follow in ("assignment", "betas"):
        optimizer.param_groups[0].update({"betas": (0.5, 0.9)} if follow == "betas" else {"lr": 1})
    if follow == "validation":
        assert optimizer.param_groups[0]["lr"] < 0.01 and train(model, certifier).report().bounds
        return
    with pytest.raises(InputError, match="follows the training loss"):
        train(model, certifier)
    assert "training loss" in why_void(certifier)


def test_validation_rows_that_are_training_rows():
    rows = blobs(120)
    _, _, certifier = make(data=rows)
    partly = [torch.cat(pair) for pair in zip(rows[:16], blobs(40, seed=1).tensors, strict=True)]
    for validation in (Subset(rows, [3]), copy.deepcopy(rows), TensorDataset(*partly)):
        with pytest.raises(InputError, match="training rows"):
            certifier.evaluate(DataLoader(validation))


def test_discrete_rows_that_meet_by_chance_may_validate():
    def rounded(seed):
        x, y = blobs(300, seed=seed).tensors
        return TensorDataset((x > 1).double(), y)

    with pytest.warns(UserWarning, match="equal an earlier row"):
        _, _, certifier = make(data=rounded(0))
    assert 0 < certifier.evaluate(rounded(1)) < 1


@pytest.mark.slow
@pytest.mark.parametrize("losses", [None, lambda m, b: m(b[0]).argmax(1) != b[1]])
def test_a_start_that_has_seen_the_rows(losses):
    model = mlp()
    optimizer, (x, y) = torch.optim.Adam(model.parameters(), 0.1), blobs(120).tensors
    for _ in range(20):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    with pytest.raises(InputError, match="has taken steps"):
        train(model, make(model, optimizer=optimizer, independent_start=False)[2])
    with pytest.warns(UserWarning, match="already beat chance"):
        train(model, make(model, independent_start=False, losses=losses)[2], 1)


def test_certified_weights_without_their_ledger():
    model, _, certifier = make()
    fresh = normed()
    fresh.load_state_dict(train(model, certifier, 1).predictor().state_dict())
    assert "without their ledger" in why_void(make(fresh, independent_start=False)[2])


def test_weights_that_are_shifted_for_the_next_batch_and_put_back_before_the_step():
    model, _, certifier = make()
    first = model[0].bias.detach().clone()
    with pytest.raises(InputError, match=r"parameter '0\.bias'"):
        for number, (x, y) in enumerate(certifier.batches()):
            F.cross_entropy(model(x), y).backward()
            model[0].bias.data.copy_(first + model[0].bias.grad * (number == 0))
            certifier.step()


@pytest.mark.parametrize("edit", ["indices", "one label", "eval_set"])
def test_rows_that_are_shuffled_or_edited_during_the_run(edit):
    rows, plain = Subset(blobs(120), list(range(120))), blobs(120)
    model, _, certifier = make(data=rows, eval_set=plain if edit == "eval_set" else None)
    train(model, certifier, 2)
    if edit == "indices":
        rows.indices.reverse()
    else:
        labels = (plain if edit == "eval_set" else rows.dataset).tensors[1]
        labels[7] = (labels[7] + 1) % 3
    assert "shuffled or edited" in why_void(certifier)


def test_moving_a_batch_or_asking_for_its_shape_is_no_use_of_it():
    (model, _, certifier), (x, y) = make(), blobs(120).tensors
    with pytest.raises(InputError, match="was not computed from the batch"):
        for inputs, labels in certifier.batches(1):
            inputs, labels = inputs.to("cpu").float().view(len(inputs), -1), labels.long()
            F.cross_entropy(model(x), y).div(inputs.shape[0] + labels.size(0)).backward()
            certifier.step()

    model, _, certifier = make()
    for inputs, labels in certifier.batches():
        F.cross_entropy(model(inputs.clone().flatten(1)), labels.int().long()).backward()
        certifier.step()
    other, _, plain = make()
    assert certifier.report() == train(other, plain).report()


def test_a_batch_that_is_read_but_not_trained_on():
    (model, _, certifier), (x, y) = make(mlp()), blobs(120).tensors
    with pytest.raises(InputError, match="same gradient"):
        for _, labels in certifier.batches():
            labels.tolist()
            F.cross_entropy(model(x), y).backward()
            certifier.step()


@pytest.mark.slow
def test_a_compiled_function_may_take_the_batch():
    model, _, certifier = make(mlp())
    loss = torch.compile(lambda x, y: F.cross_entropy(model(x.flatten(1)), y), backend="eager")
    for x, y in certifier.batches(3):
        loss(x.clone(), y.to("cpu")).backward()
        certifier.step()
    assert certifier.report().bounds


@pytest.mark.filterwarnings("ignore:The epoch parameter")
def test_a_loss_in_the_place_of_a_schedulers_epoch():
    def run(epoch_of):
        model, optimizer, certifier = make()
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.9)
        for x, y in certifier.batches():
            (loss := F.cross_entropy(model(x), y)).backward()
            if certifier.step():
                scheduler.step(epoch_of(certifier.steps, loss.item()))
        return certifier.report()

    assert run(lambda step, _: step / 4).bounds
    with pytest.raises(InputError, match="follows the training loss"):
        run(lambda _, loss: loss)


def test_a_sorting_collate_fn_is_named_and_its_remedy_works():
    def sort(rows):
        return default_collate(sorted(rows, key=lambda row: float(row[0][0])))

    loader = DataLoader(blobs(120), 8, collate_fn=sort)
    with pytest.raises(InputError, match="collate_fn that sorts"):
        make(loader=loader)
    model, _, certifier = make(loader=loader, eval_set=DataLoader(loader.dataset))
    assert train(model, certifier, 1).report().bounds


def test_inputs_that_only_the_training_step_can_reshape():
    x, y = blobs(120).tensors
    with pytest.raises(InputError, match=r"as the loader gives them.*losses="):
        make(data=TensorDataset(x.view(-1, 2, 2), y))
