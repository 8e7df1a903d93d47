"""Recall, precision and users' own claims, beside the error."""

import io
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.stats import norm
from sklearn.metrics import precision_score, recall_score
from torch import nn
from torch.utils.data import TensorDataset

import itgen
from itgen import Claim, EvaluatedLoss
from itgen.lightning import SGLDModule
from tests.helpers import blobs, make_accountant, make_trainer, train

COSTS = torch.tensor([[0.0, 1, 1], [5, 0, 1], [2, 2, 0]])


def cost(outputs, targets):
    return COSTS[targets, outputs.argmax(1)]


@pytest.mark.slow
def test_each_claim_is_measured_on_the_examples_that_meet_its_condition():
    data, test = blobs(300), blobs(200, seed=1)
    marked = np.arange(300) % 3 == 0
    claims = [
        *("error", "recall", "precision/2"),
        Claim("cost", loss=EvaluatedLoss(cost, low=0, high=5)),
        Claim("high", given=lambda inputs, outputs, targets: inputs[:, 3] > 0),
        Claim("marked", given=marked),
        Claim("nobody", given=np.zeros(300, bool)),
    ]
    accountant = train(make_accountant(data=data, claims=claims), 10)
    report, (inputs, labels) = accountant.report(), data.tensors
    outputs = accountant.predictor()(inputs)
    wrong = (outputs.argmax(1) != labels).double()
    expected = {
        f"recall/{k}": x
        for k, x in enumerate(recall_score(labels, outputs.argmax(1), average=None))
    } | {
        "precision/2": precision_score(labels, outputs.argmax(1), average=None)[2],
        "cost": float(cost(outputs, labels).mean()),
        "high": float(wrong[inputs[:, 3] > 0].mean()),
        "marked": float(wrong[marked].mean()),
        "nobody": None,
    }
    assert {name: x.train for name, x in report.claims.items()} == pytest.approx(expected)
    assert report.claims["recall/1"].n == (labels == 1).sum()
    assert report.claims["precision/2"].n == (outputs.argmax(1) == 2).sum()
    assert 0 < report.claims["recall/0"].at_least < expected["recall/0"]
    assert expected["cost"] < report.claims["cost"].at_most < 5
    assert (report.claims["nobody"].at_most, report.claims["nobody"].vacuous) == (1, True)

    on_test = accountant.measure_claims(test)
    predicted = accountant.predictor()(test.tensors[0]).argmax(1)
    assert on_test["recall/1"] == pytest.approx(
        recall_score(test.tensors[1], predicted, average=None)[1]
    )
    assert on_test["marked"] is None
    assert "recall/0" in str(report) and "<td>precision/2</td>" in report._repr_html_()


def test_the_error_pays_its_share_whether_or_not_the_claims_are_stated():
    accountant = train(make_accountant(claims=["recall"], delta=0.2, candidates=2), 3)
    alone = train(make_accountant(delta=0.05, candidates=2), 3).report().bounds["certificate"]
    report = accountant.report()
    certificate = report.bounds["certificate"]
    assert certificate.risk == pytest.approx(alone.risk)
    assert "shares a delta of 0.2 equally with 3 further claims" in certificate.conditions
    shares = [certificate.delta, *(claim.delta for claim in report.claims.values())]
    assert shares == pytest.approx([0.05] * 4) and sum(shares) <= 0.2
    assert accountant.report(claims=False).bounds["certificate"] == certificate


@pytest.mark.slow
def test_asking_again_or_resuming_gives_no_second_chance():
    options = {"data": blobs(200), "folds": 20, "claims": ["recall/0", "precision/0"]}
    first = train(make_accountant(**options), 2)
    torch.save(first.optimizer.state_dict(), stored := io.BytesIO())
    state = torch.load(io.BytesIO(stored.getvalue()), weights_only=True)
    again = make_accountant(**options | {"claims": ["precision/0", "error", "recall/0"]})
    again.model.load_state_dict(first.model.state_dict())
    again.optimizer.load_state_dict(state)
    claims = first.report().claims
    assert again.report().claims == pickle.loads(pickle.dumps(first)).report().claims == claims
    for others in ([], ["recall/0"], ["recall/1", "precision/0"]):
        with pytest.raises(itgen.InputError, match="counted with claims="):
            make_accountant(**options | {"claims": others}).optimizer.load_state_dict(state)


def test_the_rows_of_a_claim_cannot_be_changed_later():
    mask = np.arange(60) < 30
    accountant = train(make_accountant(claims=[Claim("part", given=mask)]), 1)
    mask[:10] = False
    assert accountant.report().claims["part"].n == 30
    other = make_accountant(claims=[Claim("part", given=mask)])
    with pytest.raises(itgen.InputError, match="counted with claims="):
        other.optimizer.load_state_dict(accountant.optimizer.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("claims", "message"),
    [
        (["f1"], "error, recall and precision"),
        (["recall/7"], "names none of the classes"),
        ([Claim("a"), Claim("a")], "two claims are named 'a'"),
        ([Claim("a", given=[True])], "1 booleans for 60 rows"),
        ([Claim("a", given=lambda x, o, y: x[:, 0])], "one boolean for each"),
        ([Claim("a", given=lambda x, o, y: x[:, 0] > x[:, 0].mean())], "depends on the others"),
    ],
)
def test_a_faulty_claim_is_refused_before_the_first_step(claims, message):
    with pytest.raises(itgen.InputError, match=message):
        accountant = make_accountant(claims=claims)
        accountant.backward(next(accountant.batches(1)))


def test_a_single_probability_has_two_classes():
    inputs, labels = blobs(200, classes=2).tensors
    model = nn.Sequential(nn.Linear(4, 1), nn.Sigmoid()).double()
    options = {"loss_fn": F.binary_cross_entropy, "claims": "precision"}
    data = TensorDataset(inputs, labels.double())
    accountant = train(make_accountant(model, data, {"independent_start": True}, **options), 10)
    expected = precision_score(labels, accountant.predictor()(inputs) > 0.5, average=None)
    assert [x.train for x in accountant.report().claims.values()] == pytest.approx(expected)


def test_a_module_states_its_claims_wherever_it_stops(tmp_path):
    accountant = make_accountant(claims=["recall/0"])
    module = SGLDModule(accountant, steps=6, test_set=blobs(seed=1), evaluate_every=2)
    make_trainer(tmp_path, max_steps=4).fit(module)
    measured = accountant.measure_claims(blobs(seed=1))["recall/0"]
    assert module.report.claims["recall/0"].measured == measured is not None


def overfitted(seed, targets, outputs, lr=1.0, **options):
    """On 200 rows with as many Gaussian inputs, the first of which `targets` may shift."""
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(200, 200, generator=generator, dtype=torch.float64)
    data = TensorDataset(inputs, targets(inputs, generator))
    model = nn.Linear(200, outputs, bias=False).double()
    nn.init.zeros_(model.weight)
    sgld = {"lr": lr, "noise_std": lr * (0.03, 0.15)[seed % 2], "seed": seed}
    accountant = train(make_accountant(model, data, sgld, folds=4, delta=0.2, **options), 2)
    return accountant.report(), model.weight.detach().numpy()


@pytest.mark.slow
def test_recall_and_precision_hold_together_against_their_true_values():
    def labels(inputs, generator):
        drawn = (torch.rand(200, generator=generator) < 0.3).long()
        inputs[:, 0] += 1.5 * (2 * drawn - 1)
        return drawn

    failures, naive_failures, strongest = 0, 0, 0
    for seed in range(8):
        report, weights = overfitted(seed, labels, 2, claims=["recall", "precision"])
        direction = weights[1] - weights[0]
        right = norm.cdf(1.5 * direction[0] / np.linalg.norm(direction))
        truth = {"recall/0": right, "recall/1": right}
        for k, share in enumerate((0.7, 0.3)):
            truth[f"precision/{k}"] = share * right / (share * right + (1 - share) * (1 - right))
        failures += any(report.claims[name].at_least > x for name, x in truth.items())
        naive_failures += any(report.claims[name].train - 0.1 > x for name, x in truth.items())
        strongest = max(strongest, report.claims["precision/0"].at_least)
    assert failures <= 1 and naive_failures >= 4 and strongest > 0.5


@pytest.mark.slow
def test_a_capped_error_holds_against_its_true_value():
    def capped(outputs, targets):
        return (outputs - targets).abs().clamp(max=2)

    def targets(inputs, generator):
        return inputs[:, :1] + 0.5 * torch.randn(200, 1, generator=generator, dtype=torch.float64)

    options = {"loss_fn": F.l1_loss, "evaluated_loss": EvaluatedLoss(capped, low=0, high=2)}
    margins, gaps = [], []
    for seed in range(8):
        report, weights = overfitted(seed, targets, 1, lr=0.3, **options)
        spread = np.hypot(np.linalg.norm(weights[0] - np.eye(200)[0]), 0.5)
        # E min(|N(0, spread²)|, 2)
        truth = 2 * spread * (norm.pdf(0) - norm.pdf(2 / spread)) + 4 * norm.sf(2 / spread)
        margins.append(report.bounds["certificate"].risk - truth)
        gaps.append(truth - report.train_error)
    assert 0 < min(margins) < 0.5 and max(gaps) > 0.15
