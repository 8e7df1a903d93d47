import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer, load_digits

from itgen.data import DataConfig, load_split
from itgen.errors import InputError

IMAGES = np.random.default_rng(0).integers(256, size=(100, 6, 5, 3), dtype=np.uint8)
VECTORS = np.random.default_rng(1).normal(size=(100, 12)).astype(np.float32)
LABELS = np.arange(100) % 2


@pytest.fixture
def archive(tmp_path):
    def write(name="a.npz", **arrays):
        np.savez(tmp_path / name, **arrays)
        return str(tmp_path / name)

    return write


def split_of(path, **options):
    return load_split(DataConfig(path=path, **options), seed=0)


def test_images_come_out_channels_first_within_0_and_1(archive):
    path = archive(images=IMAGES, labels=np.array([b"cat", b"dog"])[LABELS])
    split = split_of(path)
    assert (split.classes, split.feature_names) == (("cat", "dog"), ())
    expected = IMAGES.transpose(0, 3, 1, 2) / np.float32(255)
    np.testing.assert_array_equal(split.encoder.encode_file(path), expected)
    for image, target in zip(split.train.inputs, split.train.targets, strict=True):
        assert LABELS[(expected == image).all(axis=(1, 2, 3))] == target
    with pytest.raises(InputError, match="save them on that scale"):
        split.encoder.encode_file(archive(X=IMAGES / 255))


def test_other_pixel_scales_are_fitted_on_reserved_rows(archive):
    path = archive(X=IMAGES / 64 - 2, y=LABELS)
    reserved = split_of(path).reserved.inputs
    assert (reserved.min(), reserved.max()) == (0, 1)
    with pytest.raises(InputError, match="needs reserved rows"):
        split_of(path, reserved=0, classes="all")


def test_embeddings_keep_their_order_and_their_ids_under_other_labels(archive):
    split = split_of(archive(a=VECTORS, b=LABELS.astype(float)))
    assert split.classes == ("0", "1")
    inputs = split.encoder.encode_file(archive(X=VECTORS))
    assert all(np.corrcoef(inputs[:, i], VECTORS[:, i])[0, 1] > 0.95 for i in range(12))
    other = split_of(archive(X=VECTORS, y=LABELS, z=np.arange(100) // 50), target="z")
    ids = [{*s.train.ids, *s.test.ids, *s.reserved.ids} for s in (split, other)]
    assert ids[0] == ids[1]
    assert split.fingerprint != other.fingerprint


def test_test_rows_from_a_second_file_or_the_same_one(archive, assert_same):
    x, y = np.split(VECTORS, [70]), np.split(LABELS, [70])
    two = split_of(archive(X=x[0], y=y[0]), test_path=archive("b.npz", X=x[1], y=y[1]))
    assert len(two.test) == 30
    assert_same(split_of(archive(x_train=x[0], y_train=y[0], x_test=x[1], y_test=y[1])), two)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"X": VECTORS, "y": LABELS.astype(object)}, "Python objects"),
        ({"X": VECTORS, "y": LABELS[:-1]}, "100 rows need one"),
        ({"X": VECTORS, "y": np.eye(2)[LABELS]}, "argmax"),
        ({"X": VECTORS}, "holds the labels is unclear"),
        ({"a": VECTORS, "b": VECTORS, "y": LABELS}, "holds the inputs is unclear"),
        ({"X": VECTORS.astype(str), "y": LABELS}, "must be numbers"),
        ({"X": np.where(VECTORS > 2, np.inf, VECTORS), "y": LABELS}, r"index \d+: .* infinite"),
        ({"X": np.where(IMAGES > 254, np.nan, IMAGES), "y": LABELS}, r"index \d+: .* NaN"),
    ],
)
def test_faulty_archives_are_refused(arrays, message, archive):
    with pytest.raises(InputError, match=message):
        split_of(archive(**arrays))


def test_a_corrupt_archive_is_refused(archive, save):
    with open(archive(X=VECTORS, y=LABELS), "rb") as file:
        content = file.read()
    for damaged in (content[:2000], content[:2000] + bytes(8) + content[2008:]):
        with pytest.raises(InputError, match="corrupt npz"):
            split_of(save(damaged, "b.npz"))


def test_the_bundled_sets_encode_a_csv_of_numbers(save):
    pixels, labels = load_digits(return_X_y=True)
    encoder = load_split(DataConfig(), seed=0).encoder
    named = [["label", *range(64)], *np.column_stack([labels, pixels])[:3].tolist()]
    named[0][1:] = [f"pixel{i}" for i in range(64)]
    for rows in (pixels[:3].tolist(), named):
        expected = pixels[:3].reshape(3, 1, 8, 8) / 16
        np.testing.assert_array_equal(encoder.encode_file(save(rows)), expected)
    with pytest.raises(InputError, match="an image has 64 pixels"):
        encoder.encode_file(save(pixels[:3, :60].tolist()))
    split = load_split(DataConfig(name="breast-cancer"), seed=0)
    inputs = split.encoder.encode_file(save(load_breast_cancer().data.tolist()))
    assert set(map(tuple, split.train.inputs)) < set(map(tuple, inputs))
