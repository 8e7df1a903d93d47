"""Values that differ stay apart, and one odd column or cell does not hide the others."""

import json

import numpy as np
import pytest

from itgen.data import DataConfig, Encoder, load_split
from itgen.data.encoding.raw_rows import check_encoded
from itgen.errors import InputError, ItgenWarning
from itgen.methods import Langevin
from itgen.runs import Predictor, load_config, run_sgld
from itgen.runs.fit import fit, prepare_arrays


def with_column(values, name="code"):
    cells = [values[k % len(values)] for k in range(300)]
    return [["x", name, "label"], *([k / 7, cell, "ab"[k % 7 % 2]] for k, cell in enumerate(cells))]


def restored(encoder):
    return Encoder.from_dict(json.loads(json.dumps(encoder.to_dict())))


@pytest.mark.parametrize(
    ("values", "declared"),
    [
        (["AA", "Aa", "aa"], False),
        (["AABB", "AaBb", "aabb"], False),
        (["R/R", "R/r", "r/r"], False),
        (["CO", "Co", "Fe"], False),
        (["Polish", "polish", "wax"], True),
        (["1.1", "1.10", "2.5"], True),
        (["01", "1", "2"], True),
    ],
)
def test_values_that_differ_in_case_or_digits_stay_apart(values, declared, load, save):
    split = load(with_column(values), categorical=["code"] * declared)
    assert (split.feature_names[:3], split.warnings) == (tuple(f"code = {x}" for x in values), ())
    new = restored(split.encoder).encode_file(save([["x", "code"], *([1, x] for x in values)]))
    np.testing.assert_array_equal(new[:, :3], np.eye(3))


def test_other_spellings_are_merged_aloud(load):
    split = load(with_column(["Male", "male", "F", "f"]))
    assert split.feature_names == ("code = f", "code = male", "x")
    assert "'F', 'f' are read as one value" in split.warnings[0]


def test_the_first_rules_and_their_encoders_keep_their_meaning(load, save, assert_same):
    rows = with_column(["AA", "Aa", "aa", "b"])
    old, new = load(rows, rules=1), load(rows)
    assert (old.fingerprint, list(old.train.ids)) == (new.fingerprint, list(new.train.ids))
    stored = old.encoder.to_dict()
    del stored["features"][0]["exact"], stored["reading"]["rules"], stored["reading"]["mixed"]
    encoded = Encoder.from_dict(stored).encode_file(save(rows[:5]))
    assert encoded[:, :2].tolist() == [[1, 0], [1, 0], [1, 0], [0, 1]]


@pytest.mark.slow
@pytest.mark.parametrize("every", [2, 4, 30, 90])
def test_a_column_of_ticket_numbers_stops_no_run(every, load, save):
    numbers = np.random.default_rng(0).integers(10**4, 10**6, 300).tolist()
    rows = with_column(
        [f"PC {x}" if k % every == 0 else x for k, x in enumerate(numbers)], "ticket"
    )
    for seed in range(4):
        split = load(rows, seed)
        assert "'ticket'" in split.warnings[0]
        assert len(restored(split.encoder).encode_file(save(rows))) == 300


def test_words_among_measurements_count_as_missing(load):
    split = load(with_column([k / 3 if k % 5 else "<0.5" for k in range(100)]))
    assert "'<0.5' at data.csv, line 2. The 60 words count as missing" in split.warnings[0]
    assert split.encoder.encode({"x": [1, 1], "code": ["<0.1", 3]})[:, 1].tolist() == [1, 0]


def test_all_problems_of_a_file_are_told_at_once(table, load, save):
    encoder = load(table).encoder
    table[4][0], table[5][0], table[6][1], table[7][4] = "inf", "old", "1.2.3", "soon"
    table[20], table[30], table[40] = table[20][:3], table[30][1:], [*table[40], 1]
    for attempt in (lambda: load(table), lambda: encoder.encode_file(save(table))):
        with pytest.raises(InputError, match="has 6 problems") as refusal:
            attempt()
        for words in ("too few: 21, 31", "line 41 has 7", "infinite", "'old'", "'1.2.3'", "'soon'"):
            assert words in str(refusal.value)
    with pytest.raises(InputError, match=r"(?s)line 21.*'lable'.*'a'.*'b'.*'c'"):
        load(table, target="lable", drop=["a", "b"], categorical=["c"])


def test_rows_that_differ_only_in_their_identifier_are_copies_only_if_they_are_detailed(
    table, load
):
    def numbered(rows):
        return [["id", *rows[0]], *([k, *row] for k, row in enumerate(rows[1:]))]

    coarse = [[row[2], row[3], row[5]] for row in table]
    assert len(load(numbered(coarse)).warnings) == 1
    assert "bias the sample" in load(coarse).warnings[0]
    assert "100 of 400 rows equal another" in load(numbered(table + table[1:101])).warnings[0]


@pytest.mark.slow
@pytest.mark.filterwarnings("error::itgen.errors.ItgenWarning")
@pytest.mark.parametrize("name", ["digits", "breast-cancer"])
def test_raw_rows_are_told_from_encoded_ones(name):
    from sklearn import datasets

    split = load_split(DataConfig(name=name), seed=0)
    raw = getattr(datasets, f"load_{name.replace('-', '_')}")().data
    for rows in (raw, raw[:1], raw[5:9]):
        with pytest.raises(InputError, match="not encoded"):
            check_encoded(split.encoder, rows.reshape(-1, *split.encoder.input_shape))
    inputs, labels = split.train.inputs, split.train.targets
    for rows in (inputs, inputs[labels == 0], inputs[labels == 1], inputs[:0], *inputs[:150, None]):
        check_encoded(split.encoder, rows)
    with pytest.raises(InputError, match="original units"):
        check_encoded(split.encoder, raw[:, 1:])


def test_raw_rows_of_a_harmless_size_are_warned_of(load):
    x = np.random.default_rng(0).random((300, 2)).round(4)
    encoder = load([["a", "b", "label"], *([*row, int(row[0] > 0.5)] for row in x)]).encoder
    with pytest.warns(ItgenWarning, match="not encoded"):
        check_encoded(encoder, x)


def test_a_run_neither_predicts_on_raw_rows_nor_counts_repeats_without_their_identifier():
    random = np.random.default_rng(0)
    table = {"id": np.arange(200), "age": random.integers(30, 34, 200)}
    config = load_config({"sgld.steps": 1})
    fitted = fit(Langevin, config, prepare_arrays(config, table, table["age"] > 31))
    assert [text for text in fitted.result.warnings if "Left out" not in text] == []
    with pytest.raises(InputError, match="not encoded"):
        Predictor(fitted).predict_encoded(np.array([[31.0]]))
    assert len(Predictor(fitted).predict_encoded(np.array([[31.0]]), check=False)) == 1


@pytest.mark.parametrize(("name", "dropped"), [("passengerid", True), ("paid", False)])
def test_an_identifier_is_known_in_any_letter_case(name, dropped, load):
    rows = with_column(range(0, 3000, 10), name)
    assert (name not in load(rows).feature_names) == dropped
    assert name in load(rows, rules=1).feature_names


@pytest.mark.slow
def test_a_run_that_names_no_rules_resumes_with_the_first(save, tmp_path):
    settings = {"data.path": save(with_column(["AA", "Aa", "aa", "b"])), "trainer.progress": False}
    run = run_sgld(load_config(settings, {"data.rules": 1, "sgld.steps": 1}), tmp_path / "run")
    stored = run.path / "config.yaml"
    stored.write_text(stored.read_text().replace("  rules: 1\n", ""))
    run_sgld(load_config(settings, {"sgld.steps": 2}), run.path, resume=True)
    assert (run.result()["steps"], run.config().data.rules) == (2, 1)
