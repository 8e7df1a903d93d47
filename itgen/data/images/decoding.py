"""From image files of any size and mode to one array. Each image is treated by itself."""

import contextlib
import hashlib
import logging
import math
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from itgen.data.lazy import LazyRows
from itgen.data.text import Problems, counted, printable
from itgen.errors import InputError

# Pillow knows further formats, and hands some of them to other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")
_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm"}
    | {".pgm", ".pbm", ".pnm", ".jp2", ".avif"}
    # These can't be read. To pass over them would quietly leave out one camera's pictures.
    | {".heic", ".heif", ".jxl", ".dng", ".cr2", ".nef", ".arw", ".dcm"}
)
_VALUES_IN_MEMORY = 2**27
_AT_ONCE, _THREADS, _MANY = 64, 4, 2000


def is_image(path: Path) -> bool:
    """Whether a file is meant as an image, by its name or else by its content."""
    if path.suffix.lower() in _SUFFIXES:
        return True
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"), _open(path):
        return True
    return False


def read_files(
    root: Path, names: Sequence[str], shape: tuple[int, ...]
) -> tuple[NDArray[np.uint8] | LazyRows, NDArray[np.uint64]]:
    """The images, resized to `shape`, and a hash of each one's pixels before that.

    Many images go to a temporary file, from which they are read when they are asked for.
    """
    if len(names) >= _MANY:
        logging.getLogger("itgen").warning("Reading %s", counted(len(names), "image"))
    hashes, whole = np.empty(len(names), np.uint64), (len(names), *shape)
    if math.prod(whole) <= _VALUES_IN_MEMORY:
        images = np.empty(whole, np.uint8)
        for row, pixels, hashes[row] in _decoded(root, names, shape):
            images[row] = pixels
        return images, hashes
    try:
        with tempfile.TemporaryFile() as file:
            for row, pixels, hashes[row] in _decoded(root, names, shape):  # noqa: B007
                file.write(pixels.tobytes())
            file.flush()
            mapped = np.memmap(file, np.uint8, "r", shape=whole)
    except OSError as error:
        raise InputError(
            f"cannot keep {math.prod(whole) / 1e9:.1f} GB of images in {tempfile.gettempdir()} "
            f"({error.strerror}): set TMPDIR to a folder with room, or lower features.image_size"
        ) from None
    return LazyRows(_Picker(mapped), np.arange(len(names)), shape, mapped.dtype), hashes


@dataclass(frozen=True)
class _Picker:
    images: NDArray[np.uint8]

    def __call__(self, rows: NDArray[np.int64]) -> NDArray[np.uint8]:
        return np.asarray(self.images[rows])


def _decoded(
    root: Path, names: Sequence[str], shape: tuple[int, ...]
) -> Iterator[tuple[int, NDArray[np.uint8], int]]:
    """The sound images by their rows. The damaged ones are refused together at the end."""
    with (
        Problems(printable(root.name, 120)) as problems,
        ThreadPoolExecutor(_THREADS) as pool,
        warnings.catch_warnings(action="ignore"),  # about metadata and palettes
    ):
        for start in range(0, len(names), _AT_ONCE):
            jobs = [pool.submit(_read, root / x, shape) for x in names[start : start + _AT_ONCE]]
            for row, job in enumerate(jobs, start):
                if (error := job.exception()) is None:
                    yield row, *job.result()
                elif isinstance(error, MemoryError):
                    raise error
                else:  # Pillow's decoders raise errors of many kinds.
                    problems.append(_damaged(root / names[row], error))


def _damaged(path: Path, error: BaseException) -> str:
    cause = getattr(error, "strerror", None) or str(error)
    if isinstance(error, Image.UnidentifiedImageError):
        cause = "it is empty, damaged, or in an unknown format"
    return (
        f"{printable(str(path), 300)} cannot be read as an image ({printable(cause, 120)}). Save "
        "it again as PNG or JPEG, or remove it"
    )


def _open(path: Path) -> Image.Image:
    if path.exists() and not path.is_file():
        raise OSError("it is no ordinary file")
    Image.init()
    return Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN])


def _read(path: Path, shape: tuple[int, ...]) -> tuple[NDArray[np.uint8], int]:
    with _open(path) as file:
        file.load()
        image = _in_colour(ImageOps.exif_transpose(file))
    digest = hashlib.sha256(repr(image.size).encode() + image.tobytes()).digest()
    channels, height, width = shape
    image = image.convert("L") if channels == 1 else image
    resized = np.asarray(image.resize((width, height), Image.Resampling.BICUBIC))
    return np.atleast_3d(resized).transpose(2, 0, 1), int.from_bytes(digest[:8], "little")


def _in_colour(image: Any) -> Image.Image:
    """As a viewer shows it: 8 bits for each of red, green and blue, on a white ground."""
    if image.mode.startswith(("I", "F")):  # Pillow would cut these off at 255.
        values, white = np.asarray(image, np.float64), 1 if image.mode == "F" else 65_535
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(f"its values are not within 0 and {white:,}")
        image = Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        ground = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(ground, image.convert("RGBA"))
    return image.convert("RGB")
