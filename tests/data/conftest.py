import csv
import datetime
import io

import numpy as np
import pytest

from itgen.data import DataConfig, load_split


@pytest.fixture
def table():
    """A header and 300 rows with a number, a gappy number, a category, a boolean and a date."""
    random = np.random.default_rng(0)
    rows = [["age", "income", "city", "member", "joined", "label"]]
    for row in range(300):
        age = int(random.integers(-20, 80))
        rows.append(
            [
                age,
                None if row % 9 == 5 else round(float(random.lognormal(7, 1)), 2),
                ["Köln", "New York", "Paris, TX", "NA"][random.integers(4)],
                bool(random.integers(2)),
                datetime.date(2015, 1, 1) + datetime.timedelta(int(random.integers(3000))),
                "good" if age + random.normal(0, 10) > 30 else "bad",
            ]
        )
    return rows


@pytest.fixture
def as_text():
    def render(rows, **dialect):
        text = io.StringIO()
        csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
        return text.getvalue()

    return render


@pytest.fixture
def save(tmp_path, as_text):
    """Write rows, text or bytes to a file, and give its path."""

    def write(content, name="data.csv"):
        content = as_text(content) if isinstance(content, list) else content
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return str(tmp_path / name)

    return write


@pytest.fixture
def load(save):
    """The split of rows, text or bytes."""
    return lambda content, seed=0, kind=None, **options: load_split(
        DataConfig(path=save(content), **options), seed=seed, kind=kind
    )


@pytest.fixture
def assert_same():
    def compare(split, other, ids=True):
        assert split.classes == other.classes
        for part in ("train", "test", "reserved"):
            rows, expected = getattr(split, part), getattr(other, part)
            np.testing.assert_allclose(rows.inputs, expected.inputs, atol=1e-6)
            np.testing.assert_array_equal(rows.targets, expected.targets)
            if ids:
                np.testing.assert_array_equal(rows.ids, expected.ids)
                assert split.fingerprint == other.fingerprint

    return compare
