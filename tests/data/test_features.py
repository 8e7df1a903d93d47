import datetime
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from itgen.data import DataConfig, Encoder, load_split
from itgen.data.encoding.features import fit_feature
from itgen.data.source import Column
from itgen.data.tables.spellings import read_date, read_numeral
from itgen.errors import InputError


def encoded(reserved, values):
    feature = fit_feature(Column("x", np.array(reserved, float)), categorical=False)
    out = np.zeros((len(values), len(feature.names)), np.float32)
    feature.write(Column("x", np.array(values, float)), out)
    return out


def test_a_light_tailed_column_is_standardized():
    values = np.linspace(100, 200, 101)
    expected = (values - values.mean()) / values.std()
    np.testing.assert_allclose(encoded(values, values)[:, 0], expected, atol=1e-6)


def test_outliers_and_near_constant_columns_keep_a_usable_scale():
    bulk = np.random.default_rng(0).normal(size=99)
    assert encoded([*bulk, 1e9], bulk).std() > 0.4
    assert encoded(bulk, [1e9]).item() < 20
    assert encoded([0] * 999 + [5000], [5000]).item() == pytest.approx(1, abs=0.01)


def test_a_missing_number_is_the_median_with_a_flag():
    out = encoded([1, 2, 9, np.nan], [np.nan, 2])
    assert out[0, 0] == out[1, 0]
    assert list(out[:, 1]) == [1, 0]


@pytest.mark.slow
@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=2, unique=True))
def test_any_finite_column_encodes_to_finite_ordered_inputs(values):
    out = encoded(values, sorted(values))[:, 0]
    assert np.isfinite(out).all()
    assert (np.diff(out) >= 0).all()


def test_identifiers_are_dropped_or_warned_of(table, load):
    extra = [["PassengerId", "name", "", "counter", "no of cells"]]
    extra += [[7 * i, f"person {i}", i, i, i * i] for i in range(300)]
    split = load([[*a, *b] for a, b in zip(extra, table, strict=True)])
    assert "'name', 'PassengerId', 'unnamed_2'" in split.warnings[0]
    assert "'counter' counts the rows" in split.warnings[1]
    assert set(split.feature_names) - set(load(table).feature_names) == {"counter", "no of cells"}


def test_the_options_for_categories_and_missing_values(table, load, save):
    rows = [["code", "doors", "depth", "label"]]
    rows += [
        [["1.1.10", "1.10.1"][i % 2], [2, 3, "5+"][i % 3], -999 if i % 4 else i, row[-1]]
        for i, row in enumerate(table[1:])
    ]
    split = load(rows, categorical=["code"], missing=[-999])
    assert split.feature_names == (
        *("code = 1.1.10", "code = 1.10.1", "depth", "depth is missing"),
        *("doors = 2", "doors = 3", "doors = 5+"),
    )
    new = split.encoder.encode_file(save("code,doors,depth\n1.10.1,3.0,-999\nnew,4,1\n"))
    assert np.delete(new, 2, axis=1).tolist() == [[0, 1, 1, 0, 1, 0], [0] * 6]


def stored(encoder):
    return Encoder.from_dict(json.loads(json.dumps(encoder.to_dict(), allow_nan=False)))


def test_a_stored_encoder_gives_new_rows_the_inputs_of_training(table, load, save):
    split = load(table)
    encoder = stored(split.encoder)
    assert encoder == split.encoder
    inputs = encoder.encode_file(save(table))
    dealt = np.concatenate([split.train.inputs, split.test.inputs, split.reserved.inputs])
    assert sorted(inputs.tolist()) == sorted(dealt.tolist())
    assert np.corrcoef(inputs[:, 0], [row[0] for row in table[1:]])[0, 1] > 0.9999
    for count in (1, 2, 30):
        rows = table[: count + 1]
        for form in ([r[4::-1] for r in rows], rows[1:], [r[:5] for r in rows[1:]]):
            np.testing.assert_array_equal(encoder.encode_file(save(form)), inputs[:count])


def test_new_rows_may_spell_booleans_otherwise_and_unknown_values_are_logged(
    table, load, save, caplog
):
    encoder = load(table).encoder
    expected = encoder.encode_file(save(table))
    rows = [table[0], *([*row[:3], int(row[3]), *row[4:]] for row in table[1:])]
    np.testing.assert_array_equal(encoder.encode_file(save(rows)), expected)
    assert not caplog.text
    encoder.encode_file(save([table[0], [1, 2, "Lima", *table[1][3:]]]))
    assert "line 2: column 'city' holds none of the values" in caplog.text


def test_new_rows_with_an_index_in_front_or_in_other_units_are_logged(load, save, caplog):
    rows = np.random.default_rng(0).normal(size=(200, 2)).tolist()
    encoder = load([["w", "u", "label"], *([w, u, "ab"[w > 0]] for w, u in rows)]).encoder
    encoder.encode_file(save(rows))
    assert caplog.messages == ["data.csv has no header, so its columns are taken for 'w', 'u'."]
    encoder.encode_file(save([[index, *row] for index, row in enumerate(rows[:3])]))
    assert "column 3 of 3 is taken for the target" in caplog.text and "far" not in caplog.text
    encoder.encode(np.array(rows) * [1, 1000])
    assert "column 'u' holds" in caplog.text and "column 'w'" not in caplog.text


def test_a_category_that_a_frame_has_turned_into_a_gap_is_logged(load, save, caplog):
    kinds = np.random.default_rng(0).choice(["None", "low", "high"], 300).tolist()
    encoder = load([["kind", "label"], *([kind, "ab"[kind == "low"]] for kind in kinds)]).encoder
    encoder.encode({"kind": kinds})
    assert not caplog.text
    encoder.encode({"kind": [None if kind == "None" else kind for kind in kinds]})
    assert "with the value 'none'" in caplog.text


def test_new_rows_that_do_not_fit_are_refused(table, load, save):
    encoder = load(table).encoder
    for rows, message in (
        ([row[1:] for row in table], "lacks the column 'age'"),
        ([row[:3] for row in table[1:]], "no names to match"),
        ([table[0], ["old", *table[1][1:]], *table[2:4]], "line 2: 'old' is not a number"),
    ):
        with pytest.raises(InputError, match=message):
            encoder.encode_file(save(rows))


def test_one_new_row_is_read_by_the_conventions_of_the_training_file(table, load, save):
    rows = [["joined", "label"], *([f"{row[4]:%d/%m/%Y}", row[5]] for row in table[1:])]
    encoder = stored(load(rows).encoder)
    expected = encoder.encode_file(save("joined\n2020-02-01\n"))
    assert encoder.encode_file(save("joined\n01/02/2020\n")) == expected


def test_two_numbers_map_back_to_their_units(table, load, save):
    rows = [["x", "y", "class"], *([row[0], (row[1] or 1) ** 2, row[5]] for row in table[1:])]
    encoder = load(rows).encoder
    assert encoder.axes == ("x", "y")
    points = encoder.original_units(encoder.encode_file(save(rows)))
    np.testing.assert_allclose(points, [row[:2] for row in rows[1:]], rtol=1e-4, atol=0.5)
    assert load(table).encoder.axes is None


def test_a_damaged_or_newer_encoder_is_refused():
    good = load_split(DataConfig(name="breast-cancer"), seed=0).encoder.to_dict()
    flat = [{**good["features"][0], "spread": 0}]
    for change in ({"format": 2}, {"features": []}, {"features": flat}, {"layout": None}):
        with pytest.raises(InputError, match="stored encoder"):
            Encoder.from_dict({**good, **change})


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *(("1,234.5", 1234.5), ("1.234,5", 1234.5), ("1 234,5", 1234.5), ("1'234", 1234)),
        *(("12,34,567", 1234567), ("(12)", -12), ("12-", -12), ("−.5", -0.5), ("-$3", -3)),
        *(("3 €", 3), ("12.5%", 0.125), ("1,5e3", 1500)),
        *(("1,2,3", None), ("10-14", None), ("-", None), (".", None), ("e5", None), ("$", None)),
    ],
)
def test_numerals(text, value):
    numeral = read_numeral(text)
    assert (numeral and numeral.value) == value


@given(st.datetimes(datetime.datetime(1900, 1, 1), datetime.datetime(2100, 1, 1)))
def test_dates_count_days_as_spreadsheets_do(moment):
    moment = moment.replace(microsecond=0)
    days = (moment - datetime.datetime(1899, 12, 30)) / datetime.timedelta(days=1)
    for form in ("%Y-%m-%dt%H:%M:%Sz", "%d %b %Y %I:%M:%S %p", "%Y/%m/%d %H:%M:%S.000"):
        assert read_date(moment.strftime(form).lower()) == pytest.approx(days, abs=1e-8, rel=0)
