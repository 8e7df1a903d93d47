import numpy as np
import pytest
from scipy import stats

from itgen.data import DataConfig, load_split
from itgen.data.loading import split_in_memory
from itgen.errors import InputError


def visits(names, column="patient", sizes=None):
    """Each group's rows give away its number in `x`, and share a coin label."""
    random = np.random.default_rng(0)
    sizes = random.integers(1, 9, len(names)) if sizes is None else sizes
    coins = random.choice(["ill", "well"], len(names))
    rows = [
        [name, k + random.random() / 9, coins[k]]
        for k, name in enumerate(names)
        for _ in range(sizes[k])
    ]
    return [[column, "x", "label"], *rows]


PATIENTS = visits([f"P{k:03}" for k in range(100)])


def parts(split):
    return split.train, split.test, split.reserved


def test_whole_groups_are_dealt_and_the_sizes_count_them(load, assert_same):
    split = load(PATIENTS, group="patient")
    sizes = split.config.train_size, split.config.test_size, split.config.reserved
    assert [len(set(rows.groups)) for rows in parts(split)] == list(sizes) == [55, 20, 25]
    assert sum(map(len, parts(split))) == len(PATIENTS) - 1
    assert (split.feature_names, split.warnings) == (("x",), ())
    assert "by patient, 55 to train on" in split.summary
    feature = split.encoder.features[0]
    numbers = [np.floor(feature.original(r.inputs[:, 0]) + 0.01) for r in parts(split)]
    groups = np.concatenate([rows.groups for rows in parts(split)])
    assert len(set(zip(groups, np.concatenate(numbers), strict=True))) == len(set(groups)) == 100
    assert np.count_nonzero(np.diff(groups)) == 99
    assert_same(load([PATIENTS[0], *PATIENTS[:0:-1]], group=0), split)
    assert list(split.train.take([3, 0]).groups) == list(split.train.groups[[3, 0]])


@pytest.mark.slow
def test_the_deal_is_blind_to_the_sizes_of_the_groups():
    groups = np.repeat(np.arange(10), [200, *[2] * 9])
    inputs, config = np.arange(218.0)[:, None], DataConfig(reserved=3, test_size=2)
    places = []
    for seed in range(150):
        split = split_in_memory(inputs, np.arange(218) % 2, config, seed=seed, groups=groups)
        places.append(np.argmax(list(map(len, parts(split)))))
    assert stats.chisquare(np.bincount(places), [75, 30, 45]).pvalue > 0.001


def test_an_archive_names_an_array_of_groups(tmp_path):
    x, y = np.random.default_rng(0).normal(size=(200, 3)), np.arange(200) % 2
    np.savez(tmp_path / "a.npz", X=x, y=y, who=np.arange(200) // 4, other=np.arange(200) // 5)
    splits = [load_split(DataConfig(path=str(tmp_path / "a.npz"), group=x), seed=0) for x in (2, 3)]
    assert [len(split.train) / split.config.train_size for split in splits] == [4, 5]
    assert splits[0].fingerprint != splits[1].fingerprint


def test_groups_that_cannot_be_kept_apart_are_refused(load, save):
    with pytest.raises(InputError, match="line 3 names no group"):
        load([*PATIENTS[:2], ["", 1.5, "ill"], *PATIENTS[2:]], group="patient")
    with pytest.raises(InputError, match="shares 1 group"):
        load(PATIENTS, group="patient", test_path=save([*PATIENTS[:2], ["Q", 1, "ill"]], "t.csv"))
    with pytest.raises(InputError, match="both name 'label'"):
        load(PATIENTS, group="label")
    with pytest.raises(InputError, match="of the 100 groups"):
        load(PATIENTS, group="patient", train_size=200)
    test = save(visits(["Q1", "Q2"], sizes=[2, 3]), "t.csv")
    split = load(PATIENTS, group="patient", test_path=test)
    assert (split.config.test_size, len(split.test)) == (2, 5)


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (PATIENTS, {}),
        (PATIENTS, {"drop": ["patient"]}),
        (visits(range(100), "subject_id"), {}),
        (visits(range(12), "Speaker", [30] * 12), {}),
        (visits(range(50), "k", [6] * 50), {}),
        (visits([f"M-{k:04}" for k in range(100)], "k"), {}),
        (visits([a + b + "son" for a in "abcdefghij" for b in "klmnopq"], "k"), {}),
    ],
)
def test_a_repeating_identifier_is_warned_of(rows, options, load):
    assert any("name the column in data.group" in text for text in load(rows, **options).warnings)


def test_ordinary_columns_are_not_taken_for_groups(table, load):
    random = np.random.default_rng(0)
    extra = [["id", "state", "group"]]
    extra += [[k, "land " + chr(97 + random.integers(26)), k % 3] for k in range(300)]
    rows = [[*a, *b] for a, b in zip(extra, table, strict=True)]
    for form in (rows, [rows[0], *sorted(rows[1:], key=lambda row: row[3])]):
        assert not any("data.group" in text for text in load(form).warnings)
