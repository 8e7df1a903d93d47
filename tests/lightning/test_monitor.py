import importlib
import math
import random

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    TensorDataset,
)

import itgen
from itgen.core import provenance
from itgen.errors import collected_warnings
from itgen.lightning import Monitor, SGLDModule
from tests.helpers import blobs, flat, logged, make_accountant, make_trainer, mlp, train


class Hooks:
    def __init__(self, *middle, plateau=False):
        super().__init__()
        self.model, self.plateau = mlp(*middle, dtype=torch.float32), plateau
        self.squared_norms = []

    def training_step(self, batch, index):
        loss = F.cross_entropy(self.model(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def on_before_optimizer_step(self, optimizer):
        self.squared_norms.append(float(flat(p.grad for p in self.parameters()).square().sum()))

    def configure_optimizers(self):
        optimizer = itgen.SGLD(self.parameters(), lr=0.2, noise_std=0.1, seed=0)
        if not self.plateau:
            return optimizer
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "loss"}


class Own(Hooks, pl.LightningModule):
    pass


def fit(module, folder, package="pytorch_lightning", ckpt_path=None, loader=None, **options):
    monitor = Monitor()
    trainer = make_trainer(folder, package, callbacks=[monitor], **{"max_epochs": 2} | options)
    loader = loader or DataLoader(blobs(dtype=torch.float32), batch_size=10)
    trainer.fit(module, loader, ckpt_path=ckpt_path)
    return monitor.report(), trainer


@pytest.mark.parametrize("package", ["pytorch_lightning", "lightning.pytorch"])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_bounds_follow_accumulation_and_the_trainers_clipping(package, precision, tmp_path):
    module = type("Own", (Hooks, importlib.import_module(package).LightningModule), {})()
    options = {"accumulate_grad_batches": 4, "gradient_clip_val": 0.5, "precision": precision}
    report, _ = fit(module, tmp_path, package, **options)
    assert (report.n, report.steps, set(report.bounds)) == (60, 4, {"pensia", "gradient_norm"})
    expected = sum(4 * min(square, 0.25) / 2 for square in module.squared_norms)
    assert report.bounds["gradient_norm"].information == pytest.approx(expected, rel=1e-4)
    assert report.bounds["pensia"].information == pytest.approx(4 * 25.5 * math.log1p(1 / 51))
    assert "Accountant" in report.unavailable["certificate"]
    assert [step for step, _ in logged(tmp_path)["gap_bound/pensia"]] == [1, 2, 3, 4]


def test_a_full_checkpoint_carries_the_ledger(tmp_path):
    _, trainer = fit(Own(), tmp_path, max_epochs=1)
    trainer.save_checkpoint(path := tmp_path / "full.ckpt")
    assert torch.load(path, weights_only=True)["optimizer_states"][0]["ledger"]
    resumed, _ = fit(Own(), tmp_path, ckpt_path=path)
    assert resumed.bounds
    assert resumed == fit(Own(), tmp_path)[0]


@pytest.mark.parametrize("route", ["second fit", "weights only"])
def test_weights_without_their_ledger_get_no_bound(route, tmp_path):
    _, trainer = fit(module := Own(), tmp_path)
    if route == "weights only":
        trainer.save_checkpoint(path := tmp_path / "weights.ckpt", weights_only=True)
        provenance._known.clear()  # as in a new process
        module = Own.load_from_checkpoint(path)
    report, _ = fit(module, tmp_path)
    assert "without their ledger" in report.unavailable["gradient_norm"]


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: Own(nn.BatchNorm1d(6)), "batch normalization"),
        (lambda: Own(plateau=True), "metric"),
    ],
)
def test_a_broken_condition_is_named_and_nothing_is_logged(build, cause, tmp_path):
    report, _ = fit(build(), tmp_path)
    assert cause in report.unavailable["gradient_norm"]
    assert not any(tag.startswith("gap_bound") for tag in logged(tmp_path))


@pytest.mark.parametrize(("scale", "skips"), [(1.0, False), (2.0**20, True)])
def test_a_step_that_the_scaler_skips_leaves_no_bound(scale, skips, tmp_path):
    scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    plugin = pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    report, _ = fit(Own(), tmp_path, plugins=[plugin])
    assert (0 < report.steps < 12) == skips
    assert ("skipped a step" in report.unavailable.get("gradient_norm", "")) == skips


def test_n_is_not_guessed_when_the_sampler_may_leave_rows_out(tmp_path):
    loader = DataLoader(blobs(dtype=torch.float32), 5, sampler=SubsetRandomSampler(range(10)))
    with pytest.raises(itgen.InputError, match=r"Monitor\(n="):
        fit(Own(), tmp_path, loader=loader)


@pytest.mark.parametrize(
    ("options", "read"),
    [
        ({"sampler": RandomSampler(range(10))}, "10 rows"),
        ({"batch_sampler": BatchSampler(SequentialSampler(range(60)), 5, False)}, "2 batches"),
        ({"batch_sampler": BatchSampler(RandomSampler(range(60)), 5, False)}, None),
    ],
)
def test_a_sampler_that_reads_a_fixed_part_is_warned_of(options, read, tmp_path):
    loader = DataLoader(blobs(dtype=torch.float32), **options)
    with collected_warnings():
        report, _ = fit(Own(), tmp_path, loader=loader, limit_train_batches=2)
    assert [f"first {read}" in message for message in report.warnings] == [True] * bool(read)


def test_early_stopping_leaves_no_bound(tmp_path):
    callbacks = [pl.callbacks.EarlyStopping("loss"), monitor := Monitor()]
    loader = DataLoader(blobs(dtype=torch.float32), batch_size=10)
    make_trainer(tmp_path, callbacks=callbacks, max_epochs=1).fit(Own(), loader)
    assert "EarlyStopping" in monitor.report().unavailable["gradient_norm"]


class Memorizer(pl.LightningModule):
    def __init__(self, *, prototypes=False, **options):
        super().__init__()
        self.layer, self.means = nn.Linear(200, 2), torch.zeros(2, 200)
        self.prototypes, self.options = prototypes, options

    def forward(self, x):
        return self.layer(x) + x @ self.means.T

    def training_step(self, batch, index):
        if self.prototypes:
            self.means = F.one_hot(batch[1], 2).float().T @ batch[0]
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return itgen.SGLD(self.parameters(), lr=1, noise_std=0.01, seed=0, **self.options)


def coins(seed=0):
    torch.manual_seed(seed)
    return TensorDataset(torch.randn(100, 200), torch.randint(2, (100,)))


class Cycled(Dataset):
    def __init__(self, place):
        self.rows, self.place = coins(), place

    def __len__(self):
        return 500

    def __getitem__(self, index):
        return self.rows[self.place(index)]


def warnings_of(module, rows, folder, **options):
    report, _ = fit(module, folder, loader=DataLoader(rows, 50), max_epochs=1, **options)
    return " ".join(report.warnings)


@pytest.mark.parametrize(
    ("place", "said"),
    [(lambda k: k % 100, "400 of the 500"), (lambda _: random.randrange(100), "at random")],
)
def test_repeated_rows_are_warned_of(place, said, tmp_path):
    assert said in warnings_of(Memorizer(), Cycled(place), tmp_path)


def test_what_learns_beside_the_optimizer_is_warned_of(tmp_path):
    rows, module = coins(), Memorizer()
    assert not warnings_of(Memorizer(), rows, tmp_path)
    assert "plain attribute" in warnings_of(Memorizer(prototypes=True), rows, tmp_path)
    module.layer.weight.data = F.one_hot(rows.tensors[1], 2).float().T @ rows.tensors[0] / 100
    assert "already beat chance" in warnings_of(module, rows, tmp_path)


def test_an_epoch_of_only_the_first_batches_is_warned_of(tmp_path):
    assert "first batch in" in warnings_of(Memorizer(), coins(), tmp_path, limit_train_batches=1)


def test_a_start_is_not_independent_of_the_rows_that_it_was_just_trained_on(tmp_path):
    rows, module = coins(), Memorizer(independent_start=True)
    assert not warnings_of(module, coins(1), tmp_path) + warnings_of(module, rows, tmp_path)
    optimizer = module.configure_optimizers()
    assert not itgen.Accountant(module, optimizer, rows, loss_fn=F.cross_entropy).report().bounds
    assert "these very rows" in warnings_of(module, rows, tmp_path)

    alone = module.configure_optimizers()
    module.training_step(rows.tensors, 0).backward()
    alone.step()
    assert "does not see the rows" in alone.report(n=100).warnings[0]
    assert "does not see the rows" in warnings_of(module, rows, tmp_path)


def test_a_start_is_checked_after_the_modules_own_hooks(tmp_path):
    x, y = coins().tensors

    class Late(Memorizer):
        def on_train_start(self):
            self.layer.weight.data = F.one_hot(y, 2).float().T @ x / 100

        def on_after_batch_transfer(self, batch, index):
            return (batch[0] - 128.0) / 20, batch[1]

    rows = TensorDataset((20 * x + 128).to(torch.uint8), y)
    assert "already beat chance" in warnings_of(Late(), rows, tmp_path)


def test_a_module_that_cannot_be_tried_gets_a_note(tmp_path):
    assert any("could not call" in note for note in fit(Own(), tmp_path, max_epochs=1)[0].notes)


def test_an_n_above_the_number_of_rows_is_warned_of(tmp_path):
    trainer = make_trainer(tmp_path, callbacks=[monitor := Monitor(n=101)], max_epochs=1)
    trainer.fit(Memorizer(), DataLoader(coins(), 100))
    assert "has 100 rows" in monitor.report().warnings[0]


@pytest.mark.parametrize("task", ["regression", "tagging", "tuple", "unknown"])
def test_a_trained_start_is_found_or_noted_whatever_the_task(task, tmp_path):
    x, y = coins().tensors
    targets, shaped = {
        "regression": (y + 5.0, lambda z: z[:, 1] - z[:, 0] + 5.5),
        "tagging": (y[:, None].repeat(1, 3), lambda z: z[..., None].expand(-1, -1, 3)),
        "tuple": (y, lambda z: (z, z[:, :1])),
        "unknown": (y[:, None].repeat(1, 3), lambda z: z),
    }[task]

    class Shaped(Memorizer):
        def forward(self, x):
            return shaped(self.layer(x))

        def training_step(self, batch, index):
            return self.layer(batch[0]).mean()

    (module := Shaped()).layer.weight.data = F.one_hot(y, 2).float().T @ x / 400
    report, _ = fit(module, tmp_path, loader=DataLoader(TensorDataset(x, targets), 50), max_steps=1)
    assert any("beat chance" in text for text in report.warnings) == (task != "unknown")
    assert any("could not score" in text for text in report.notes) == (task == "unknown")


@pytest.mark.parametrize("given", [False, True])
def test_a_regression_is_warned_of_unless_its_loss_is_given(given, tmp_path):
    class Regressor(Memorizer):
        def training_step(self, batch, index):
            return F.mse_loss(self(batch[0]), batch[1])

    own = itgen.EvaluatedLoss(lambda outputs, y: (outputs - y).abs().sum(1), sub_gaussian=9)
    monitor = Monitor(evaluated_loss=own) if given else Monitor()
    rows = TensorDataset(coins().tensors[0], torch.randn(100, 2))
    make_trainer(tmp_path, callbacks=[monitor], max_steps=1).fit(Regressor(), DataLoader(rows, 50))
    report = monitor.report()
    assert ["wider range" in text for text in report.warnings] == [True] * (not given)
    assert any("between 0 and 1" in note for note in report.notes) != given


class Impatient(pl.Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.global_step == 2


@pytest.mark.parametrize("by", ["callback", "timer", "steps"])
@pytest.mark.parametrize("monitored", [True, False])
def test_a_stop_by_the_users_own_code_is_warned_of(monitored, by, tmp_path):
    options = {"timer": {"max_time": {"microseconds": 1}}, "steps": {"max_steps": 2}}.get(by, {})
    callbacks = [Monitor()] * monitored + [Impatient()] * (by == "callback")
    trainer = make_trainer(tmp_path, callbacks=callbacks, **options)
    with collected_warnings() as shown:
        if monitored:
            trainer.fit(Own(), DataLoader(blobs(dtype=torch.float32), batch_size=10))
            report = callbacks[0].report()
        else:
            trainer.fit(module := SGLDModule(make_accountant(clip_norm=1), steps=5))
            report = module.report
    assert report.steps <= 2
    for messages in (shown, report.warnings):
        assert any("should_stop" in message for message in messages) == (by == "callback")


@pytest.mark.parametrize("later", [60, 10])
def test_a_training_set_that_changes_its_size_is_warned_of(later, tmp_path):
    class Reloading(Own):
        def train_dataloader(self):
            return DataLoader(blobs(later if self.current_epoch else 60, dtype=torch.float32), 30)

    options = {"max_epochs": 2, "reload_dataloaders_every_n_epochs": 1}
    with collected_warnings() as shown:
        make_trainer(tmp_path, callbacks=[Monitor()], **options).fit(Reloading())
    assert ["changed its size" in message for message in shown] == [True] * (later != 60)


def test_a_loader_that_reads_whole_batches_is_no_cause_for_a_warning(tmp_path):
    batches = BatchSampler(RandomSampler(range(60)), 10, False)
    loader = DataLoader(blobs(dtype=torch.float32), batch_size=None, sampler=batches)
    assert not fit(Own(), tmp_path, loader=loader)[0].warnings


@pytest.mark.parametrize("high", [0.5, 100])
@pytest.mark.parametrize("monitored", [True, False])
def test_a_range_is_tried_where_no_certificate_checks_it(monitored, high, tmp_path):
    class Callable(Own):
        def forward(self, x):
            return self.model(x)

    loss = itgen.EvaluatedLoss(nn.CrossEntropyLoss(reduction="none"), low=0, high=high)
    with collected_warnings():
        if monitored:
            trainer = make_trainer(tmp_path, callbacks=[Monitor(evaluated_loss=loss)], max_steps=2)
            trainer.fit(Callable(), DataLoader(blobs(dtype=torch.float32), 10))
            report = trainer.callbacks[0].report()
        else:
            report = train(make_accountant(evaluated_loss=loss), 1).report(evaluate=False)
    assert ["not in [0, 0.5]" in text for text in report.warnings] == [True] * (high < 1)
