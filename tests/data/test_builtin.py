"""The published sets, on small stand-ins that a server on loopback hands out."""

import functools
import gzip
import hashlib
import http.server
import io
import tarfile
import threading

import numpy as np
import pytest

from itgen.data import DataConfig, load_split
from itgen.data.readers import builtin
from itgen.data.readers.cache import cache_folder
from itgen.errors import InputError


class QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


def idx_files(count, seed):
    labels = (np.arange(count) % 10).astype(np.uint8)
    images = np.random.default_rng(seed).integers(256, size=(count, 784), dtype=np.uint8)
    images[:, 0] = labels
    return bytes(16) + images.tobytes(), bytes(8) + labels.tobytes()


def adult_file(start, stop, end):
    return "".join(
        f"{i}, {'?' if i % 3 else 'Private'}, {'1, ' * 12}{'>50K' if i % 2 else '<=50K'}{end}\n"
        for i in range(start, stop)
    )


def cifar_files():
    """Six batches of ten images, whose red plane starts with the label."""
    records = np.random.default_rng(0).integers(256, size=(6, 10, 3073), dtype=np.uint8)
    records[:, :, 0] = records[:, :, 1] = np.arange(10)
    records[5, :, 1 + 1024 + 1] = 255
    return [batch.tobytes() for batch in records]


def write_cifar_archive(folder, files):
    with tarfile.open(folder / "cifar-10-binary.tar.gz", "w:gz", compresslevel=0) as archive:
        for name, content in zip(builtin.FILES["cifar10"], files, strict=True):
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The folder behind the only mirrors there are; the first mirror has no files."""
    folder = tmp_path / "served"
    folder.mkdir()
    adult = adult_file(0, 150, ""), "|title\n" + adult_file(150, 200, ".")
    contents = {
        "mnist": [*idx_files(1200, 0), *idx_files(200, 1)],
        "adult": [text.encode() for text in adult],
    }
    sums = {}
    for name, files in contents.items():
        sums[name] = [hashlib.sha256(content).hexdigest() for content in files]
        for file, content in zip(builtin.FILES[name], files, strict=True):
            (folder / file).write_bytes(gzip.compress(content, 0) if ".gz" in file else content)
    sums["cifar10"] = [hashlib.sha256(content).hexdigest() for content in cifar_files()]
    write_cifar_archive(folder, cifar_files())
    handler = functools.partial(QuietHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/"
        monkeypatch.setattr(builtin, "MIRRORS", dict.fromkeys(sums, (address + "gone/", address)))
        monkeypatch.setattr(builtin, "SHA256", sums)
        monkeypatch.setenv("ITGEN_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "*")
        yield folder
        server.shutdown()


def split_of(name, seed=0, **options):
    return load_split(DataConfig(name=name, **options), seed=seed)


def digit_by_id(split):
    parts = (split.train, split.test, split.reserved)
    return {i: round(255 * x[0, 0, 0]) for p in parts for i, x in zip(p.ids, p.inputs, strict=True)}


def test_a_download_is_cached_and_a_damaged_copy_fetched_again(served, assert_same):
    first = split_of("mnist")
    assert (len(first.train), len(first.test), len(first.reserved)) == (200, 200, 1000)
    cached = sorted((cache_folder() / "mnist").iterdir())
    assert [path.name for path in cached] == sorted(builtin.FILES["mnist"])
    cached[0].write_bytes(cached[0].read_bytes()[:100])
    for path in cached[1:]:
        (served / path.name).unlink()
    assert_same(split_of("mnist"), first)
    assert cached[0].read_bytes() == (served / cached[0].name).read_bytes()


def test_a_download_with_the_wrong_sum_is_not_kept(served):
    (served / "adult.data").write_text("<html>moved</html>")
    with pytest.raises(InputError, match=r"404.*wrong SHA-256.*data\.root"):
        split_of("adult")
    assert not list(cache_folder().rglob("*"))


def test_a_root_may_be_unpacked_is_checked_and_downloads_nothing(served, tmp_path):
    packed = served / builtin.FILES["mnist"][1]
    packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
    packed.unlink()
    assert len(split_of("mnist", root=str(served)).train) == 200
    packed.with_suffix("").write_bytes(b"other")
    with pytest.raises(InputError, match="wrong SHA-256"):
        split_of("mnist", root=str(served))
    with pytest.raises(InputError, match="holds no train-images"):
        split_of("mnist", root=str(tmp_path))
    assert not cache_folder().exists()


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("mnist17", {1}, {7}),
        ("mnist49", {4}, {9}),
        ("mnist56", {5}, {6}),
        ("mnist-low-high", {0, 1, 2, 3, 4}, {5, 6, 7, 8, 9}),
    ],
)
def test_two_class_tasks_pool_the_files_and_share_ids_with_mnist(name, first, second, served):
    split = split_of(name, seed=1, root=str(served))
    assert len(split.train) + len(split.reserved) == 0.75 * 140 * len(first | second)
    digits = digit_by_id(split_of("mnist", root=str(served)))
    assert digit_by_id(split).items() <= digits.items()
    for target, wanted in enumerate((first, second)):
        assert {digits[i] for i in split.train.ids[split.train.targets == target]} == wanted


def test_adult_pools_its_files_and_shares_ids_with_the_plain_file(served):
    split = split_of("adult")
    assert (len(split.train) + len(split.reserved), len(split.test)) == (150, 50)
    assert split.feature_names == ("age", "workclass = ?", "workclass = private")
    assert set(split.train.targets) == set(split.test.targets) == {0, 1}
    plain = load_split(DataConfig(path=str(served / "adult.data"), target=-1), seed=5)
    assert set(plain.train.ids) < {*split.train.ids, *split.test.ids, *split.reserved.ids}


def test_cifar10_is_downloaded_once_and_read_from_any_root(served, assert_same):
    first = split_of("cifar10", reserved=5)
    assert (len(first.train), len(first.test), first.classes[3]) == (45, 10, "cat")
    assert np.array_equal(np.round(255 * first.train.inputs[:, 0, 0, 0]), first.train.targets)
    assert np.all(first.test.inputs[:, 1, 0, 1] == 1)
    for root in (served, cache_folder(), cache_folder() / "cifar-10-batches-bin"):
        assert np.array_equal(
            split_of("cifar10", reserved=5, root=str(root)).train.inputs, first.train.inputs
        )
    (served / "cifar-10-binary.tar.gz").unlink()
    assert_same(split_of("cifar10", reserved=5), first)


@pytest.mark.parametrize("cut", [False, True])
def test_a_wrong_or_cut_archive_is_refused_and_not_kept(cut, served):
    write_cifar_archive(served, cifar_files()[:: 1 if cut else -1])
    archive = served / "cifar-10-binary.tar.gz"
    archive.write_bytes(archive.read_bytes()[: 100_000 if cut else None])
    with pytest.raises(InputError, match=r"could not download.*data\.root"):
        split_of("cifar10")
    with pytest.raises(InputError, match="not the published file"):
        split_of("cifar10", root=str(served))
    assert not cache_folder().exists()


def test_the_cache_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("ITGEN_CACHE", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_folder() == tmp_path / "itgen"
