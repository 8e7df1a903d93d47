"""Groups and claims in a loop of the user's own."""

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

import itgen
from tests.certifier.problems import make, train
from tests.helpers import blobs, mlp


def test_a_group_stays_in_one_fold_or_is_reserved_whole():
    groups = np.random.default_rng(0).permutation(np.arange(40).repeat(np.arange(40) % 5 + 1))
    inputs, labels = blobs(120).tensors
    inputs[:, 3] = torch.arange(120) / 128
    model, _, certifier = make(data=TensorDataset(inputs, labels), groups=groups, steps=12)
    folds, read = {}, set()
    for number, (x, y) in enumerate(certifier.batches()):
        rows = (x[:, 3] * 128).long().tolist()
        read.update(rows)
        assert all(folds.setdefault(group, number % 4) == number % 4 for group in groups[rows])
        torch.nn.functional.cross_entropy(model(x), y).backward()
        certifier.step()
    report = certifier.report()
    assert report.grouped and report.n == len(folds) == 36 < len(read)
    wrong = (certifier.predictor()(inputs).argmax(1) != labels).numpy()
    assert report.train_error == pytest.approx(np.mean([wrong[groups == k].mean() for k in folds]))


def test_claims_count_only_the_certified_rows_and_last_across_a_resume():
    marked, (inputs, labels) = np.arange(120) % 2 == 0, blobs(120).tensors
    model, _, certifier = make(claims=["recall/1", itgen.Claim("even", given=marked)])
    report = train(model, certifier).report()
    rows = certifier._setting.rows.certified
    wrong = (certifier.predictor()(inputs).argmax(1) != labels).numpy()[rows]
    assert report.claims["even"].train == pytest.approx(wrong[marked[rows]].mean())
    assert report.claims["recall/1"].train == pytest.approx(1 - wrong[labels[rows] == 1].mean())
    assert report.bounds["certificate"].delta == 0.05 / 3
    with pytest.raises(itgen.InputError, match="counted with claims="):
        make(claims=["recall/1"])[2].load_state_dict(certifier.state_dict())


@pytest.mark.slow
def test_with_losses_a_claim_can_only_pick_rows():
    def losses(model, batch):
        return (model(batch[0]).argmax(1) != batch[1]).double()

    model, _, certifier = make(
        mlp(), losses=losses, claims=[itgen.Claim("few", given=np.arange(120) < 9)]
    )
    assert train(model, certifier, 1).report().claims["few"].n == 9
    with pytest.raises(itgen.InputError, match="can only pick rows"):
        make(losses=losses, claims=["recall"])
