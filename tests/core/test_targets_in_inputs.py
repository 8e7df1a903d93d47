"""Targets that find their way into the model's inputs."""

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset, default_collate

from itgen.core.calling import split_batch
from itgen.pacbayes import GaussianNetwork, Learner
from tests.certifier.problems import make
from tests.helpers import blobs, make_accountant, mlp
from tests.lightning import learners


@pytest.mark.parametrize("by_class", [False, True])
@pytest.mark.parametrize("way", ["accountant", "certifier", "pacbayes"])
def test_a_collate_fn_that_reads_the_labels_is_warned_of(way, by_class, recwarn):
    def collate_fn(rows):
        x, y = default_collate(rows)
        return x + y[:, None] * by_class, y

    if way == "accountant":
        make_accountant(collate_fn=collate_fn)
    elif way == "certifier":
        make(loader=DataLoader(blobs(120), 8, collate_fn=collate_fn))
    else:
        Learner(GaussianNetwork(mlp(), classes=3, collate_fn=collate_fn), blobs())
    assert any("WITHOUT THE TARGETS" in str(x.message) for x in recwarn) == by_class


def test_so_is_a_batch_hook(tmp_path):
    class Leaking(learners.Learner):
        def on_after_batch_transfer(self, batch, index):
            return batch[0] + batch[1][:, None], batch[1]

    with pytest.warns(UserWarning, match="WITHOUT THE TARGETS"):
        learners.fit(tmp_path, Leaking(), max_steps=1, enable_checkpointing=False)


def test_a_forecaster_that_is_given_its_targets_is_warned_of_though_they_look_like_inputs():
    def losses(model, batch):
        return (model(batch[0] + batch[1]) - batch[1]).abs().mean(1).clamp(max=1)

    windows = TensorDataset(*torch.randn(2, 120, 4, generator=torch.Generator().manual_seed(0)))
    with pytest.warns(UserWarning, match="teacher forcing.*another input"):
        make(torch.nn.Linear(4, 4), windows, losses=losses)


def test_a_second_key_for_the_label_is_no_input():
    assert split_batch({"x": 0, "label": 1, "labels": 2}) == ({"x": 0}, 2)


@pytest.mark.parametrize("row", [7, 500, 998])
def test_a_leak_in_one_row_of_a_thousand_is_found(row):
    def collate_fn(rows):
        x, y = default_collate(rows)
        return x + (y == 2)[:, None], y

    data = blobs(1000, classes=2)
    data.tensors[1][row] = 2
    with pytest.warns(UserWarning, match="WITHOUT THE TARGETS"):
        make_accountant(data=data, collate_fn=collate_fn)


class Coder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.ModuleDict({"main": mlp(), "further": mlp()})

    def decode(self, x, y):
        return self.net["main"](x + y[:, None]), self.net["further"](x)


def test_targets_are_followed_through_methods_and_past_a_further_head():
    with pytest.warns(UserWarning, match="teacher forcing"):
        make(Coder(), losses=lambda m, batch: (m.decode(*batch)[0].argmax(1) != batch[1]).double())


def test_a_nan_output_of_an_inner_layer_counts_as_an_error():
    def losses(model, batch):
        return (model.net["main"](batch[0].sqrt())[:, 0].abs() > 99).double()

    data = blobs(120)
    gaps = (data.tensors[0] < 0).any(1).double().mean().item()
    assert make(Coder(), data, losses=losses)[2].report().train_error == pytest.approx(gaps)
