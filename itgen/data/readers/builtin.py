"""The built-in sets."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from itgen.data.identity import image_hashes, table_hashes
from itgen.data.readers.cache import published_file, published_members
from itgen.data.source import Source, Words, array_columns

MIRRORS = {
    "mnist": (
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
    ),
    "fashion-mnist": ("https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion/",),
    "adult": ("https://archive.ics.uci.edu/ml/machine-learning-databases/adult/",),
    "cifar10": ("https://www.cs.toronto.edu/~kriz/",),
}
_IDX_FILES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)
FILES = {
    "mnist": _IDX_FILES,
    "fashion-mnist": _IDX_FILES,
    "adult": ("adult.data", "adult.test"),
    "cifar10": (*(f"data_batch_{k}.bin" for k in range(1, 6)), "test_batch.bin"),
}
SHA256 = {
    "mnist": (
        "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
        "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
        "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
        "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
    ),
    "fashion-mnist": (
        "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
        "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
        "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
        "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
    ),
    "adult": (
        "5b00264637dbfec36bdeaab5676b0b309ff9eb788d63554ca0a249491c86603d",
        "a2a9044bc167a35b2361efbabec64e89d69ce82d9790d2980119aac5fd7e9c05",
    ),
    "cifar10": (
        "cee916563c9f80d84e3cc88e17fdc0941787f1244f00a67874d45b261883ada5",
        "a591ca11fa1708a91ee40f54b3da4784ccd871ecf2137de63f51ada8b3fa57ed",
        "bbe8596564c0f86427f876058170b84dac6670ddf06d79402899d93ceea26f67",
        "014e562d6e23c72197cc727519169a60359f5eccd8945ad5a09d710285ff4e48",
        "755304fc0b379caeae8c14f0dac912fbc7d6cd469eb67a1029a08a39453a9add",
        "8e2eb146ae340b09e24670f29cabc6326dba54da8789dab6768acf480273f65b",
    ),
}
_DIGITS = tuple("0123456789")
_CLOTHES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
_OBJECTS = (
    *("airplane", "automobile", "bird", "cat", "deer"),
    *("dog", "frog", "horse", "ship", "truck"),
)
# Each class of a two-class task, with the digits in it.
_TASKS = {
    "mnist17": {"1": [1], "7": [7]},
    "mnist49": {"4": [4], "9": [9]},
    "mnist56": {"5": [5], "6": [6]},
    "mnist-low-high": {"0-4": [0, 1, 2, 3, 4], "5-9": [5, 6, 7, 8, 9]},
}
_ADULT_COLUMNS = (
    *("age", "workclass", "fnlwgt", "education", "education-num", "marital-status", "occupation"),
    *("relationship", "race", "sex", "capital-gain", "capital-loss", "hours-per-week"),
    *("native-country", "income"),
)


def built_in_source(name: str, root: str | None) -> Source:
    if name == "digits":
        return _digits()
    if name == "breast-cancer":
        return _breast_cancer()
    if name == "adult":
        return _pooled(_adult(root))
    if name == "cifar10":
        return _cifar10(root)
    if name in _TASKS:
        return _pooled(_two_classes(name, root))
    images, labels, held_out = _idx_set(name, root)
    source = _images(name, images, labels, _DIGITS if name == "mnist" else _CLOTHES, 255)
    return replace(source, held_out=held_out, reserved=1000)


def _pooled(source: Source) -> Source:
    """A quarter of all published rows for the test, as in Letarte et al. (2019)."""
    rows = len(source.contents)
    return replace(source, held_out=0, test_size=rows - rows * 3 // 4)


def _images(
    name: str, images: NDArray[Any], labels: NDArray[Any], classes: tuple[str, ...], brightest: int
) -> Source:
    return Source(
        name=name,
        labels=Words(labels.astype(np.int32), classes),
        contents=image_hashes(images),
        images=images[:, None] if images.ndim == 3 else images,
        brightest=brightest,
        classes=classes,
    )


def _digits() -> Source:
    from sklearn.datasets import load_digits

    bunch = load_digits()
    source = _images("digits", bunch.images, bunch.target, _DIGITS, 16)
    return replace(source, reserved=50, test_size=297)


def _breast_cancer() -> Source:
    from sklearn.datasets import load_breast_cancer

    bunch = load_breast_cancer()
    names, classes = list(map(str, bunch.feature_names)), tuple(map(str, bunch.target_names))
    columns = array_columns(bunch.data, names)
    return Source(
        name="breast-cancer",
        labels=Words(bunch.target.astype(np.int32), classes),
        contents=table_hashes(columns, len(bunch.target)),
        columns=columns,
        target="diagnosis",
        layout=(*names, "diagnosis"),
        classes=classes,
        reserved=50,
    )


def _published(name: str, root: str | None) -> list[bytes]:
    return [
        published_file(file, sha256=sha256, subfolder=name, mirrors=MIRRORS[name], root=root)
        for file, sha256 in zip(FILES[name], SHA256[name], strict=True)
    ]


def _idx_set(name: str, root: str | None) -> tuple[NDArray[np.uint8], NDArray[np.uint8], int]:
    """The training and then the test images, their labels, and the number of test images."""
    files = _published(name, root)
    images = [np.frombuffer(file, np.uint8, offset=16).reshape(-1, 28, 28) for file in files[::2]]
    labels = [np.frombuffer(file, np.uint8, offset=8) for file in files[1::2]]
    return np.concatenate(images), np.concatenate(labels), len(labels[1])


def _two_classes(name: str, root: str | None) -> Source:
    images, digits, _ = _idx_set("mnist", root)
    first, second = _TASKS[name].values()
    kept = np.isin(digits, first + second)
    return _images(name, images[kept], np.isin(digits[kept], second), tuple(_TASKS[name]), 255)


def _cifar10(root: str | None) -> Source:
    files = published_members(
        "cifar-10-binary.tar.gz",
        sums=dict(zip(FILES["cifar10"], SHA256["cifar10"], strict=True)),
        subfolder="cifar-10-batches-bin",
        mirrors=MIRRORS["cifar10"],
        root=root,
    )
    # A record is a label, then the red, green and blue planes.
    batches = [np.frombuffer(file, np.uint8).reshape(-1, 1 + 3 * 32 * 32) for file in files]
    images = np.concatenate([batch[:, 1:] for batch in batches]).reshape(-1, 3, 32, 32)
    labels = np.concatenate([batch[:, 0] for batch in batches])
    source = _images("cifar10", images, labels, _OBJECTS, 255)
    return replace(source, held_out=len(batches[-1]), reserved=1000)


def _adult(root: str | None) -> Source:
    from itgen.data.readers.tables import published_table

    source = published_table("adult", _published("adult", root))
    *names, target = _ADULT_COLUMNS
    source.columns = [replace(c, name=name) for c, name in zip(source.columns, names, strict=True)]
    return replace(source, target=target, layout=_ADULT_COLUMNS, classes=("<=50K", ">50K"))
