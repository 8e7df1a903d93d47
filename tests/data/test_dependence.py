"""Warnings about rows that are not independent, where a count over the whole file sees nothing."""

import numpy as np
import pytest

from itgen.data import DataConfig, load_split

GENERATOR = np.random.default_rng(0)


def cases(count, label=None):
    return [[*GENERATOR.normal(size=2), label or "ab"[k % 2]] for k in range(count)]


def warned(split, text):
    return any(text in warning for warning in split.warnings)


def test_copies_of_a_rare_class_are_counted_within_it(load):
    common, rare = cases(1000, "no"), cases(8, "yes")
    options = {"classes": ["no", "yes"]}
    assert warned(load([["x", "y", "label"], *common, *rare * 5], **options), "32 of 40 rows of")
    assert not warned(load([["x", "y", "label"], *common, *cases(40, "yes")], **options), "repeat")


def test_copies_within_the_test_file_are_counted(load, save):
    test = save([["x", "y", "label"], *cases(20) * 5], "test.csv")
    split = load([["x", "y", "label"], *cases(200)], test_path=str(test))
    assert warned(split, "80 of 100 test rows repeat")


def test_copies_count_across_groups_but_not_within_them(load):
    header, rows = ["g", "x", "y", "label"], cases(100)
    within = [[k, *row] for k, row in enumerate(rows) for _ in range(3)]
    across = [[3 * k + copy, *row] for k, row in enumerate(rows) for copy in range(3)]
    assert not warned(load([header, *within], group="g"), "another group")
    assert warned(load([header, *across], group="g"), "200 of 300 rows")


def test_an_identifier_that_spans_the_given_groups_is_warned_of(load):
    rows = [[f"P{k // 6:03}", k // 2, *row] for k, row in enumerate(cases(600))]
    table = [["patient_id", "visit_id", "x", "y", "label"], *rows]
    assert warned(load(table, group="visit_id", drop=["patient_id"]), "over the groups of")
    assert not warned(load(table, group="patient_id", drop=["visit_id"]), "identifier")
    assert "patient_id" in load(table, drop=["patient_id", "visit_id"]).warnings[0]


def test_a_few_patients_are_no_categories(load):
    for name, expected in (("patient_id", True), ("region_id", False)):
        rows = [[f"P{k % 5}", *row] for k, row in enumerate(cases(200))]
        assert warned(load([[name, "x", "y", "label"], *rows]), "data.group") == expected


def test_numbered_patients_with_one_label_each_are_found_in_any_order(load):
    generator = np.random.default_rng(1)
    patients = np.repeat(np.arange(60), generator.integers(3, 9, 60))

    def alarm(order, labels):
        rows = [[k, generator.normal(), "ab"[labels[k]]] for k in order.tolist()]
        return warned(load([["subj", "x", "label"], *rows]), "data.group")

    coins, by_threshold = generator.integers(2, size=60), np.arange(60) // 30
    assert alarm(patients, coins) and alarm(patients, by_threshold)
    assert alarm(generator.permutation(patients), coins)
    assert not alarm(generator.permutation(patients), by_threshold)


def test_a_row_number_that_starts_again_is_warned_of(load):
    def alarm(name, numbers):
        rows = [[k, *row] for k, row in zip(numbers.tolist(), cases(400), strict=True)]
        return warned(load([[name, "x", "y", "label"], *rows]), "counts the rows")

    twice = np.arange(400) % 50
    shuffled = np.random.default_rng(0).permutation(twice)
    assert alarm("k", twice) and alarm("Unnamed: 0", shuffled) and not alarm("age", shuffled)
    filtered = np.sort(np.random.default_rng(0).choice(4000, 400, replace=False))
    assert alarm("V1", filtered) and alarm("V1", filtered[::-1])


def test_copies_that_each_have_a_date_of_their_own_are_counted(load):
    def alarm(rows):
        days = np.datetime64("2020-01-01") + np.random.default_rng(0).permutation(300)
        dated = [[str(day), *row] for day, row in zip(days, rows, strict=True)]
        return warned(load([["when", "x", "y", "label"], *dated]), "240 of 300 rows equal another")

    assert alarm(cases(60) * 5) and not alarm(cases(300))


def test_an_array_of_groups_that_is_not_named_is_warned_of(tmp_path):
    path, numbers = str(tmp_path / "rows.npz"), np.arange(300)
    np.savez(path, X=GENERATOR.normal(size=(300, 2)), y=numbers % 2, groups=numbers // 2)
    assert warned(load_split(DataConfig(path=path), seed=0), "array 'groups'")
    assert not warned(load_split(DataConfig(path=path, group="groups"), seed=0), "data.group")


def test_sentences_that_repeat_beside_another_column_are_warned_of(load, save):
    def table(numbers):
        rows = (
            [f"this is the sentence with number {k}", *cases(1, "ab"[k % 2])[0]] for k in numbers
        )
        return [["text", "x", "y", "label"], *rows]

    assert warned(load(table([*range(50)] * 4), text="text"), "150 of 200 rows repeat another's")
    test = str(save(table(range(30)), "test.csv"))
    assert warned(load(table(range(200)), text="text", test_path=test), "30 of the test file's")
    assert not load(table(range(200)), text="text").warnings


@pytest.mark.parametrize("copies", [1, 8])
def test_copies_in_a_few_columns_of_categories_are_found_behind_an_index(copies, load):
    cases = np.random.default_rng(0).integers(20, size=(1200 // copies, 6)).repeat(copies, 0)
    rows = [[k, *(f"kind {x}" for x in row), "ab"[row[0] % 2]] for k, row in enumerate(cases)]
    warnings = load([["id", *"uvwxyz", "label"], *rows]).warnings
    assert any("equal another row but for" in text for text in warnings) == (copies > 1)


@pytest.mark.parametrize(("values", "copies"), [(8000, 1), (300, 1), (10**6, 5)])
def test_one_column_may_repeat_as_often_as_its_grid_explains(values, copies, load):
    numbers = np.random.default_rng(0).integers(values, size=1500 // copies).repeat(copies)
    days = np.datetime64("2020-01-01") + np.random.default_rng(1).integers(2000, size=1500)
    rows = [[str(day), int(x) / 100, "ab"[x % 2]] for day, x in zip(days, numbers, strict=True)]
    warnings = load([["day", "x", "label"], *rows]).warnings
    assert any("too fine" in text for text in warnings) == (copies > 1)


def test_columns_that_follow_from_others_do_not_make_chance_repeats_look_like_copies(load):
    cases = np.random.default_rng(0).integers(20, size=(1200, 3))[:, [0, 1, 2, 0, 1]]
    rows = [[k, *(f"kind {x}" for x in row), "ab"[row[0] % 2]] for k, row in enumerate(cases)]
    assert len(np.unique(cases, axis=0)) < 0.95 * len(cases)
    assert not any(
        "equal another" in text for text in load([["id", *"vwxyz", "label"], *rows]).warnings
    )
