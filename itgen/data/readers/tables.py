"""A table and its optional test file, as labelled rows."""

import io
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from itgen.data.config import RULES, DataConfig
from itgen.data.identity import table_hashes
from itgen.data.labels import labelled
from itgen.data.readers.delimited import read_delimited
from itgen.data.readers.formats import file_format, refusing_damage, shown_name
from itgen.data.source import Column, Source, Words, unnamed
from itgen.data.tables.cells import read_columns, spellings
from itgen.data.tables.grid import USUAL_TARGETS, Grid, Hints, check_names
from itgen.data.tables.spellings import read_numeral
from itgen.data.text import (
    Problems,
    as_written,
    counted,
    find_name,
    find_names,
    fold,
    listed,
    natural_order,
    quoted,
    value_key,
)
from itgen.errors import InputError


def read_grid(path: Path, hints: Hints) -> Grid:
    name, kind = shown_name(path), file_format(path)
    with refusing_damage(name, kind.name):
        grid: Grid = kind.reader().read(path, name, hints)
    if not len(grid.lines) or not grid.cells:
        raise InputError("; ".join(grid.problems) or f"{name} has no rows of data: export it again")
    return grid


def table_source(path: Path, config: DataConfig) -> Source:
    named = isinstance(config.target, str) and not re.fullmatch(r"-?\d+", config.target.strip())
    hints = Hints(
        header=config.header,
        target=str(config.target) if named else None,
        encoding=config.encoding,
        sheet=config.sheet,
        decimal=config.decimal,
        date_order=config.date_order,
        rules=config.rules or RULES,
        text=None if config.text is None else str(config.text),
    )
    source = grid_source(read_grid(path, hints), config, hints)
    if config.test_path is None:
        return source
    hints = replace(hints, known_names=source.layout, **source.spelling)
    grid = read_grid(Path(config.test_path).expanduser(), hints)
    return _with_test(source, grid, config, hints)


def published_table(name: str, files: Sequence[bytes]) -> Source:
    """A built-in table: a training and a test file without headers, the label last."""
    config, hints = DataConfig(path=name, target=-1), Hints(header=False)
    train, test = (read_delimited(partial(io.BytesIO, f), name, hints) for f in files)
    both = _with_test(grid_source(train, config, hints), test, config, hints)
    return replace(both, notes=[], lines=None)


def grid_source(grid: Grid, config: DataConfig, hints: Hints) -> Source:
    try:
        return _grid_source(grid, config, hints)
    except InputError:
        with Problems(grid.name, grid.problems):
            raise


def _grid_source(grid: Grid, config: DataConfig, hints: Hints) -> Source:
    if len(grid.lines) == 1:
        raise InputError(f"{grid.name} has no rows of data beyond the first: export it again")
    grid.keep_columns(grid.filled_columns())
    check_names(grid)
    names, group = grid.names, None
    with Problems("the config") as problems:
        with problems.noting():
            wanted = grid.target if config.target is None else config.target
            target = names[_find_target(wanted, names, grid.name)]
        with problems.noting():
            find_names(config.drop, names, "data.drop")
        with problems.noting():
            if config.group is not None:
                group = names[find_name(config.group, names, "data.group")]
        with problems.noting():
            if config.text is not None:
                hints = replace(hints, text=names[find_name(config.text, names, "data.text")])
        text = find_names(config.categorical, names, "data.categorical")
    if hints.text in {target, group, *text, *find_names(config.drop, names, "data.drop")} - {None}:
        raise InputError(
            f"data.text names {quoted(str(hints.text))}, and so does data.target, data.group, "
            "data.drop or data.categorical: change one"
        )
    if group == target:
        raise InputError(f"data.group and data.target both name {quoted(target)}: change one")
    coded = {name for name, values in grid.nominal.items() if _are_codes(values)} - {target}
    source = _labelled_rows(grid, target, group, text | coded, config, hints)
    # Converters list the classes as they meet them, so their order would tell of the rows.
    classes = tuple(sorted(grid.nominal.get(target, ()), key=natural_order))
    return replace(source, categorical=coded, listed_classes=classes)


def _are_codes(values: Sequence[str]) -> bool:
    """Whether these categories would otherwise be read as numbers, or be merged."""
    return any(map(read_numeral, values)) or len(set(map(fold, values))) < len(values)


def _find_target(target: str | int | None, names: Sequence[str], file: str) -> int:
    if target is not None:
        return find_name(target, names, "data.target")
    usual = [position for position, name in enumerate(names) if fold(name) in USUAL_TARGETS]
    if len(usual) != 1:
        raise InputError(
            f"data.target must name the column of {file} that holds the labels: one of "
            f"{listed(names, 20)}, or a position, such as -1 for the last"
        )
    return usual[0]


def _labelled_rows(
    grid: Grid,
    target_name: str,
    group: str | None,
    text: Collection[str],
    config: DataConfig,
    hints: Hints,
) -> Source:
    names, target = grid.names, grid.names.index(target_name)
    labels = _words(grid, target_name, "data.target")
    _check_ends(grid, labels, hints)
    rows = labelled(labels, config)
    warnings = []
    if not len(rows):
        raise InputError(
            f"the target {quoted(target_name)} of {grid.name} is empty: fill it, or name "
            "another column in data.target"
        )
    if unlabelled := len(grid.lines) - len(rows):
        first = np.setdiff1d(np.arange(len(grid.lines)), rows, assume_unique=True)[0]
        warnings.append(
            f"Dropped {counted(unlabelled, 'row')} without a label, the first at "
            f"{grid.where(first)}. The bounds speak of labelled rows only."
        )
    grid.keep_rows(rows)
    groups = None if group is None else _words(grid, group, "data.group")
    as_read, columns = read_values(grid, text, config.missing, hints)
    for column in (column for column in columns if column.name == hints.text):
        if empty := int(np.sum(column.all_words().codes < 0)):
            grid.notes.append(f"{grid.name}: kept {counted(empty, 'row')} with an empty text.")
    return Source(
        name=grid.name,
        labels=labels.take(rows),
        contents=table_hashes(as_read, len(rows)),
        columns=[column for column in columns if column.name not in (target_name, group)],
        numbers=columns[target],
        text=hints.text,
        group=group,
        groups=groups,
        problems=grid.problems,
        target=target_name,
        layout=tuple(names),
        separator=grid.separator,
        where=grid.where,
        lines=grid.lines,
        notes=grid.notes,
        warnings=warnings,
    )


def _words(grid: Grid, name: str, key: str) -> Words:
    try:
        return spellings(grid.cells[grid.names.index(name)])
    except pa.ArrowException:
        raise InputError(
            f"column {quoted(name)} of {grid.name} holds neither numbers nor text: name another "
            f"in {key}"
        ) from None


def read_values(
    grid: Grid, text: Collection[str], missing: Sequence[object], hints: Hints
) -> tuple[list[Column], list[Column]]:
    """The columns as they are, and again with the options applied.

    The columns named in `text` stay words, and the `missing` values become empty cells.
    """
    words = {
        name: spellings(cells, as_written)
        for name, cells in zip(grid.names, grid.cells, strict=True)
        if name in text and not pa.types.is_nested(cells.type)
    }
    free = None if hints.text is None else _free_text(grid, hints.text)
    as_read = read_columns(grid, hints)
    nothing = np.full(len(grid.lines), np.nan)
    declared = {x: Column(x, nothing, w.cleaned(value_key), spelled=w) for x, w in words.items()}
    if free is not None:
        declared[str(hints.text)] = Column(
            str(hints.text), nothing, free.cleaned(fold), spelled=free
        )
    columns = [declared.get(column.name, column) for column in as_read]
    return as_read, [column.without(missing) for column in columns]


def _free_text(grid: Grid, name: str) -> Words:
    return _words(grid, name, "data.text").cleaned(lambda text: re.sub(r"\r\n?", "\n", text))


def _check_ends(grid: Grid, labels: Words, hints: Hints) -> None:
    """Refuse a first label that is probably a name, and a last one that is probably cut short."""
    counts = np.append(labels.counts(), 0)
    first, last = labels.codes[0], labels.codes[-1]
    few = 10 * np.sum(counts == 1) <= max(10, len(labels.values)) and len(labels.codes) >= 50
    if grid.header is None and hints.header is None and few and counts[first] == 1:
        keys = [value_key(text) for text in labels.values]
        if keys.count(keys[first]) == 1:
            raise InputError(
                f"{grid.where(0)} looks like data, but no other row has its label "
                f"{quoted(labels.values[first])}. Set data.header to true if it holds the "
                "column names, or else to false"
            )
    if grid.ends_abruptly and few and counts[last] == 1:
        stump = labels.values[last]
        if any(text != stump and text.startswith(stump) for text in labels.values):
            raise InputError(
                f"{grid.where(len(labels.codes) - 1)}: the file looks truncated, since it ends in "
                f"the partial label {quoted(stump)}. Copy it again, or end the line if it is whole"
            )


def match_columns(grid: Grid, layout: Sequence[str], target: str, needed: Collection[str]) -> None:
    """Name the grid's columns as in the file that was trained on, and keep only those."""
    filled = grid.filled_columns()
    inputs = [name for name in layout if name != target]
    nameless = inputs == [n for n in unnamed(len(layout)) if n != target][: len(inputs)]
    if grid.header is not None and not (nameless and not set(inputs) & set(grid.header)):
        grid.keep_columns(filled)
        check_names(grid)
        exact = {name: position for position, name in enumerate(grid.names)}
        folded = {fold(name): position for name, position in exact.items() if name not in layout}
        found = {name: exact.get(name, folded.get(fold(name), -1)) for name in layout}
        if absent := [name for name in layout if name in needed and found[name] < 0]:
            raise InputError(
                f"{grid.name} lacks the column{'s' * (len(absent) > 1)} {listed(absent)}; it has "
                f"{listed(grid.names, 20)}. Add or rename them"
            )
        names = [name for name in layout if found[name] >= 0]
        grid.keep_columns([found[name] for name in names])
    else:
        forms = [list(layout)] if target in needed else [list(layout), inputs]
        fits = [
            (positions, form)
            for positions in (list(range(len(grid.cells))), filled)
            for form in forms
            if len(positions) == len(form)
        ]
        readings = {tuple(p for p, n in zip(*fit, strict=True) if n != target) for fit in fits}
        if len(readings) != 1:
            raise InputError(
                f"{grid.name} has {counted(len(filled), 'column')} and no names to match them by. "
                f"Give it the columns {listed(layout)} in this order, or a header with these names"
            )
        names = fits[0][1]
        grid.keep_columns(fits[0][0])
    grid.header = names


def _with_test(source: Source, grid: Grid, config: DataConfig, hints: Hints) -> Source:
    layout = source.layout
    dropped = find_names(config.drop, layout, "data.drop")
    text = find_names(config.categorical, layout, "data.categorical")
    headerless = grid.header is None
    needed = set(layout) - (dropped - {source.group}) | {source.target}
    match_columns(grid, layout, source.target, needed)
    if headerless:
        grid.notes = [note for note in grid.notes if "has no header" not in note]
    test = _labelled_rows(
        grid, source.target, source.group, text | source.categorical, config, hints
    )
    own, held_out = len(source.contents), len(test.contents)
    columns = {column.name: column for column in test.columns}
    absent = Column("", np.full(held_out, np.nan))
    return replace(
        source,
        labels=source.labels.followed_by(test.labels),
        contents=np.concatenate([source.contents, test.contents]),
        columns=[column.followed_by(columns.get(column.name, absent)) for column in source.columns],
        numbers=source.numbers and source.numbers.followed_by(test.numbers or absent),
        groups=source.groups and test.groups and source.groups.followed_by(test.groups),
        problems=source.problems + test.problems,
        held_out=held_out,
        where=lambda row: source.where(row) if row < own else test.where(row - own),
        notes=source.notes + test.notes,
        warnings=source.warnings + test.warnings,
    )
