"""The list of classes, and each row's position in it."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from itgen.data import limits
from itgen.data.config import DataConfig
from itgen.data.source import Indices, Source, Words
from itgen.data.targets import MOST_NUMBERED_CLASSES
from itgen.data.text import (
    NO_NUMBER,
    NO_VALUE,
    counted,
    listed,
    natural_order,
    quoted,
    tidy,
    value_key,
)
from itgen.errors import InputError

_RARE, _CLEAR_PEAK = 3, 20  # reserved rows
_JOINS = 10  # changes of spelling that joined files, or a few slips, can explain
_DECLARE = (
    "list the labels in data.classes, or set data.classes=all if the file's labels are the "
    "task's known ones"
)


def labelled(labels: Words, config: DataConfig) -> Indices:
    """The rows that have a label. Each row is judged by itself, so the rest stay independent."""
    absent = set(NO_VALUE) | {value_key(str(value)) for value in config.missing}
    absent -= {value_key(text) for text in _declared(config)}
    present = [key not in absent for key in labels.keys]
    return np.flatnonzero(labels.lookup(present, False, bool))


def check_labels(source: Source, config: DataConfig) -> None:
    """Refuse a target that is no set of classes."""
    keys = list(_spellings(source.labels))
    target = f"the target {quoted(source.target)} of {source.name}"
    ways = list(_spellings_in(source.labels))
    if len(keys) < 2 and len(set(ways) & set(_declared(config))) < 2:
        remedy = "bring rows of another class, or name another column in data.target"
        if len(ways) > 1:
            remedy = f"{listed(ways)} are read as one; list them in data.classes to part them"
        raise InputError(f"{target} has one class only, {listed(keys)}: {remedy}")
    if config.classes is None and not source.listed_classes and len(keys) > MOST_NUMBERED_CLASSES:
        _refuse_measurements(keys, len(source.contents), target)
    limits.check_limit(
        max(len(keys), len(_declared(config))),
        limits.CLASSES,
        f"classes in {target}",
        "Merge some, or name another column in data.target",
    )


def _refuse_measurements(keys: Sequence[str], rows: int, target: str) -> None:
    try:
        values = np.sort([float(key) for key in keys if key not in NO_NUMBER])
    except ValueError:
        values = None
    if values is not None and not (values[0] in (0, 1) and np.all(np.diff(values) == 1)):
        raise InputError(
            f"{target} looks continuous: {len(keys):,} different numbers from {values[0]:g} to "
            f"{values[-1]:g}. To predict the number, set task.kind=regression. If the numbers "
            "are classes, set data.classes=all"
        )
    if len(keys) > rows / 2:
        raise InputError(
            f"{target} looks like an identifier: {len(keys):,} different values in {rows:,} rows. "
            "Name the column of classes in data.target"
        )


def choose_classes(source: Source, config: DataConfig, reserved: Indices) -> tuple[str, ...]:
    """The classes: known, declared, or else read off the reserved rows and no others."""
    if known := source.classes or _declared(config) or source.listed_classes:
        return known
    labels = source.labels if config.classes == "all" else source.labels.take(reserved)
    groups = _spellings(labels)
    commonest = [min(group, key=lambda text: (-group[text], text)) for group in groups.values()]
    if len(commonest) < 2:
        raise InputError(
            f"the {counted(len(reserved), 'reserved row')} of {source.name} hold fewer than two "
            f"classes, and no other row may shape the model: {_DECLARE}, or raise data.reserved"
        )
    if config.classes is None and config.rules != 1:
        commonest += _missing_grades({key: sum(group.values()) for key, group in groups.items()})
    return tuple(sorted(commonest, key=natural_order))


def _missing_grades(counts: Mapping[str, int]) -> list[str]:
    """The whole numbers that a scale of grades probably has besides those that were counted.

    Looking them up in the other rows would let those shape the model. A wrong guess costs only an
    output that is never right.
    """
    if not all(re.fullmatch(r"-?[0-9]{1,4}", key) for key in counts):
        return []
    met = {int(key): count for key, count in counts.items()}
    gaps = [grade for grade in range(min(met), max(met)) if grade not in met]
    if gaps and (len(met) < 4 or min(met.values()) > _RARE or 2 * len(gaps) > len(met)):
        return []
    return list(map(str, gaps + _beyond(met)))


def _beyond(met: Mapping[int, int]) -> list[int]:
    """The next grades at each end, if the counts rise to a clear peak and fall away from it."""
    low, high, peak = min(met), max(met), max(met, key=lambda grade: (met[grade], grade))
    # Classes are numbered from 0 or 1, so a scale that starts at 3 has more below.
    open_below = low >= 3
    if not 4 - open_below <= len(met) <= MOST_NUMBERED_CLASSES or met[peak] < _CLEAR_PEAK:
        return []
    tapers_below, tapers_above = (2 * met[end] <= met[peak] for end in (low, high))
    near = met.get(peak - 1, 0) + met.get(peak + 1, 0)
    if 2 * near < met[peak] or not (tapers_above and (tapers_below or open_below)):
        return []
    return [low - 2] * (not tapers_below) + [low - 1] * (low not in (0, 1)) + [high + 1]


def encode_labels(labels: Words, classes: Sequence[str]) -> Indices:
    """Each row's class: by its exact spelling, else by its folded one, else -1."""
    exact = {text: k for k, text in enumerate(classes)}
    keys = Counter(map(value_key, classes))
    folded = {value_key(text): k for text, k in exact.items() if keys[value_key(text)] == 1}
    table = [exact.get(text, folded.get(value_key(text), -1)) for text in labels.values]
    return labels.lookup(table, -1, np.int64)


def label_warnings(
    source: Source, config: DataConfig, classes: Sequence[str], targets: Indices
) -> list[str]:
    if source.classes is not None:
        return []
    warnings = []
    if len(outside := np.flatnonzero(targets < 0)):
        names = listed(sorted(_spellings_in(source.labels.take(outside)), key=natural_order))
        if len(outside) == len(targets):
            raise InputError(
                f"no label of {source.name} is in data.classes ({listed(classes)}); the file has "
                f"{names}. Correct the list, with words such as yes and no in quotes"
            )
        cause, fix = (
            ("data.classes lacks", "add them to data.classes")
            if _declared(config)
            else ("no reserved row has", _DECLARE)
        )
        warnings.append(
            f"Labels that {cause} always count as errors: {names} "
            f"({counted(len(outside), 'row')}). To learn them, {fix}."
        )
    met = set(np.unique(targets).tolist())
    unused = [text for k, text in enumerate(classes) if k not in met]
    if unused and _declared(config):
        warnings.append(f"No row has these labels of data.classes: {listed(unused)}.")
    if not _declared(config):
        warnings += [
            f"The labels {listed(sorted(group))} are read as one class. To keep them apart, list "
            "each in data.classes."
            for group in _spellings(source.labels).values()
            if len({text.removesuffix(".") for text in group}) > 1
            or _alternate(source.labels, group)
        ][:5]
        warnings += [
            f"{quoted(text)} is read as a class. If it marks rows without a label, list it in "
            "data.missing."
            for text in classes
            if value_key(text) in NO_NUMBER
        ]
    return warnings


def _alternate(labels: Words, spellings: Collection[str]) -> bool:
    """Whether the spellings take turns. Files that were joined have one after the other."""
    if len(spellings) < 2:
        return False
    own = labels.codes[labels.lookup([text in spellings for text in labels.values], False, bool)]
    return int(np.count_nonzero(np.diff(own))) > _JOINS


def _declared(config: DataConfig) -> tuple[str, ...]:
    if config.classes is None or isinstance(config.classes, str):
        return ()
    return tuple(tidy(str(label)) for label in config.classes)


def _spellings_in(labels: Words) -> dict[str, int]:
    counts = labels.counts()
    return {labels.values[code]: int(counts[code]) for code in np.flatnonzero(counts).tolist()}


def _spellings(labels: Words) -> dict[str, dict[str, int]]:
    """For each label that occurs, the number of rows with each of its spellings."""
    groups: dict[str, dict[str, int]] = defaultdict(dict)
    for text, count in _spellings_in(labels).items():
        groups[value_key(text)][text] = count
    return groups
