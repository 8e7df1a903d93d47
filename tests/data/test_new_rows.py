import numpy as np
import pandas as pd
import pytest

from itgen import InputError
from itgen.data import DataConfig, load_split


@pytest.mark.parametrize("header", [False, True])
@pytest.mark.parametrize("width", [1, 3])
def test_new_rows_below_a_short_counting_header_are_warned_of(width, header, tmp_path, caplog):
    inputs = np.random.default_rng(0).normal(size=(200, width))
    np.savez(tmp_path / "rows.npz", x=inputs, y=inputs[:, 0] > 0)
    encoder = load_split(DataConfig(name=None, path=str(tmp_path / "rows.npz")), seed=0).encoder
    pd.DataFrame(inputs).to_csv(tmp_path / "new.csv", index=False, header=header)
    assert len(encoder.encode_file(tmp_path / "new.csv")) == 200 + header
    assert ("SHIFTED BY ONE ROW" in caplog.text) == header


@pytest.mark.parametrize(("factor", "noted"), [(1, False), (100, True)])
def test_a_few_new_rows_in_other_units_are_noted(factor, noted, tmp_path, caplog):
    shares = np.random.default_rng(0).uniform(0.3, 0.7, (200, 1))
    np.savez(tmp_path / "rows.npz", x=shares, y=shares[:, 0] > 0.5)
    encoder = load_split(DataConfig(name=None, path=str(tmp_path / "rows.npz")), seed=0).encoder
    encoder.encode(factor * shares[:2])
    assert ("far from those" in caplog.text) == noted


def test_a_column_of_0_and_1_may_come_back_as_booleans(tmp_path):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame({"flag": generator.integers(2, size=200), "age": range(200), "y": 0})
    frame.assign(y=frame.flag, age=frame.age / 2).to_csv(tmp_path / "rows.csv", index=False)
    config = DataConfig(name=None, path=str(tmp_path / "rows.csv"), target="y")
    encoder = load_split(config, seed=0).encoder
    numbers = pd.DataFrame({"flag": [1, 0, np.nan], "age": [1.0, 0, 1]})
    booleans = numbers.astype({"flag": "boolean"})
    booleans.to_csv(tmp_path / "new.csv", index=False)
    assert np.array_equal(encoder.encode(booleans), encoder.encode(numbers))
    assert np.array_equal(encoder.encode_file(tmp_path / "new.csv"), encoder.encode(numbers))
    with pytest.raises(InputError, match="'true' is not a number"):
        encoder.encode(numbers.astype({"age": bool}))


@pytest.mark.parametrize(
    ("factor", "note"), [(1, ""), (0.01, "varies far less"), (np.nan, "empty")]
)
def test_a_column_that_has_lost_its_variation_is_noted(factor, note, tmp_path, caplog):
    percent = np.random.default_rng(0).uniform(0, 100, (200, 1))
    np.savez(tmp_path / "rows.npz", x=percent, y=percent[:, 0] > 50)
    encoder = load_split(DataConfig(name=None, path=str(tmp_path / "rows.npz")), seed=0).encoder
    encoder.encode(factor * percent[:20])
    assert note in caplog.text and bool(note) == bool(caplog.text)


@pytest.mark.parametrize("header", [True, False])
def test_columns_that_are_matched_by_position_are_named(header, tmp_path, caplog):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 2)), columns=["b", "a"])
    frame.assign(label=frame.a > 0).to_csv(path := tmp_path / "rows.csv", index=False)
    encoder = load_split(DataConfig(name=None, path=str(path)), seed=0).encoder
    frame.to_csv(path, index=False, header=header)
    encoder.encode_file(path)
    assert ("taken for 'b', 'a'" in caplog.text) != header


DAYS = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(200) * 7 % 365, unit="D")


def encoder_of(folder, **columns):
    pd.DataFrame(columns | {"label": ["a", "b"] * 100}).to_csv(folder / "rows.csv", index=False)
    return load_split(DataConfig(name=None, path=str(folder / "rows.csv")), seed=0).encoder


@pytest.mark.parametrize("count", [1, 30])
def test_numbers_in_the_place_of_dates_are_refused_unless_they_count_days(count, tmp_path):
    encoder, days = encoder_of(tmp_path, day=DAYS), DAYS[:count]
    serial = (days - pd.Timestamp("1899-12-30")).days
    assert np.array_equal(encoder.encode({"day": serial}), encoder.encode({"day": days}))
    assert np.isfinite(encoder.encode({"day": serial + 20_000})).all()
    for numbers in (days.strftime("%Y%m%d").astype(int), days.as_unit("ms").astype(int), days.year):
        with pytest.raises(InputError, match="trained on dates, but holds the number"):
            encoder.encode({"day": numbers})


@pytest.mark.parametrize("years", [-54, 0, 54])
def test_only_dates_that_are_far_earlier_are_noted(years, tmp_path, caplog):
    encoder_of(tmp_path, day=DAYS).encode({"day": DAYS + pd.DateOffset(years=years)})
    assert ("an early date" in caplog.text) == bool(caplog.text) == (years < 0)


@pytest.mark.parametrize(
    ("rows", "renamed", "noted"),
    [(200, 21, True), (200, 19, False), (40, 10, True), (40, 9, False)],
)
def test_a_common_category_in_another_spelling_is_noted(rows, renamed, noted, tmp_path, caplog):
    sides = ["north", "east", "south", "west"] * 50
    encoder_of(tmp_path, side=sides).encode({"side": sides[renamed:rows] + ["N"] * renamed})
    assert (
        (f"position {rows - renamed}: column 'side'" in caplog.text) == bool(caplog.text) == noted
    )


@pytest.mark.parametrize(("width", "noted"), [(0.09, True), (0.11, False)])
def test_variation_counts_as_lost_below_a_tenth_of_the_spread(width, noted, tmp_path, caplog):
    encoder = encoder_of(tmp_path, size=np.random.default_rng(0).normal(size=200))
    (feature,) = encoder.features
    encoder.encode({"size": feature.median + feature.spread * np.linspace(0, width, 20)})
    assert ("varies far less" in caplog.text) == noted
