"""The group as the example, and class weights that clipping leaves alone."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Subset, TensorDataset

import itgen
from itgen.core.groups import Grouping, by_example
from itgen.errors import collected_warnings
from tests.helpers import blobs, flat, looped_gradients, make_accountant, mlp, train

GROUPS = np.random.default_rng(0).permutation(np.arange(8).repeat([1, 2, 3, 4, 5, 9, 11, 25]))


def wide():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 500), nn.Tanh(), nn.Linear(500, 3)).double()


def example_gradients(model, data, groups, clip_norm, class_weights):
    """By plain backward passes: w̄ times the clipped, weighted mean of each group's gradients."""
    rows = looped_gradients(model, *data.tensors)
    weights = torch.tensor(class_weights or [1, 1, 1], dtype=torch.float64)[data.tensors[1]]
    weights, found = weights / max(class_weights or [1]), []
    for name in dict.fromkeys(groups.tolist()):
        own = torch.from_numpy(groups == name)
        mean = weights[own] @ rows[own] / weights[own].sum()
        found.append(weights[own].mean() * mean * min(1, (clip_norm or np.inf) / mean.norm()))
    return torch.stack(found)


@pytest.mark.slow
@pytest.mark.parametrize("grouped", [True, False])
@pytest.mark.parametrize(
    ("build", "options"),
    [
        (mlp, {"clip_norm": 0.4}),
        (mlp, {"clip_norm": 0.4, "class_weights": [1, 8, 2], "chunk_size": 7}),
        (wide, {"clip_norm": 3.0, "class_weights": [1, 8, 2], "chunk_size": 16}),
        (mlp, {"example_norms": False, "class_weights": [1, 8, 2], "chunk_size": 7}),
    ],
)
def test_a_step_sums_the_clipped_means_of_its_examples(build, options, grouped):
    model, data, groups = build(), blobs(), GROUPS if grouped else np.arange(60)
    settings = [options.get(key) for key in ("clip_norm", "class_weights")]
    expected = example_gradients(model, data, groups, *settings)
    accountant = make_accountant(model, data, groups=groups if grouped else None, **options)
    accountant.backward(next(accountant.batches(1)))
    found = flat(p.grad for p in model.parameters())
    torch.testing.assert_close(found, expected.mean(0), rtol=1e-4, atol=1e-6)

    accountant.optimizer.step()
    report = accountant.report()
    assert (report.n, report.grouped) == (len(expected), grouped)
    if "clip_norm" in options:
        # At full batches this is Σ‖h_i‖²/2, with h = η·g/(b·σ).
        nats = float((expected * 0.3 / (len(expected) * 0.05)).square().sum() / 2)
        assert report.bounds["subsampled_measured"].information == pytest.approx(nats, rel=1e-2)
        assert sum(x for _, x in accountant.memorized()) == pytest.approx(nats, rel=1e-4)


@pytest.mark.slow
def test_copies_within_a_group_change_nothing():
    data, copies = blobs(), np.arange(60).repeat(np.random.default_rng(0).integers(1, 9, 60))
    options = {"sampling": "poisson", "batch_size": 20, "clip_norm": 1.0, "claims": ["recall"]}
    plain = train(make_accountant(mlp(), data, **options), 5).report()
    grouped = make_accountant(mlp(), Subset(data, copies), groups=copies, **options)
    report = train(grouped, 5).report()
    assert (report.n, report.warnings) == (60, ())
    for name, bound in plain.bounds.items():
        assert report.bounds[name].risk == pytest.approx(bound.risk)
    for name, claim in plain.claims.items():
        assert report.claims[name].to_dict() == pytest.approx(claim.to_dict())


def patients(seed, count=60, visits=40):
    """Each has a mark of their own and a coin for a label, so any model errs on half."""
    generator = torch.Generator().manual_seed(seed)
    groups = torch.arange(count).repeat_interleave(visits)
    marks = F.one_hot(groups).float() + 0.01 * torch.randn(len(groups), count, generator=generator)
    return TensorDataset(marks, torch.randint(2, (count,), generator=generator)[groups]), groups


@pytest.mark.slow
def test_coin_labels_for_each_group_keep_the_certificate_above_a_half():
    def certificate(seed, noise, grouped):
        (data, groups), model = patients(seed), nn.Linear(60, 2)
        nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
        sgld = {"lr": 30.0, "noise_std": noise, "seed": seed}
        accountant = make_accountant(model, data, sgld, groups=groups if grouped else None, folds=8)
        return train(accountant, 3).report().bounds["certificate"].risk

    assert certificate(0, 0.3, grouped=False) < 0.45
    assert min(certificate(seed, (0.1, 0.3, 1)[seed % 3], True) for seed in range(6)) >= 0.5


def test_evaluation_and_the_memorized_go_by_group():
    accountant = train(make_accountant(groups=[f"p{k}" for k in GROUPS], clip_norm=1.0), 2)
    inputs, labels = blobs().tensors
    wrong = (accountant.predictor()(inputs).argmax(1) != labels).numpy()
    expected = np.mean([wrong[k == GROUPS].mean() for k in range(8)])
    assert accountant.evaluate() == accountant.evaluate(blobs(), groups=GROUPS)
    assert accountant.evaluate() == pytest.approx(expected) != wrong.mean()
    firsts = np.unique(GROUPS, return_index=True)[1]
    assert sorted(row for row, _ in accountant.memorized()) == sorted(firsts)


def test_a_group_counts_for_a_condition_only_if_one_of_its_rows_meets_it():
    values = np.array([1, np.nan, np.nan, 0, 1, np.nan])
    means = by_example(values, Grouping(list("abbaac"), 6))
    np.testing.assert_allclose(means, [2 / 3, np.nan, np.nan])


def test_rows_shared_between_groups_are_warned_of_or_refused():
    inputs, labels = blobs().tensors
    with collected_warnings() as warnings:
        doubled = TensorDataset(inputs.repeat(2, 1), labels.repeat(2))
        make_accountant(data=doubled, groups=np.arange(120) // 2)
    assert "60 of the 120 training rows equal a row of another group" in warnings[0]
    with pytest.raises(itgen.InputError, match="repeats an index"):
        make_accountant(data=Subset(blobs(), [0, 1, 2, 0]), groups=[0, 0, 1, 1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": GROUPS[1:]}, "each of the 60 rows"),
        ({"groups": [np.nan, *GROUPS[1:]]}, "row 0 has no group"),
        ({"groups": [0] * 60}, "number of groups"),
        ({"groups": GROUPS, "folds": 9}, "more than the 8 groups"),
        ({"groups": GROUPS, "batch_size": 9, "sampling": "shuffle"}, "batch_size"),
        ({"groups": GROUPS, "partners": blobs(seed=1)}, "cannot be paired with groups"),
        ({"class_weights": "balanced"}, "rows that are not in the training set"),
        ({"class_weights": [1, 2]}, "from 0 to 1"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(itgen.InputError, match=message):
        make_accountant(**options)


@pytest.mark.parametrize(
    "change", [{"groups": np.roll(GROUPS, 1)}, {"groups": None}, {"class_weights": [1, 2, 3]}]
)
def test_a_resumed_run_keeps_its_groups_and_weights(change):
    first = train(make_accountant(groups=GROUPS), 1)
    second = make_accountant(**{"groups": GROUPS} | change)
    with pytest.raises(itgen.InputError, match="steps so far were counted with"):
        second.optimizer.load_state_dict(first.optimizer.state_dict())
