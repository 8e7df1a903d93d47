"""Hashes of rows, for an identity and an order that survive saving a file another way."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from itgen.data.source import Column, Indices, Source, Words
from itgen.data.text import NO_NUMBER, fold

Hashes = NDArray[np.uint64]


def _mix(values: Hashes) -> Hashes:
    """The finalizer of SplitMix64 (Steele, Lea and Flood, 2014): a bijection that keeps 0."""
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> 27
    values *= np.uint64(0x94D049BB133111EB)
    values ^= values >> 31
    return values


def _hash(content: Any) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


def _text_hash(text: str) -> int:
    return _hash(text.encode(errors="replace"))


def _cell_hashes(column: Column) -> Hashes:
    """0 if missing. Fractions count to single precision and times to the second, as exported."""
    numbers = column.numbers.astype(np.float64)
    with np.errstate(over="ignore"):
        rounded = np.where(numbers == np.floor(numbers), numbers, numbers.astype(np.float32))
    if column.dates is not None:
        rounded[column.dates] = np.round(numbers[column.dates] * 86_400) / 86_400
    hashes = _mix((rounded + 0.0).view(np.uint64) + np.uint64(1))
    hashes[np.isnan(numbers)] = 0
    if column.words is not None:
        table = [0 if word in NO_NUMBER else _text_hash(word) for word in column.words.values]
        hashes += column.words.lookup(table, 0, np.uint64)
    return hashes


def table_hashes(columns: Iterable[Column], rows: int) -> Hashes:
    """A hash of each row's named values, whatever the order of the columns."""
    total = np.zeros(rows, np.uint64)
    for column in columns:
        total += _mix(_cell_hashes(column) * np.uint64(_text_hash(fold(column.name)) | 1))
    return total


def image_hashes(images: NDArray[Any]) -> Hashes:
    hashes = np.empty(len(images), np.uint64)
    for start in range(0, len(images), 256):
        block = np.ascontiguousarray(images[start : start + 256], np.float32)
        hashes[start : start + 256] = np.array([_hash(image) for image in block], np.uint64)
    return hashes


def block_hashes(block: NDArray[Any]) -> Hashes:
    """A quick hash of each row's bytes, for arrays too large to hash cell by cell."""
    raw = np.ascontiguousarray(block).reshape(len(block), -1).view(np.uint8)
    words = raw.view(np.uint32) if raw.shape[1] % 4 == 0 else raw
    factors = _mix(np.arange(1, words.shape[1] + 1, dtype=np.uint64)) | np.uint64(1)
    return _mix(np.einsum("ij,j->i", words, factors))


def word_hashes(words: Words) -> Hashes:
    return words.lookup(list(map(_text_hash, words.keys)), 0, np.uint64)


def label_hashes(source: Source) -> Hashes:
    if source.regression and source.numbers is not None:
        return _cell_hashes(source.numbers)
    return word_hashes(source.labels)


def example_hashes(source: Source, used: Sequence[Column] = ()) -> Hashes:
    """A hash of each row's label with its `used` columns, or else with all of its content."""
    inputs = table_hashes(used, len(source.contents)) if used else source.contents
    return inputs + label_hashes(source)


def row_ids(source: Source) -> Indices:
    """Each row's content hash, told apart from equal rows by the number of the copy.

    Leaving out the ids that a prior has seen then removes as many copies as it saw. Removing
    every copy would change the distribution of the rows that remain.
    """
    count = len(source.contents)
    in_test_file = np.arange(count) >= count - source.held_out
    order = np.lexsort((label_hashes(source), in_test_file, source.contents))
    ordered = source.contents[order]
    copy = np.empty(count, np.uint64)
    copy[order] = np.arange(count) - np.searchsorted(ordered, ordered)
    return (_mix(source.contents + _mix(copy)) >> 1).astype(np.int64)


def canonical_order(source: Source, ids: Indices, rows: Indices) -> Indices:
    """`rows` in an order that ignores the order of the file, and the names of its columns.

    This order reads every row. That is harmless, because a uniformly random permutation follows.
    """
    key = label_hashes(source)[rows]
    for column in source.columns:
        cells = _cell_hashes(column)[rows]
        if cells.min() != cells.max():
            key += _mix(cells * (cells.sum() | np.uint64(1)))
    return rows[np.lexsort((ids[rows], key))]


def fingerprint(source: Source) -> str:
    """The SHA-256 of the sorted hashes of the labelled rows, those of a test file apart."""
    hashes = _mix(source.contents) + label_hashes(source)
    if source.groups is not None:
        hashes += _mix(word_hashes(source.groups))
    for column in (column for column in source.columns if column.name == source.text):
        written = column.as_written()  # An encoder may read the letter case too.
        hashes += _mix(written.lookup(list(map(_text_hash, written.values)), 0, np.uint64))
    digest = hashlib.sha256()
    for part in np.split(hashes, [len(hashes) - source.held_out]):
        digest.update(len(part).to_bytes(8, "little") + np.sort(part).astype("<u8").tobytes())
    return digest.hexdigest()
