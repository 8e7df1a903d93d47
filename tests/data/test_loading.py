import dataclasses
import subprocess
import sys

import numpy as np
import pytest
from scipy import stats
from sklearn.datasets import load_digits

from itgen.data import DataConfig, load_split, loading
from itgen.errors import InputError


def all_ids(split):
    return np.concatenate([split.train.ids, split.test.ids, split.reserved.ids])


def test_digits_are_dealt_whole_into_three_parts():
    split = load_split(DataConfig(), seed=0)
    assert (len(split.train), len(split.test), len(split.reserved)) == (1450, 297, 50)
    assert split.train.inputs.shape[1:] == split.encoder.input_shape == (1, 8, 8)
    assert (split.train.inputs.dtype, split.train.targets.dtype) == (np.float32, np.int64)
    assert len(set(all_ids(split))) == 1797
    dealt = [
        (*(16 * image).ravel(), int(split.classes[target]))
        for rows in (split.train, split.test, split.reserved)
        for image, target in zip(rows.inputs, rows.targets, strict=True)
    ]
    assert sorted(dealt) == sorted(map(tuple, np.column_stack(load_digits(return_X_y=True))))


@pytest.mark.parametrize("name", ["digits", "breast-cancer"])
def test_the_filled_config_repeats_the_split_and_another_seed_does_not(name, assert_same):
    split = load_split(DataConfig(name=name), seed=3)
    assert split.config.train_size == len(split.train)
    assert_same(load_split(split.config, seed=3), split)
    other = load_split(split.config, seed=4)
    assert set(other.train.ids) != set(split.train.ids)
    assert (other.fingerprint, set(all_ids(other))) == (split.fingerprint, set(all_ids(split)))


def test_a_smaller_training_set_is_the_start_of_a_larger_one():
    small, full = (load_split(DataConfig(train_size=n), seed=0) for n in (100, None))
    np.testing.assert_array_equal(small.train.ids, full.train.take(range(100)).ids)
    np.testing.assert_array_equal(small.test.ids, full.test.ids)
    assert len(load_split(DataConfig(train_size=1700, reserved=0), seed=0).test) == 97
    assert len(full.train.take([])) == 0


@pytest.mark.slow
def test_the_deal_is_uniform_and_not_stratified(tmp_path):
    np.savez(tmp_path / "a.npz", X=np.linspace(0, 1, 40).reshape(40, 1, 1), y=np.arange(40) // 20)
    config = DataConfig(path=str(tmp_path / "a.npz"), reserved=0, test_size=30, classes=[0, 1])
    trains = [load_split(config, seed=seed).train for seed in range(400)]
    firsts = np.bincount([round(39 * rows.inputs[0].item()) for rows in trains], minlength=40)
    assert stats.chisquare(firsts).pvalue > 0.001
    variance = np.var([rows.targets.sum() for rows in trains])
    assert variance == pytest.approx(stats.hypergeom(40, 20, 10).var(), rel=0.2)


def test_only_reserved_rows_shape_the_encoder_and_the_classes(table, load, monkeypatch):
    parts = np.split(np.arange(300), [50, 100])
    monkeypatch.setattr(loading, "_deal", lambda *_: parts)
    table = [[*row, "constant"] for row in table]
    before = load(table)
    for row in table[51:]:
        age = row[0]
        row[:3] = [None if age > 60 else 1e6 * age, age, "Lima"]
        row[4:] = ["1970-01-01", "GOOD" if age > 0 else "ugly", f"value {age % 2}"]
    after = load(table)
    assert after.encoder.features == before.encoder.features
    assert after.classes == before.classes == ("bad", "good")
    assert set(after.train.targets) == {-1, 1}
    table[1][0] = 1000
    assert load(table).encoder.features != before.encoder.features


def test_a_file_sorted_by_class_gives_the_same_split(table, load, assert_same):
    assert_same(load([table[0], *sorted(table[1:], key=lambda row: row[-1])]), load(table))


def test_ids_survive_more_rows_and_other_options_and_count_copies(table, load):
    seen = set(all_ids(load(table[:201] + [table[1]] * 2)))
    assert len(seen) == 202
    longer = [row[::-1] for row in table + [table[1]] * 5]
    later = load(longer, seed=1, target="member", drop=["city"], categorical=["joined"])
    assert len(set(all_ids(later)) - seen) == 100 + 3


def test_the_fingerprint_follows_every_cell(table, load):
    prints = {load(table).fingerprint}
    for column, value in ((0, 99), (2, "Lima"), (5, "ugly")):
        table[7][column] = value
        prints.add(load(table).fingerprint)
    assert len(prints) == 4


def test_copied_and_shared_rows_are_warned_of(table, load, save):
    assert load(table).warnings == ()
    assert "40 of 340 rows repeat" in load(table + table[1:41]).warnings[0]
    split = load(table[:251], test_path=save([table[0], *table[241:]], "test.csv"))
    assert "10 of the test file's 60 rows" in split.warnings[0]
    assert split.warnings[0] in split.summary


def test_the_summary_tells_types_and_drops_in_harmless_text(table, load):
    rows = [[*table[0], "site\x07\u202e"], *([*row, 1] for row in table[1:])]
    summary = load(rows, drop=[0]).summary
    for words in ("300 rows", "boolean", "date: 2015-", "33 missing", "data.drop: 'age'"):
        assert words in summary
    assert r"constant in the reserved rows: 'site\x07\u202e'" in summary


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "minst"}, "data.name must be one of"),
        ({"name": "digits", "path": "a.csv"}, "set one of them"),
        ({"target": "label"}, "give data.path"),
        ({"train_size": 0}, "data.train_size"),
        ({"reserved": -1}, "data.reserved"),
        ({"path": "a.csv", "classes": ["a", "a"]}, "data.classes"),
        ({"path": "a.csv", "drop": "id"}, "must be a list"),
        ({"path": "a.csv", "encoding": "klingon"}, "data.encoding"),
        ({"path": "a.csv", "decimal": "x"}, "data.decimal"),
        ({"path": "no such file.csv"}, "does not exist"),
        ({"train_size": 1790}, "leaves 1,746"),
        ({"name": "breast-cancer", "reserved": 0}, "raise data.reserved"),
        ({"drop": ["a"]}, "have no columns"),
    ],
)
def test_bad_configs_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        load_split(DataConfig(**options), seed=0)


def test_every_option_has_help_and_the_config_imports_no_library():
    assert all(field.metadata["help"] for field in dataclasses.fields(DataConfig))
    code = "import sys; from itgen.data import DataConfig; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
