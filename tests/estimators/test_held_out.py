"""The held-out bound for any predictor, and for losses between 0 and 1."""

import math
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse, stats
from sklearn.tree import DecisionTreeClassifier
from torch import nn

import itgen
from itgen.errors import collected_warnings
from itgen.theory.generalization import held_out_mean_bound
from tests.helpers import blobs, make_accountant, train

GENERATOR = np.random.default_rng(0)
ROWS = GENERATOR.normal(size=(400, 2))
LABELS = (ROWS[:, 0] + 0.5 * GENERATOR.normal(size=400) > 0).astype(int)


def sign(rows):
    return (rows[:, 0] > 0).astype(int)


def linear():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Dropout(0.5))
    model[0].weight.data = torch.tensor([[-1.0, 0], [1, 0]])
    return model


@pytest.mark.parametrize("predictor", [sign, linear(), lambda x: x[:, :1] * [-1, 1]])
def test_labels_scores_and_modules_get_the_limits_of_clopper_and_pearson(predictor):
    claims = ["recall/1", "precision/0", itgen.Claim("upper", given=ROWS[:, 1] > 0)]
    bound = itgen.certify_held_out(predictor, ROWS, LABELS, 0.1, claims=claims, classes=[0, 1])
    wrong = sign(ROWS) != LABELS

    def limit(own):
        return stats.beta.isf(0.1 / 4, own.sum() + 1, (~own).sum())

    assert (bound.error, bound.n, bound.delta, bound.warnings) == (wrong.mean(), 400, 0.025, ())
    assert bound.risk == pytest.approx(limit(wrong))
    assert bound.claims["recall/1"].at_least == pytest.approx(1 - limit(wrong[LABELS == 1]))
    assert bound.claims["precision/0"].at_least == pytest.approx(1 - limit(wrong[sign(ROWS) == 0]))
    assert bound.claims["upper"].at_most == pytest.approx(limit(wrong[ROWS[:, 1] > 0]))


def test_an_estimator_brings_its_classes_and_takes_a_frame():
    frame, names = pd.DataFrame(ROWS, columns=["a", "b"]), np.array(["no", "yes"])[LABELS]
    tree = DecisionTreeClassifier(max_depth=1).fit(frame[:200], names[:200])
    bound = itgen.certify_held_out(tree, frame[200:], names[200:], claims=["recall"])
    assert list(bound.claims) == ["recall/no", "recall/yes"]
    assert bound.error == pytest.approx(1 - tree.score(frame[200:], names[200:]))


def test_texts_and_sparse_rows_are_searched_for_repeats_too():
    texts = [f"row {k // 2}" for k in range(20)]
    for inputs in (texts, sparse.coo_matrix(np.eye(10).repeat(2, 0))):
        with collected_warnings() as warnings:
            itgen.certify_held_out(lambda x: np.zeros(np.shape(x)[0], int), inputs, [0] * 20)
        assert len(warnings) == 1 and "10 of the 20 held-out rows" in warnings[0]


@pytest.mark.parametrize("n", [1, 7, 60])
def test_the_bound_on_a_mean_fails_no_more_often_than_delta(n):
    """Exactly, for every loss of two values on a grid, 0 and 1 among them."""
    worst = 0
    for low, high in [(0, 1), (0, 0.5), (0.1, 1), (0.4, 0.6)]:
        highs = np.arange(n + 1)
        totals = np.minimum(n, low * n + (high - low) * highs)
        bounds = np.array([held_out_mean_bound(x, n=n, delta=0.1) for x in totals])
        for chance in np.linspace(0.01, 0.99, 99):
            failed = bounds < low + (high - low) * chance
            worst = max(worst, stats.binom.pmf(highs, n, chance)[failed].sum())
    assert 0.05 < worst <= 0.1


def test_groups_and_caps_take_the_bound_for_fractions():
    copies = np.arange(400).repeat(np.arange(400) % 3 + 1)
    grouped = itgen.certify_held_out(sign, ROWS[copies], LABELS[copies], groups=copies)
    total = (sign(ROWS) != LABELS).sum()
    assert (grouped.n, grouped.warnings) == (400, ())
    assert grouped.risk == held_out_mean_bound(total, n=400, delta=0.05)
    assert grouped.risk > itgen.certify_held_out(sign, ROWS, LABELS).risk

    capped = itgen.certify_held_out(lambda x: x[:, :1], ROWS, ROWS.sum(1), cap=2)
    assert capped.error == pytest.approx(np.abs(ROWS[:, 1]).clip(max=2).mean())
    assert capped.error < capped.risk < capped.error + 2 * math.sqrt(math.log(20) / 800)


@pytest.mark.parametrize(
    ("predictor", "rows", "message"),
    [
        (lambda x: x[:, 0] > np.median(x[:, 0]), np.arange(400), "asked for some of the rows"),
        (sign, np.arange(400) // 2, "200 of the 400 held-out rows equal"),
    ],
)
def test_what_may_overturn_the_bound_is_warned_of(predictor, rows, message):
    with collected_warnings() as warnings:
        bound = itgen.certify_held_out(predictor, ROWS[rows], LABELS[rows])
    assert message in warnings[0] and bound.warnings == tuple(warnings)


@pytest.mark.parametrize(
    ("predictor", "targets", "options", "message"),
    [
        (sign, LABELS[1:], {}, "same number of rows"),
        (lambda x: x[:, 0], ROWS[:, 1], {}, "pass cap="),
        (linear(), ROWS[:, 1], {}, "pass cap="),
        (sign, np.array(["no", "yes"])[LABELS], {}, "convert one"),
        (sign, LABELS, {"claims": ["recall"]}, "pass classes="),
        (nn.Sequential(linear(), nn.Softmax(0)), LABELS, {}, "depends on the others"),
    ],
)
def test_refusals(predictor, targets, options, message):
    with pytest.raises(itgen.InputError, match=message):
        itgen.certify_held_out(predictor, ROWS, targets, **options)


def test_targets_that_are_none_of_two_classes_are_refused():
    inputs, coins = torch.randn(40, 3), torch.arange(40) % 2
    for classes in (["healthy", "ill"], [1, 2]):
        with pytest.raises(itgen.InputError, match="none of classes"):
            itgen.certify_held_out(nn.Linear(3, 1), inputs, coins, classes=classes)


def test_a_frozen_model_that_gives_probabilities_is_read_at_one_half():
    torch.manual_seed(0)
    inputs, ones = torch.randn(200, 3), torch.ones(200).long()
    model = nn.Sequential(nn.Linear(3, 1), nn.Sigmoid()).requires_grad_(False)
    expected = float((model(inputs) <= 0.5).double().mean())
    assert itgen.certify_held_out(model, inputs, ones).error == expected > 0.2
    assert not any(p.requires_grad for p in model.parameters())
    model[1] = nn.Hardsigmoid()
    assert itgen.certify_held_out(model, inputs, ones).error == expected
    model = model[0]
    model.weight.mul_(0.1), model.bias.fill_(0.5)
    with pytest.warns(UserWarning, match="ANOTHER PREDICTOR"):
        itgen.certify_held_out(model, inputs, ones)


def test_copies_among_rows_of_unequal_length_are_warned_of():
    rows = [np.arange(20 + k) for k in range(6)] * 10
    with pytest.warns(UserWarning, match="54 of the 60"):
        itgen.certify_held_out(lambda x: np.zeros(len(x)), rows, np.zeros(60))


def test_a_single_outputs_threshold_is_among_the_conditions():
    torch.manual_seed(0)
    bound = itgen.certify_held_out(nn.Linear(3, 1), 9 * torch.randn(40, 3), torch.arange(40) % 2)
    assert "above 0" in bound.conditions and not bound.warnings


def test_targets_that_the_models_dtype_would_round_are_refused():
    times = 1.7e9 + np.random.default_rng(0).normal(size=40) * 50
    with pytest.raises(itgen.InputError, match="would round the targets"):
        itgen.certify_held_out(nn.Linear(3, 1), torch.randn(40, 3), times, cap=100)
    assert (
        itgen.certify_held_out(nn.Linear(3, 1).double(), torch.randn(40, 3), times, cap=9).error
        == 9
    )


@pytest.mark.parametrize(
    "options",
    [
        {
            "evaluated_loss": itgen.EvaluatedLoss(
                lambda o, y: ~((o > 0) == y).any(-1), low=0, high=1
            )
        },
        {"claims": [itgen.Claim("top", given=lambda x, o, y: o[:, 0] > o.median())], "cap": 1},
    ],
)
def test_a_loss_or_claim_that_mixes_a_functions_rows_is_refused(options):
    inputs = np.random.default_rng(0).normal(size=(100, 1))
    with pytest.raises(itgen.InputError, match="in other company"):
        itgen.certify_held_out(lambda x: x, inputs, np.arange(100) % 2, **options)


def test_a_module_is_certified_as_it_predicts():
    model, inputs = nn.Linear(1, 2), torch.randn(50, 1)
    outputs = model(inputs).argmax(1)
    model.classes_ = np.array([1, 0])
    assert itgen.certify_held_out(model, inputs, outputs).error == 1
    model.predict = lambda rows: model(rows).argmax(1)
    assert itgen.certify_held_out(model, inputs, outputs).error == 0


def test_a_confidence_in_the_place_of_delta_is_warned_of():
    with pytest.warns(UserWarning, match=r"FAILS.*delta=0\.05\."):
        assert itgen.certify_held_out(np.sign, np.arange(1, 41), np.ones(40), delta=0.95).warnings


def test_a_missing_prediction_or_target_is_not_within_any_tolerance():
    outside = itgen.EvaluatedLoss(lambda o, t: (o.flatten() - t).abs() > 0.5, low=0, high=1)
    numbers = np.arange(40.0)
    targets = np.where(numbers < 4, np.nan, numbers)
    bound = itgen.certify_held_out(
        lambda x: np.where(x < 30, x, np.nan), numbers, targets, evaluated_loss=outside
    )
    assert bound.error == (4 + 10) / 40
    broken = nn.Linear(1, 1).requires_grad_(False)
    broken.bias.fill_(torch.nan)
    bound = itgen.certify_held_out(broken, numbers[:, None], numbers, evaluated_loss=outside)
    assert bound.error == 1


@pytest.mark.parametrize("classes", [[1, 2, 3], ["c", "a", "b"]])
def test_a_users_functions_get_the_labels_and_not_their_positions(classes):
    torch.manual_seed(0)
    model, inputs, places = nn.Linear(3, 3), torch.randn(90, 3), np.arange(90) % 3
    wrong = model(inputs).argmax(1).numpy() != places
    bound = itgen.certify_held_out(
        model,
        inputs,
        np.array(classes)[places],
        classes=classes,
        claims=[
            itgen.Claim("second", given=lambda x, o, y: y == classes[1]),
            itgen.Claim(
                "share", loss=itgen.EvaluatedLoss(lambda o, y: y == classes[2], low=0, high=1)
            ),
        ],
    )
    assert bound.error == wrong.mean()
    assert bound.claims["second"].measured == pytest.approx(wrong[places == 1].mean())
    assert bound.claims["share"].measured == pytest.approx(1 / 3)


@pytest.mark.parametrize("as_module", [True, False])
def test_edits_in_place_do_not_reach_a_condition(as_module):
    def far(outputs, targets):
        outputs -= targets
        return outputs.abs().flatten() > 0.5

    def centring(rows):
        rows -= 5
        return rows + 5

    inputs, model = torch.arange(10.0)[:, None], nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    bound = itgen.certify_held_out(
        model if as_module else centring,
        inputs,
        inputs + (inputs > 7),
        evaluated_loss=itgen.EvaluatedLoss(far, low=0, high=1),
        claims=[itgen.Claim("large", given=lambda x, o, y: (x > 5.5) & (o > 5.5))],
    )
    assert bound.claims["large"].measured == 0.5 and not bound.warnings


def test_a_nan_in_any_of_several_outputs_is_charged():
    class Two(nn.Linear):
        def forward(self, x):
            return {"mean": super().forward(x.log()), "spread": x}

    never = itgen.EvaluatedLoss(lambda o, t: o["mean"].flatten() > 1e9, low=0, high=1)
    inputs = torch.arange(-4.5, 15)[:, None]
    assert itgen.certify_held_out(Two(1, 1), inputs, inputs, evaluated_loss=never).error == 0.25


def test_the_rows_that_itgen_has_just_trained_on_are_not_held_out():
    predictor = train(make_accountant(), 2).predictor()
    assert not itgen.certify_held_out(predictor, *blobs(seed=1).tensors).warnings
    with pytest.warns(UserWarning, match="not held out"):
        assert itgen.certify_held_out(predictor, *blobs().tensors).warnings
        x, y = blobs().tensors
        assert itgen.certify_held_out(predictor, x.numpy(), y.int().numpy()).warnings


def test_no_prediction_is_wrong_even_without_a_label():
    labels = np.array(["a", None] * 10, object)
    rows = np.arange(20)[:, None]
    assert itgen.certify_held_out(lambda x: labels[x[:, 0]], rows, labels).error == 0.5


def test_masked_predictions_are_not_read_through_their_mask():
    def abstaining(limit):
        return lambda rows: np.ma.array(sign(rows), mask=rows[:, 1] > limit)

    with pytest.raises(itgen.InputError, match="masked"):
        itgen.certify_held_out(abstaining(0), ROWS, LABELS)
    bound = itgen.certify_held_out(abstaining(99), ROWS, LABELS)
    assert bound.error == (sign(ROWS) != LABELS).mean()


def test_a_posterior_is_refused_with_a_way_that_works():
    model = itgen.pacbayes.SignNetwork(2)
    with pytest.raises(itgen.InputError, match=r"itgen\.pacbayes\.predict"):
        itgen.certify_held_out(model, ROWS, LABELS)
    with collected_warnings():
        bound = itgen.certify_held_out(lambda x: itgen.pacbayes.predict(model, x), ROWS, LABELS)
    assert 0.3 < bound.error < bound.risk < 0.7


def test_nan_among_labels_is_never_right():
    labels = np.array(["a", np.nan] * 200, object)
    bound = itgen.certify_held_out(lambda x: np.full(len(x), np.nan, object), ROWS, labels)
    assert bound.error == 1 and not bound.warnings


def test_statistics_of_a_call_are_noticed_in_the_few_rows_that_they_affect():
    def outliers(rows):
        return rows[:, 0] - rows[:, 0].mean() > 2

    with pytest.warns(UserWarning, match="statistics over the rows"):
        itgen.certify_held_out(outliers, ROWS, ROWS[:, 0] > 2)


def test_the_scores_of_a_method_are_read_by_its_owners_classes():
    tree = DecisionTreeClassifier(max_depth=1).fit(ROWS[:200], LABELS[:200] + 1)
    found, expected = (
        itgen.certify_held_out(way, ROWS[200:], LABELS[200:] + 1, claims=["recall"])
        for way in (tree.predict_proba, tree)
    )
    assert found == expected and found.error < 0.3


@pytest.mark.parametrize("predictor", [linear(), lambda x: x[:, :1] * [-1, 1]])
def test_a_label_beyond_the_scores_is_warned_of(predictor):
    with pytest.warns(UserWarning, match="labels 0 to 1, but there is a label 2"):
        itgen.certify_held_out(predictor, ROWS, LABELS + 1)
    assert not itgen.certify_held_out(predictor, ROWS, LABELS + 1, classes=[1, 2]).warnings


def test_a_label_may_come_back_as_another_type_of_number():
    def by_size(rows):
        return sign(rows).astype(float if len(rows) == 1 else int)

    assert not itgen.certify_held_out(by_size, ROWS, LABELS).warnings


@pytest.mark.parametrize("dtype", ["string", "boolean", object])
def test_a_prediction_of_pandas_na_counts_as_wrong(dtype):
    def unsure(rows):
        labels = pd.Series(sign(rows) == 1).astype(dtype)
        return labels.mask(np.asarray(rows)[:, 1] > 1, pd.NA)

    labels = pd.Series(sign(ROWS) == 1).astype(dtype)
    found = itgen.certify_held_out(unsure, ROWS, labels)
    assert found.error == pytest.approx(np.mean(ROWS[:, 1] > 1)) and found.error > 0


def test_scores_may_be_bfloat16():
    def scores(rows):
        return torch.eye(2, dtype=torch.bfloat16)[sign(rows)]

    assert itgen.certify_held_out(scores, ROWS, LABELS) == itgen.certify_held_out(
        sign, ROWS, LABELS
    )


@pytest.mark.parametrize("gap", [None, np.nan, pd.NA, pd.NaT])
@pytest.mark.parametrize("holder", [list, pd.Series])
def test_a_missing_prediction_is_wrong_even_where_the_target_is_missing(gap, holder):
    def words(rows):
        return holder([gap if b > 0 else "ny"[int(a > 0)] for a, b in rows])

    assert itgen.certify_held_out(words, ROWS, words(ROWS)).error == np.mean(ROWS[:, 1] > 0)


def test_labels_may_be_bytes_of_any_alphabet():
    words = np.array(["nö".encode(), "да".encode()])
    found = itgen.certify_held_out(lambda rows: words[sign(rows)], ROWS, words[LABELS])
    assert found.error == np.mean(sign(ROWS) != LABELS)


@pytest.mark.parametrize("gap", [None, np.nan, pd.NA])
def test_a_missing_word_is_charged_in_full_under_any_loss_or_claim(gap):
    def words(rows):
        return [gap if b > 0 else "ny"[int(a > 0)] for a, b in rows]

    free = itgen.EvaluatedLoss(lambda said, true: torch.zeros(len(true)), low=0, high=2)
    found = itgen.certify_held_out(
        words,
        ROWS,
        np.array(["n", "y"])[LABELS],
        evaluated_loss=free,
        classes=["n", "y"],
        claims=["recall/y", itgen.Claim("upper", given=ROWS[:, 1] > 0)],
    )
    assert found.error == 2 * np.mean(ROWS[:, 1] > 0)
    assert found.claims["upper"].at_most == 2


@pytest.mark.parametrize("gap", [None, np.nan, pd.NA])
def test_a_row_of_scores_with_a_missing_object_is_wrong(gap):
    def scores(rows):
        return np.array([[-a, gap if b > 0 else a] for a, b in rows], object)

    assert itgen.certify_held_out(scores, ROWS, sign(ROWS)).error == np.mean(ROWS[:, 1] > 0)


@pytest.mark.parametrize("dtype", ["timedelta64[D]", "datetime64[D]"])
def test_a_missing_time_is_charged_in_full(dtype):
    def days(rows):
        return np.array(["NaT" if b > 0 else 3 for _, b in rows], dtype)

    two_days = np.timedelta64(2, "D")
    late = itgen.EvaluatedLoss(lambda o, t: 1.0 * (abs(o - t) > two_days), low=0, high=1)
    found = itgen.certify_held_out(days, ROWS, np.full(400, 3).astype(dtype), evaluated_loss=late)
    assert found.error == np.mean(ROWS[:, 1] > 0)


def test_ragged_predictions_are_refused_with_advice():
    with pytest.raises(itgen.InputError, match="as many NaNs"):
        itgen.certify_held_out(
            lambda rows: [None if a > 0 else [a, b] for a, b in rows], ROWS, LABELS
        )


@pytest.mark.parametrize(
    "pack",
    [
        lambda values: [{"value": x, "remark": None} for x in values],
        lambda values: [SimpleNamespace(value=("kg", x)) for x in values],
        lambda values: np.rec.fromarrays([values, values]),
    ],
)
def test_a_record_with_a_nan_is_charged_in_full(pack):
    def records(rows):
        return pack(np.where(rows[:, 1] > 0, np.nan, rows[:, 0]))

    free = itgen.EvaluatedLoss(lambda said, true: torch.zeros(len(true)), low=0, high=1)
    targets = [{"value": x} for x in ROWS[:, 0]]
    found = itgen.certify_held_out(records, ROWS, targets, evaluated_loss=free)
    assert found.error == np.mean(ROWS[:, 1] > 0)


def test_a_frozen_script_is_refused_with_its_cause():
    frozen = torch.jit.freeze(torch.jit.script(nn.Linear(2, 2).eval()))
    with pytest.raises(itgen.InputError, match=r"torch\.jit\.freeze"):
        itgen.certify_held_out(nn.Sequential(frozen, nn.Linear(2, 2)), ROWS, LABELS)
    with pytest.raises(itgen.InputError, match=r"torch\.jit\.freeze"):
        make_accountant(nn.Sequential(nn.Linear(4, 2), frozen, nn.Linear(2, 3)))
