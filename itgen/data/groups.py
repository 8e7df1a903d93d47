"""Rows that belong together, such as a patient's visits. The independent example is the group."""

import re

import numpy as np

from itgen.data.identity import word_hashes
from itgen.data.source import Column, Indices, Source
from itgen.data.text import NO_NUMBER, counted, quoted
from itgen.errors import InputError

_ENTITIES = (
    "patient|subject|participant|respondent|person|individual|user|customer|client|account|"
    "household|family|speaker|writer|author|student|player|animal|session|case|device|video|group"
)
_NAME = re.compile(
    rf"(?i:(^|[\W_])(id|uuid|guid|pid|uid|mrn)$|^id[\W_]|^({_ENTITIES})"
    r"[\W_]?(id|no|nr|nbr|num|number|code|key|name|#)?\.?$)|[a-z](Id|ID)$"
)
# A few values under such a name are people, and no categories.
_PEOPLE = "patient|participant|respondent|speaker"
_PERSON = re.compile(rf"(?i)^({_PEOPLE}|({_PEOPLE}|subject|person)[\W_]?id)$")
_CODE = re.compile(r"[a-z]{1,12}[ _-]?[0-9]{2,}|[0-9a-f-]{12,}")
_FEWEST_NAMED, _FEWEST_UNNAMED = 8, 20
_NOTABLE_SHARE = 0.05
_FEWEST_PAIRS, _GLANCED_ROWS = 50, 2000


def group_ids(source: Source) -> Indices | None:
    """Each row's group, as a number that follows from the group's name alone."""
    if (groups := source.groups) is None:
        return None
    nameless = groups.lookup([key in NO_NUMBER for key in groups.keys], True, bool)
    if len(rows := np.flatnonzero(nameless)):
        raise InputError(
            f"{source.where(int(rows[0]))} names no group ({counted(len(rows), 'such row')} in "
            "all). Give each its group, or a new one if it belongs with no other row"
        )
    ids = (word_hashes(groups) >> 1).astype(np.int64)
    own, held_out = np.split(ids, [len(ids) - source.held_out])
    if shared := len(np.intersect1d(own, held_out)):
        raise InputError(
            f"the test file shares {counted(shared, 'group')} with {source.name}, so it would not "
            "measure the error on new groups: keep each group in one file, or leave "
            "data.test_path out"
        )
    return ids


def rows_of(chosen: Indices, groups: Indices, rows: Indices) -> Indices:
    """Those of `rows` that are in the `chosen` groups: group after group, in the order given."""
    rows = rows[np.isin(groups[rows], chosen)]
    order = np.argsort(chosen)
    places = order[np.searchsorted(chosen, groups[rows], sorter=order)]
    return rows[np.argsort(places, kind="stable")]


def names_groups(name: str) -> bool:
    """Whether an array of this name, such as `groups` or `patient_id`, seems to hold groups."""
    return bool(re.match(rf"(?i)({_ENTITIES})s?([\W_]?ids?)?$", name))


def is_identifier(name: str) -> bool:
    return bool(_NAME.search(name))


def repeats_as_identifier(name: str, values: int, rows: int) -> bool:
    """Whether so many distinct `values` under an identifier's name seem to be groups."""
    fewest = 2 if _PERSON.search(name) else _FEWEST_NAMED
    return values >= fewest and rows - values > _NOTABLE_SHARE * rows


def group_warnings(source: Source) -> list[str]:
    """About columns, dropped ones too, that seem to name groups which the split would cut."""
    if source.classes is not None:
        return []
    given, warnings = source.groups, []
    for column in source.columns:
        if column.name == source.text or (found := _group_codes(column, source)) is None:
            continue
        rows, codes = found
        values, where = codes.max() + 1, f"{len(rows):,} rows"
        if given is not None:
            spans = len(np.unique(np.stack([codes, given.codes[rows]]), axis=1).T)
            if spans - values <= _NOTABLE_SHARE * spans:
                continue
            where = f"the groups of {quoted(source.group or 'the given groups')}"
        text = (
            f"Column {quoted(column.name)} looks like an identifier, yet its {values:,} values "
            f"repeat over {where}. If rows with one value belong together, as a patient's visits "
            "do, they are not independent and THE BOUNDS DO NOT HOLD for new ones: name the column "
            "in data.group."
        )
        warnings.append((values, text))
    return [text for _, text in sorted(warnings)[:3]]  # The coarsest is the one to group by.


def _group_codes(column: Column, source: Source) -> tuple[Indices, Indices] | None:
    """The rows that have a value, and the number of that value, if it seems to name a group."""
    present = ~np.isnan(column.numbers)
    if column.dates is not None or np.any(
        column.numbers != np.floor(column.numbers), where=present
    ):
        return None
    named = is_identifier(column.name)
    scattered = column.words is None and not named and not _in_runs(column.numbers)
    if scattered and _soon_disagree(column.numbers, source.labels.codes):
        return None
    keys = column.all_words().codes.astype(np.float64) + 0.5
    keys[present] = column.numbers[present]
    filled = np.union1d(np.flatnonzero(present), column.word_rows())
    _, codes, sizes = np.unique(keys[filled], return_inverse=True, return_counts=True)
    fewest = 2 if _PERSON.search(column.name) else _FEWEST_NAMED if named else _FEWEST_UNNAMED
    if len(sizes) < fewest or len(filled) - len(sizes) <= _NOTABLE_SHARE * len(keys):
        return None
    if named or (column.words is None and not scattered and sizes.min() == sizes.max()):
        return filled, codes
    words, labels = column.words, source.labels.codes[filled]
    coded = words is not None and np.mean([bool(_CODE.fullmatch(x)) for x in words.values]) > 0.9
    # A measurement may decide the label too, but then by a few thresholds.
    shared = _share_labels(codes, labels) and not (scattered and _few_steps(codes, labels))
    return (filled, codes) if coded or shared else None


def _soon_disagree(numbers: np.ndarray, labels: np.ndarray) -> bool:
    """A glance at a sample, which spares most columns of a wide table a full sort."""
    step = 1 + len(numbers) // _GLANCED_ROWS
    same, agree = _neighbours(numbers[::step], labels[::step])
    by_chance = _agreement_by_chance(labels[::step])
    return bool(same.sum() >= _FEWEST_PAIRS and 1 - agree[same].mean() > (1 - by_chance) / 3)


def _few_steps(codes: Indices, labels: np.ndarray) -> bool:
    """Whether neighbouring values have one label far more often than by chance."""
    firsts = labels[np.unique(codes, return_index=True)[1]]
    return bool(np.mean(np.diff(firsts) != 0) < (1 - _agreement_by_chance(firsts)) / 2)


def _in_runs(numbers: np.ndarray) -> bool:
    """Whether equal values mostly stand together, as in a file written group by group."""
    return bool(2 * np.count_nonzero(np.diff(numbers)) <= len(numbers))


def _share_labels(codes: Indices, labels: np.ndarray) -> bool:
    """Whether rows with one value all but always have one label, though many others differ."""
    (same, agree), by_chance = _neighbours(codes, labels), _agreement_by_chance(labels)
    return bool(same.sum() >= _FEWEST_PAIRS and 1 - agree[same].mean() < (1 - by_chance) / 20)


def _neighbours(values: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """With the rows sorted by value, whether each has the next one's value, and its label."""
    order = np.argsort(values, kind="stable")
    return values[order][1:] == values[order][:-1], np.diff(labels[order]) == 0


def _agreement_by_chance(labels: np.ndarray) -> float:
    return float(np.square(np.unique(labels, return_counts=True)[1] / len(labels)).sum())
