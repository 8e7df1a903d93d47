import numpy as np
import pytest

from itgen.errors import InputError


def with_target(table, values):
    rows = zip(table[1:], values, strict=True)
    return [["age", "label"], *([row[0], value] for row, value in rows)]


def all_targets(split):
    return np.concatenate([split.train.targets, split.test.targets, split.reserved.targets])


PRICES = np.random.default_rng(0).lognormal(7, 1, 300).round(2)


@pytest.mark.parametrize(
    "spell", [str, "${:,}".format, lambda x: str(x).replace(".", ",")], ids=["plain", "$", "comma"]
)
def test_a_numeric_target_keeps_its_units_and_its_rows(spell, table, load, assert_same):
    prices = [row[0] * 100 + 5000.25 for row in table[1:]]
    split = load(with_target(table, map(spell, prices)))
    assert (split.kind, split.classes, split.train.targets.dtype) == ("regression", (), np.float64)
    ages = split.encoder.features[0].original(split.train.inputs[:, 0].astype(float))
    np.testing.assert_allclose(split.train.targets, ages * 100 + 5000.25, atol=0.01)
    assert_same(split, load(with_target(table, prices)))


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (PRICES, "regression"),
        (PRICES.round(), "regression"),
        ([3, 4, 5, 6, 7, 8] * 50, "classification"),
        ([0.5, 1.5, 2.5] * 100, "classification"),
        (list(range(30)) * 10, "classification"),
        ([*range(29), "other"] * 10, "classification"),
    ],
)
def test_the_kind_follows_from_the_target(values, kind, table, load):
    assert load(with_target(table, values)).kind == kind


def test_the_kind_can_be_given(table, load):
    split = load(with_target(table, [3, 4, 5] * 100), kind="regression")
    assert sorted(set(all_targets(split))) == [3, 4, 5]
    assert load(with_target(table, [*range(5, 35)] * 10), classes="all").kind == "classification"
    with pytest.raises(InputError, match="holds no numbers"):
        load(table, kind="regression")
    with pytest.raises(InputError, match="remove one"):
        load(with_target(table, PRICES), kind="regression", classes="all")


def test_rows_without_a_number_are_dropped_and_other_cells_refused(table, load):
    split = load(with_target(table, ["NA", "", -999, *PRICES[3:]]), missing=[-999])
    assert sorted(all_targets(split)) == sorted(PRICES[3:])
    assert "1 row without a number" in split.warnings[1]
    for cell in ("ask", "inf"):
        with pytest.raises(InputError, match=f"line 3: '{cell}' .* no finite number"):
            load(with_target(table, [1.5, cell, *PRICES[2:]]))


def graded(counts):
    labels = np.repeat(list(counts), list(counts.values()))
    return [["x", "label"], *([k / 7, label] for k, label in enumerate(labels))]


@pytest.mark.slow
def test_rare_grades_at_the_ends_of_a_scale_get_a_class(load):
    rows = graded({3: 10, 4: 53, 5: 681, 6: 638, 7: 199, 8: 18})
    lost = [[(all_targets(load(rows, s, rules=r)) < 0).any() for s in range(12)] for r in (1, 2)]
    assert (sum(lost[0]) >= 4, sum(lost[1])) == (True, 0)


def test_a_scale_that_starts_abruptly_above_two_goes_on_below(load):
    assert load(graded({5: 700, 6: 600, 7: 200})).classes == tuple("345678")


@pytest.mark.slow
@pytest.mark.parametrize(
    "counts",
    [
        {0: 700, 1: 250, 2: 50},
        dict.fromkeys(range(10), 100),
        {0: 600, 1: 250, 2: 100, 3: 50},
        {10: 30, 20: 400, 30: 400, 40: 30},
    ],
)
def test_other_numbered_classes_get_no_further_ones(counts, load):
    for seed in range(5):
        assert set(load(graded(counts), seed).classes) <= set(map(str, counts))


def test_a_target_in_percent_is_said_to_be_a_fraction(table, load):
    split = load(with_target(table, [f"{price / 100:.4f}%" for price in PRICES]))
    np.testing.assert_allclose(sorted(all_targets(split)), sorted(PRICES / 1e4))
    assert any("12% is 0.12" in text for text in split.warnings)
    assert not any("12%" in text for text in load(with_target(table, PRICES)).warnings)
