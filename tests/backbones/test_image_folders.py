import os
import shutil

import numpy as np
import pytest
from PIL import Image

from itgen.data import DataConfig, load_split
from itgen.data.images import decoding
from itgen.data.lazy import LazyRows
from itgen.errors import InputError
from tests.backbones.tiny import write_images


def split_of(path, **options):
    return load_split(DataConfig(path=str(path), **options), seed=0, image_size=4)


@pytest.fixture
def pets(tmp_path):
    write_images(tmp_path / "pets", 20)
    return tmp_path / "pets"


def test_sub_folders_are_the_classes(pets):
    split = load_split(DataConfig(path=str(pets)), seed=0)
    assert (split.classes, split.train.inputs.shape) == (("blue", "red"), (11, 3, 32, 32))
    colours = split.train.inputs.mean((2, 3))
    assert np.array_equal(colours[:, 0] > colours[:, 2], split.train.targets)
    assert [name.split(os.sep)[0] for name in split.train_lines] == [
        split.classes[k] for k in split.train.targets
    ]


def test_names_formats_and_clutter_change_nothing(pets):
    before = split_of(pets)
    (pets / "red" / "deeper").mkdir()
    (pets / "red" / "1.png").rename(pets / "red" / "deeper" / "NO EXTENSION")
    Image.open(pets / "red" / "3.png").save(pets / "red" / "é.BMP")
    (pets / "red" / "3.png").unlink()
    for name in (".DS_Store", "red/._5.png", "red/Thumbs.db", "red/notes.txt", "labels/all.csv"):
        (pets / name).parent.mkdir(exist_ok=True)
        (pets / name).write_text("x")
    shutil.copytree(pets / "red", pets / ".ipynb_checkpoints")
    shutil.copy(pets / "red" / "5.png", pets / "cover.png")
    (pets / "blue" / "loop").symlink_to(pets)
    after = split_of(pets)
    assert (after.fingerprint, after.classes) == (before.fingerprint, before.classes)
    assert np.array_equal(after.train.inputs, before.train.inputs)
    assert "2 files" in after.summary and "'red/notes.txt'" in after.summary
    assert len(after.warnings) == 1 and "'cover.png'" in after.warnings[0]


def test_every_mode_is_read_as_a_viewer_shows_it(pets, tmp_path):
    grey = np.arange(0, 256, 16, dtype=np.uint8).reshape(4, 4)
    upright, exif = Image.fromarray(grey), Image.Exif()
    exif[0x0112] = 6
    (new := tmp_path / "new").mkdir()
    for mode, suffix in [("L", "png"), ("P", "gif"), ("LA", "png"), ("CMYK", "tif")]:
        upright.convert(mode).save(new / f"{mode}.{suffix}")
    Image.fromarray(257 * grey.astype(np.uint16)).save(new / "deep.png")
    Image.fromarray(grey.astype(np.float32) / 255).save(new / "float.tif")
    upright.rotate(90).save(new / "turned.png", exif=exif)
    Image.merge("RGBA", [Image.new("L", (4, 4))] * 3 + [Image.fromarray(255 - grey)]).save(
        new / "shadow.png"
    )
    encoder = split_of(pets).encoder
    wanted = np.broadcast_to(grey / 255, (8, 3, 4, 4))
    np.testing.assert_allclose(encoder.encode_file(new), wanted, atol=1e-6)
    np.testing.assert_allclose(encoder.encode_file(new / "turned.png"), wanted[:1], atol=1e-6)


def test_image_files_suit_a_run_on_grey_arrays_of_another_scale(tmp_path):
    Image.new("RGB", (20, 30), (51, 51, 51)).save(tmp_path / "one.png")
    found = load_split(DataConfig(name="digits"), seed=0).encoder.encode_file(tmp_path / "one.png")
    np.testing.assert_allclose(found, np.full((1, 1, 8, 8), 0.2), atol=1e-6)


def test_all_damaged_files_are_named_at_once(pets):
    whole = (pets / "red" / "1.png").read_bytes()
    for name, content in {"cut.png": whole[:90], "empty.jpg": b"", "phone.HEIC": b"x"}.items():
        (pets / "red" / name).write_bytes(content)
    (pets / "red" / "gone.png").symlink_to(pets / "nowhere")
    with pytest.raises(InputError, match=r"(?s)4 problems.*cut.*empty.*gone.*phone.*remove it"):
        split_of(pets)


@pytest.mark.parametrize("names", [("train", "test", "val"), ("Train", "valid", "unlabelled")])
def test_a_test_folder_gives_the_test_rows(names, tmp_path):
    for seed, (name, count) in enumerate(zip(names, (12, 6, 4), strict=True)):
        write_images(tmp_path / "set" / "unpacked" / name, count, seed)
    split = split_of(tmp_path / "set")
    assert (len(split.train) + len(split.reserved), len(split.test)) == (12, 6)
    assert not split.test_dealt and f"left out '{names[2]}'" in split.summary
    train, test = (tmp_path / "set" / "unpacked" / name for name in names[:2])
    assert split_of(train, test_path=str(test)).fingerprint == split.fingerprint
    shutil.copy(train / "red" / "1.png", test / "red" / "copy.png")
    assert "1 of the test file's 7 rows are also in" in split_of(tmp_path / "set").warnings[0]


def test_a_train_may_be_a_class(tmp_path):
    write_images(tmp_path / "set", 12, classes=("car", "train/steam", "test"))
    assert split_of(tmp_path / "set").classes == ("car", "test", "train")


def test_many_images_stay_on_disk(pets, monkeypatch):
    before = split_of(pets)
    monkeypatch.setattr(decoding, "_VALUES_IN_MEMORY", 100)
    after = split_of(pets)
    assert isinstance(after.train.inputs, LazyRows)
    assert np.array_equal(after.train.inputs, before.train.inputs)
    assert np.array_equal(after.encoder.encode_file(pets), before.encoder.encode_file(pets))


def test_refusals_name_the_fix(pets, tmp_path):
    write_images(tmp_path / "one", 6, classes=("red",))
    for path, options, message in [
        (pets / "red", {}, "sub-folder with its name"),
        (tmp_path / "one", {}, "one class only"),
        (pets, {"target": "label"}, r"remove data\.target"),
        (pets, {"test_path": str(pets)}, "overlap"),
        (pets, {"test_path": str(pets / "red" / "1.png")}, "must be one too"),
    ]:
        with pytest.raises(InputError, match=message):
            split_of(path, **options)
