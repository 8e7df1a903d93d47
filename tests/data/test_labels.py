import numpy as np
import pytest

from itgen.data import DataConfig, load_split
from itgen.errors import InputError


def relabelled(table, labels):
    return [table[0], *([*row[:-1], label] for row, label in zip(table[1:], labels, strict=True))]


def all_targets(split):
    return np.concatenate([split.train.targets, split.test.targets, split.reserved.targets])


@pytest.mark.parametrize(
    "classes", [("0", "1"), ("-1", "+1"), ("False", "True"), ("2", "10"), ("007", "=A1")]
)
def test_labels_keep_their_text_and_their_rows(classes, table, load):
    split = load(relabelled(table, [classes[row[0] > 30] for row in table[1:]]))
    assert split.classes == classes
    age = split.train.inputs[:, split.feature_names.index("age")]
    assert age[split.train.targets == 0].max() < age[split.train.targets == 1].min()


def test_a_label_outside_the_reserved_rows_is_an_error_until_declared(table, load):
    table[9][-1] = "rare"
    seed = next(seed for seed in range(20) if len(load(table, seed).classes) == 2)
    split = load(table, seed)
    assert np.sum(all_targets(split) == -1) == 1
    assert "'rare' (1 row)" in split.warnings[0]
    assert "data.classes=all" in split.warnings[0]
    assert load(table, seed, classes="all").classes == ("bad", "good", "rare")
    declared = load(table, seed, classes=["rare", "good", "bad"])
    assert (np.bincount(all_targets(declared))[0], declared.warnings) == (1, ())


def test_spellings_are_merged_with_a_warning_unless_declared(table, load):
    rows = relabelled(table, ["a", "a", "a", "A", "b"] * 60)
    assert load(rows).classes == ("a", "b")
    assert "'A', 'a' are read as one class" in load(rows).warnings[0]
    assert list(np.bincount(all_targets(load(rows, classes=["a", "A", "b"])))) == [180, 60, 60]


def test_rows_without_a_label_are_dropped_with_a_warning(table, load):
    rows = relabelled(table, ["a", "b", "", "?", "NA"] * 60)
    split = load(rows)
    assert (len(all_targets(split)), split.classes) == (180, ("a", "b", "NA"))
    assert "120 rows without a label, the first at data.csv, line 4" in split.warnings[0]
    assert "data.missing" in split.warnings[1]
    assert load(rows, missing=["NA"]).classes == ("a", "b")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (["a", "b"] * 150, {"target": "lable"}, "Did you mean 'label'"),
        (["a", "b"] * 150, {"target": 6}, "no column at position 6"),
        (["a", "b"] * 150, {"target": "income", "kind": "classification"}, "looks continuous"),
        (["a", "b"] * 150, {"target": "age", "rules": 1}, "looks continuous"),
        (["a", "b"] * 150, {"drop": [-1]}, "lists the target"),
        (["yes", "no"] * 150, {"classes": [True, False]}, "in quotes"),
        (["a", "b"] * 150, {"reserved": 1}, "fewer than two classes"),
        ([f"r{i}" for i in range(300)], {}, "looks like an identifier"),
        (["a"] * 300, {}, "one class only"),
        ([""] * 300, {}, "is empty"),
    ],
)
def test_a_target_that_is_no_set_of_classes_is_refused(labels, options, message, table, load):
    with pytest.raises(InputError, match=message):
        load(relabelled(table, labels), **options)


def test_many_numbered_classes_are_not_continuous(table, load):
    assert len(load(relabelled(table, list(range(30)) * 10), reserved=200).classes) == 30


@pytest.mark.parametrize("names", [("x", "X"), ("1.1", "1.10")])
def test_two_classes_that_differ_only_in_spelling_can_be_declared(load, names):
    table = [["a", "label"], *([k / 7, names[k % 2]] for k in range(100))]
    with pytest.raises(InputError, match="read as one"):
        load(table)
    split = load(table, classes=list(names))
    assert (split.classes, set(split.train.targets)) == (names, {0, 1})


@pytest.mark.parametrize(("blocks", "warned"), [(2, False), (11, False), (12, True)])
def test_a_full_stop_that_may_tell_two_classes_apart_is_warned_of(blocks, warned, tmp_path):
    stops = [k * blocks // 200 % 2 for k in range(200)]
    lines = [f"{k / 7},{'VW'[k % 2]}{'.' * stop}" for k, stop in enumerate(stops)]
    (path := tmp_path / "rows.csv").write_text("\n".join(["x,label", *lines]))
    split = load_split(DataConfig(name=None, path=str(path)), seed=0)
    assert any("'V', 'V.' are read as one" in text for text in split.warnings) == warned
