"""Weights that were just trained are known again, however the second run describes the rows."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Subset, TensorDataset

import itgen
from itgen.core.examples import Examples
from itgen.core.seen_rows import SeenRows
from itgen.errors import collected_warnings
from tests.certifier import problems
from tests.helpers import blobs, make_accountant, mlp, train

ROWS, VOUCHED = blobs(120), {"independent_start": True}


def wrong(model, batch):
    return model(batch[0]).argmax(1) != batch[1]


def by_accountant(model, data=ROWS, **options):
    with collected_warnings():
        return train(make_accountant(model, data, VOUCHED, **options), 1).report()


def by_certifier(model, data=ROWS, **options):
    with collected_warnings():
        return problems.train(model, problems.make(model, data, steps=1, **options)[2]).report()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("second", "options"),
    [
        (by_accountant, {"groups": np.arange(120) // 2}),
        (by_accountant, {"data": [(x.float(), int(y)) for x, y in ROWS]}),
        (by_certifier, {"groups": np.arange(120) // 2}),
        (by_certifier, {"losses": wrong}),
        (by_certifier, {"data": Subset(ROWS, range(120))}),
        (by_certifier, {"eval_set": TensorDataset(2 * ROWS.tensors[0], ROWS.tensors[1])}),
    ],
)
def test_the_same_rows_in_another_form_get_no_bound(second, options):
    assert by_accountant(model := mlp()).bounds
    assert "these very rows" in second(model, **options).unavailable["certificate"]


@pytest.mark.parametrize("shared", [0, 10])
def test_rows_that_overlap_are_warned_of(shared):
    by_accountant(model := mlp(), Subset(ROWS, range(60)))
    report = by_accountant(model, Subset(ROWS, range(60 - shared, 120)))
    assert "certificate" in report.bounds
    assert ["equal some of these" in text for text in report.warnings] == [True] * bool(shared)


@pytest.mark.parametrize(("start", "stop"), [(0, 300), (15_000, 35_000), (20_000, 40_000)])
def test_a_sample_of_hashes_shows_the_overlap_of_large_sets(start, stop):
    rows = blobs(40_000)
    first, second = (
        SeenRows.of(Examples(Subset(rows, part)), str(part))
        for part in (range(20_000), range(start, stop))
    )
    assert not second.are(first) and second.overlap(first) == (start < 20_000)


@pytest.mark.parametrize(("shared", "notable"), [(9, False), (11, True)])
def test_an_overlap_counts_from_two_in_a_hundred_rows(shared, notable):
    rows = blobs(1000)
    parts = range(500), range(500 - shared, 1000 - shared)
    first, second = (SeenRows.of(Examples(Subset(rows, part)), str(part)) for part in parts)
    assert second.overlap(first) == notable


@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.numpy])
def test_a_part_of_a_dataset_is_known_as_held_out_rows(convert):
    part = Subset(ROWS, range(0, 120, 2))
    by_accountant(model := mlp(), part, groups=np.arange(60) // 2)
    with pytest.warns(UserWarning, match="they are not held out"):
        itgen.certify_held_out(model, *map(convert, part[:]))
    assert not itgen.certify_held_out(model, *map(convert, ROWS[1::2])).warnings


@pytest.mark.slow
def test_a_posteriors_mean_is_known_as_trained_and_its_frozen_layers_are_not():
    body = mlp()[0].requires_grad_(False)
    posterior = itgen.pacbayes.GaussianNetwork(
        nn.Sequential(body, nn.Linear(6, 3)).double(), classes=3
    )
    itgen.pacbayes.Learner(posterior, ROWS.tensors, independent_prior=True).fit(2)
    assert "just trained" in by_accountant(posterior.mean_network()).warnings[0]
    fresh = nn.Sequential(body.requires_grad_(), nn.Linear(6, 3)).double()
    assert not by_accountant(fresh).warnings
