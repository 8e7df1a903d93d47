import pickle
import tracemalloc

import numpy as np
import pytest

from itgen.data import DataConfig, limits, load_split
from itgen.data.lazy import LazyRows
from itgen.errors import InputError
from itgen.runs import Predictor, load_config, run_sgld
from itgen.runs.resuming import check_unchanged

RANDOM = np.random.default_rng(0)
VECTORS = RANDOM.standard_t(2, (400, 6)).astype(np.float32)
LABELS = (VECTORS[:, 0] > 0).astype(int)
GAPPY = np.where(RANDOM.random((400, 6)) < [0, 0.2, 0, 0, 0.2, 0], np.nan, VECTORS)
IMAGES = RANDOM.integers(256, size=(400, 6, 5, 3), dtype=np.uint8)


@pytest.fixture
def npy(tmp_path):
    def write(array, name="X.npy"):
        np.save(tmp_path / name, array)
        return str(tmp_path / name)

    write(LABELS, "y.npy")
    return write


@pytest.fixture
def on_disk(monkeypatch):
    monkeypatch.setattr(limits, "VALUES_IN_MEMORY", 100)


def split_of(path, **options):
    return load_split(DataConfig(path=path, **{"target": "y.npy"} | options), seed=0)


def test_a_small_array_is_read_as_an_archive_would_be(npy, tmp_path, assert_same):
    np.savez(tmp_path / "a.npz", X=VECTORS, y=LABELS)
    expected = split_of(str(tmp_path / "a.npz"), target="y")
    assert_same(split := split_of(npy(VECTORS)), expected)
    assert split.config.target == str(tmp_path / "y.npy")
    whole = npy(np.column_stack([VECTORS, LABELS]), "whole.npy")
    assert_same(split := split_of(whole, target=-1), expected)
    encoded = expected.encoder.encode(VECTORS)
    for path in (whole, npy(VECTORS)):
        np.testing.assert_array_equal(split.encoder.encode_file(path), encoded)


@pytest.mark.parametrize(
    ("array", "options"),
    [
        (VECTORS, {}),
        (GAPPY.astype(">f8"), {"drop": [2]}),
        ((VECTORS * 9).astype(np.int16), {"missing": [3]}),
        (np.column_stack([VECTORS, np.arange(400) % 3]), {"categorical": [6]}),
        (np.column_stack([VECTORS[:, :2], LABELS, VECTORS[:, 2:]]), {"target": 2}),
        (IMAGES, {}),
        (IMAGES[..., 0] / 64, {}),
    ],
)
def test_rows_on_disk_are_those_of_the_file_with_their_labels(array, options, npy, on_disk):
    split = split_of(path := npy(array), **options)
    inputs = np.delete(array, 2, axis=1) if "target" in options else array
    expected, found = split.encoder.encode(inputs).reshape(400, -1), []
    from_file = np.asarray(split.encoder.encode_file(path)).reshape(400, -1)
    np.testing.assert_allclose(from_file, expected, atol=1e-5)
    for rows in (split.train, split.test, split.reserved):
        assert isinstance(rows.inputs, LazyRows)
        inputs = np.asarray(pickle.loads(pickle.dumps(rows)).inputs).reshape(len(rows), -1)
        places = [np.abs(expected - row).max(1).argmin() for row in inputs]
        np.testing.assert_allclose(inputs, expected[places], atol=1e-5)
        np.testing.assert_array_equal(rows.targets, LABELS[places])
        found += places
    assert sorted(found) == list(range(400))
    np.testing.assert_array_equal(split.train.take([7, 2]).inputs[0], split.train.inputs[7])


def test_the_order_of_rows_on_disk_changes_nothing(npy, on_disk):
    whole = np.column_stack([VECTORS, np.arange(400) // 4, LABELS])
    first, second = (
        split_of(npy(x, name), target=-1, group=6)
        for x, name in ((whole, "a.npy"), (whole[::-1], "b.npy"))
    )
    assert (first.fingerprint, len(first.feature_names)) == (second.fingerprint, 6)
    np.testing.assert_array_equal(first.train.inputs, second.train.inputs)
    assert len(first.train) == 4 * first.config.train_size


@pytest.mark.parametrize(
    ("array", "options", "message"),
    [
        (VECTORS, {"target": None}, "set data.target to an npy file"),
        (VECTORS, {"target": "labels.npy"}, "does not exist"),
        (VECTORS[1:], {}, "399 rows need one"),
        (VECTORS.astype(object), {}, "Python objects"),
        (np.asfortranarray(VECTORS), {}, "ascontiguousarray"),
        (np.where(np.arange(400)[:, None] == 77, np.inf, VECTORS), {}, "index 77 holds an inf"),
        (IMAGES, {"target": -1}, "no columns"),
    ],
)
def test_faulty_arrays_are_refused(array, options, message, npy, on_disk):
    with pytest.raises(InputError, match=message):
        split_of(npy(array), **options)


def test_a_file_that_changes_under_a_split_is_refused(npy, on_disk):
    split = split_of(npy(VECTORS))
    npy(VECTORS[:300])
    with pytest.raises(InputError, match="changed while in use"):
        split.train.inputs[:5]


def test_a_file_of_labels_may_move_between_a_run_and_its_resume():
    first, moved = (
        load_config({"data.path": "X.npy", "data.target": x}) for x in ("a.npy", "b.npy")
    )
    check_unchanged(moved, first, ("data",))
    with pytest.raises(InputError, match="cannot resume"):
        check_unchanged(load_config(first, {"data.target": 3}), first, ("data",))


@pytest.mark.slow
@pytest.mark.long
def test_a_run_never_holds_the_whole_array(npy, on_disk, tmp_path):
    x = RANDOM.standard_normal((100_000, 200), np.float32)
    settings = {"data.path": npy(x), "data.target": npy(x[:, :20].sum(1) > 0, "y.npy")}
    settings |= {"sgld.steps": 3, "sgld.evaluate_every": 3, "trainer.progress": False}
    config = load_config(settings)
    run_sgld(load_config(settings, {"data.train_size": 99, "data.test_size": 9}), tmp_path / "warm")
    tracemalloc.start()
    result = run_sgld(config, tmp_path / "run").result()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes * 0.6
    predicted = Predictor(tmp_path / "run").predict_file(npy(x[:2000], "new.npy"))
    error = np.mean(np.array(predicted) != (x[:2000, :20].sum(1) > 0).astype(str))
    assert error == pytest.approx(result["train_error"], abs=0.04)
    assert result["bounds"]["certificate"]["risk"] < 0.45
