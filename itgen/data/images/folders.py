"""A folder with a sub-folder of images for each class, and a folder of images to predict on."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from itgen.data.config import DataConfig
from itgen.data.images.decoding import is_image, read_files
from itgen.data.source import Source, Words
from itgen.data.text import counted, listed, natural_order, printable, quoted, tidy
from itgen.errors import InputError

DEFAULT_SIDE = 32
_MANY_FOLDERS = 20
_TRAIN = ("train", "training")
_TEST = ("test", "testing", "val", "valid", "validation")  # in the order of preference
_CLUTTER = ("__macosx", "thumbs.db", "desktop.ini", "@eadir")
_TABLE_KEYS = ("target", "group", "text", "header", "decimal", "date_order", "encoding", "sheet")
_LAYOUT = "Put each class's images into a sub-folder with its name, such as cats/1.jpg"


@dataclass
class _Listing:
    """The images below a folder and its other files, by their paths within it."""

    images: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)

    def classes(self) -> set[str]:
        return {name.partition("/")[0] for name in self.images if "/" in name}

    def within(self, folder: str) -> "_Listing":
        start = folder + "/"
        parts = (self.images, self.others)
        return _Listing(*([x.removeprefix(start) for x in p if x.startswith(start)] for p in parts))


def image_files(path: Path) -> list[str] | None:
    """The images below a folder in their order, or the name of one image; otherwise None."""
    if not os.path.isdir(path):
        return [path.name] if os.path.isfile(path) and is_image(path) else None
    if not (images := _listing(path).images):
        raise InputError(f"{_shown(path)} holds no images: give a folder of PNG or JPEG files")
    return images


def read_new_images(path: Path, names: list[str], shape: tuple[int, ...]) -> Any:
    """The `image_files` of `path`, as uint8 in the `shape` that was trained on."""
    if shape[0] not in (1, 3):
        raise InputError(
            f"the run was trained on images with {shape[0]} channels, which no image file has: "
            "save the new ones as an npz file"
        )
    return read_files(path if path.is_dir() else path.parent, names, shape)[0]


def folder_source(path: Path, config: DataConfig, side: int | None) -> Source:
    """The images of `config.path`, followed by those of its test folder or `config.test_path`."""
    if key := next((key for key in _TABLE_KEYS if getattr(config, key) is not None), None):
        raise InputError(
            f"{_shown(path)} is a folder, whose sub-folders are classes of images: remove "
            f"data.{key}, or set data.path to a file"
        )
    notes, warnings = list[str](), list[str]()
    parts = _parts(path, notes, find_test=config.test_path is None)
    if config.test_path is not None:
        parts.append(_test_part(Path(config.test_path).expanduser(), parts[0][0]))
    files, labels, sizes = list[str](), list[str](), []
    for folder, listing in parts:
        names = _labelled(folder, listing, notes, warnings)
        files += [os.path.abspath(folder / name) for name in names]
        labels += [_label(name) for name in names]
        sizes.append(len(names))
    classes = sorted(set(labels[: sizes[0]]), key=natural_order)
    if len(classes) < 2:
        raise InputError(f"{_shown(parts[0][0])} has one class only, {listed(classes)}. {_LAYOUT}")
    side = side or DEFAULT_SIDE
    images, contents = read_files(path, files, (3, side, side))
    notes.append("The sub-folders are taken for the task's known classes, as with data.classes.")
    notes.append(f"Each image is resized to {side}x{side} pixels (see features.image_size).")
    values, codes = np.unique(labels, return_inverse=True)
    return Source(
        name=printable(Path(os.path.abspath(path)).name, 120),
        labels=Words(codes.astype(np.int32), values.tolist()),
        contents=contents,
        images=images,
        resized=True,
        brightest=255,
        held_out=sum(sizes[1:]),
        listed_classes=tuple(classes),
        where=lambda row: printable(files[row], 300),
        lines=np.array([printable(os.path.relpath(x, path), 4096) for x in files[: sizes[0]]]),
        notes=notes,
        warnings=warnings,
    )


def _parts(path: Path, notes: list[str], *, find_test: bool) -> list[tuple[Path, _Listing]]:
    """The folder of classes to train on, and perhaps one to test on."""
    listing = _listing(path)
    while len(only := listing.classes()) == 1 and listing.within(min(only)).classes():
        path, listing = path / min(only), listing.within(min(only))  # as an archive unpacks
    folders = {name.lower(): name for name in sorted(listing.classes())}
    train, tests = (
        [folders[x] for x in names if x in folders and listing.within(folders[x]).classes()]
        for names in (_TRAIN, _TEST)
    )
    # Beside cars and ships, "train" is a class, even if its images lie in further folders.
    if not (train and folders.keys() & set(_TEST) and len(listing.within(train[0]).classes()) > 1):
        return [(path, listing)]
    used = [train[0], *tests[:find_test]]
    if unused := sorted(listing.classes() - set(used)):
        notes.append(f"{_shown(path)}: read {listed(used)}, and left out {listed(unused)}.")
    return [(path / name, listing.within(name)) for name in used]


def _test_part(path: Path, train: Path) -> tuple[Path, _Listing]:
    if not path.is_dir():
        raise InputError(
            f"data.path is a folder of images, so data.test_path must be one too, and "
            f"{_shown(path)} is none"
        )
    first, second = path.resolve(), train.resolve()
    if first.is_relative_to(second) or second.is_relative_to(first):
        raise InputError(
            f"the test folder {_shown(path)} and the training folder {_shown(train)} overlap: "
            "keep them apart, or remove data.test_path"
        )
    return path, _listing(path)


def _labelled(folder: Path, listing: _Listing, notes: list[str], warnings: list[str]) -> list[str]:
    names = [name for name in listing.images if "/" in name]
    if not names:
        raise InputError(
            f"{_shown(folder)} is a folder with no images in sub-folders. {_LAYOUT}, or give the "
            "path of a file"
        )
    if listing.others:
        notes.append(
            f"{_shown(folder)}: skipped {counted(len(listing.others), 'file')} that hold no "
            f"image: {listed(listing.others, 3)}."
        )
    if loose := [name for name in listing.images if "/" not in name]:
        warnings.append(
            f"Dropped {counted(len(loose), 'image')} in no class's sub-folder of {_shown(folder)}, "
            f"such as {quoted(loose[0])}. The bounds speak of labelled images only."
        )
    nested = Counter(name.rpartition("/")[0] for name in names if name.count("/") > 1)
    if len(shared := [name for name, count in nested.items() if count > 1]) >= _MANY_FOLDERS:
        warnings.append(
            f"{len(shared):,} folders within the classes of {_shown(folder)} hold several images, "
            f"such as {quoted(shared[0])}. If each shows one patient, object or video, the images "
            "are not independent, and THE BOUNDS DO NOT HOLD for new ones: keep one image of each, "
            "or save them as an npz file with an array for data.group."
        )
    return names


def _label(name: str) -> str:
    """A file system may spell an accent as two characters, or hold bytes that are no text."""
    folder = os.fsencode(name.partition("/")[0]).decode(errors="backslashreplace")
    return tidy(folder) or repr(folder)


def _listing(folder: Path) -> _Listing:
    listing = _Listing()
    for path in _files(folder, ()):
        kept = listing.images if is_image(path) else listing.others
        kept.append(path.relative_to(folder).as_posix())
    return listing


def _files(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """All but hidden files, with 2 before 10. Links are followed, unless they lead in a circle."""
    if (real := folder.resolve()) in above:
        return
    try:
        paths = sorted(folder.iterdir(), key=lambda path: natural_order(path.name))
    except OSError as error:
        raise InputError(
            f"cannot list {_shown(folder)} ({error.strerror}): check its permissions"
        ) from None
    for path in paths:
        if not path.name.startswith(".") and path.name.lower() not in _CLUTTER:
            yield from _files(path, (*above, real)) if os.path.isdir(path) else [path]


def _shown(path: Path) -> str:
    return printable(str(path), 300)
