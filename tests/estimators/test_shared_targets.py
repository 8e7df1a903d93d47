"""Targets that share their memory with inputs that the predictor overwrites."""

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

import itgen
from itgen.core.examples import Examples


@pytest.mark.parametrize("form", [np.array, torch.tensor])
def test_an_imputer_is_scored_against_the_values_that_it_replaces(form):
    def impute(table):
        table[:, 2] = table[:, 0]
        return table[:, 2]

    rows = np.random.default_rng(0).normal(size=(100, 3))
    table = form(rows)
    bound = itgen.certify_held_out(impute, table, table[:, 2], cap=2)
    assert bound.error == pytest.approx(np.abs(rows[:, 2] - rows[:, 0]).clip(max=2).mean())


def test_a_collated_tensor_that_is_both_input_and_target_is_parted():
    def collate(rows):
        return [torch.stack([row[0] for row in rows])] * 2

    examples = Examples(TensorDataset(torch.ones(4, 2)), collate_fn=collate)
    inputs, targets = examples.gather(np.arange(4))
    inputs.zero_()
    assert targets.all()
