"""Tables as LaTeX floats that fit the page, and need only the booktabs package.

Numbers take the width that they need, and text wraps in the rest of the line. A float cannot break
across pages, so a long table becomes several.
"""

import math
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from itgen.report.parts import Cell, Column, Table
from itgen.report.text import as_latex

# Lengths are in em, and heights in lines of \footnotesize. They describe the small page of the
# `article` class: its line, and one of its two columns in each font, with that font's height.
_LINE, _LINES_ON_A_PAGE = 40, 54
_NARROW = {"footnotesize": (27, 1), "scriptsize": (28.5, 0.85), "tiny": (33.5, 0.65)}
_BETWEEN_COLUMNS, _LEAST_FOR_TEXT = 0.9, 7
_NARROW_LETTERS, _WIDE_LETTERS = " .,:;()ijlft", "%−≤≥mw"
_WAITING_FLOATS = 8  # LaTeX gives up when it holds too many.
_VACUOUS = r"$^\dagger$Vacuous: it says no more than the range of the loss does."


def as_document_part(tables: Sequence[Table], remarks: Sequence[str] = ()) -> str:
    """A file to `\\input`. What the `remarks` add to the tables' own notes follows the last."""
    said = {text for table in tables for text in (*table.notes, *table.cautions)}
    rest = [text for text in remarks if not any(text in other for other in said)]
    floats = [
        text for table in tables for text in _floats(table, rest if table is tables[-1] else ())
    ]
    for place in range(_WAITING_FLOATS, len(floats), _WAITING_FLOATS):
        floats[place] = f"\\clearpage\n{floats[place]}"
    header = "% Written by itgen. Needs \\usepackage{booktabs}."
    return "\n\n".join([header, *(floats or map(_wrapping, rest))]) + "\n"


def _width(text: str) -> float:
    return sum(
        0.34 if c in _NARROW_LETTERS else 0.85 if c in _WIDE_LETTERS or c.isupper() else 0.52
        for c in text
    )


def _pieces(word: str) -> list[str]:
    """A line may break within a long word, such as a path or a setting's key."""
    if len(word) <= 9 or (word.strip(".,;:()").isalpha() and len(word) <= 16):
        return [word]
    return re.findall(r"[^_/.,-]{1,8}[_/.,-]?|[_/.,-]", word)


def _wrapping(text: str) -> str:
    words = (r"\allowbreak{}".join(map(as_latex, _pieces(word))) for word in text.split(" "))
    return " ".join(words)


def _lines(text: str, width: float = _NARROW["scriptsize"][0]) -> int:
    """How many it takes in that width; by default, as a note in one of two columns."""
    count, filled = 0, math.inf
    for word in text.split():
        for length in map(_width, _pieces(word)):
            count, filled = (
                (count + 1, length) if filled + length > width else (count, filled + length)
            )
        filled += _width(" ")
    return count


class _Layout:
    """Each column's heading, and its width."""

    def __init__(self, table: Table) -> None:
        by_column = zip(*(line.cells for line in table.lines()), strict=True)
        shown = list(zip(table.grid, by_column, strict=True))
        self.headings = [_heading(column, cells) for column, cells in shown]
        longest = [max(_width(cell.text) for cell in cells) for _, cells in shown]
        texts = {k for k, (column, _) in enumerate(shown) if column.style in ("name", "text")}
        self._fixed = _BETWEEN_COLUMNS * len(shown) + sum(
            max(longest[k], *map(_width, self.headings[k]))
            for k in range(len(shown))
            if k not in texts
        )
        # The root leaves a short column some room beside a long one.
        weights = {k: math.sqrt(min(max(longest[k], 5), 25)) for k in texts}
        self._shares = {k: weight / sum(weights.values()) for k, weight in weights.items()}
        self._needed = self._fixed + _LEAST_FOR_TEXT * len(texts)
        self._sides = ["l" if column.style == "short" else "r" for column, _ in shown]

    def opening(self) -> list[str]:
        needed = f"{self._needed:.1f}em"
        rest = rf"\dimexpr\linewidth-{self._fixed:.1f}em\relax"
        columns = [
            f"p{{{math.floor(100 * self._shares[k]) / 100}{rest}}}" if k in self._shares else side
            for k, side in enumerate(self._sides)
        ]
        headings = [
            r"\raggedright " * (k in self._shares) + as_latex(" ".join(words))
            if k in self._shares or len(words) == 1
            else rf"\shortstack[{self._sides[k]}]{{{_stacked(words)}}}"
            for k, words in enumerate(self.headings)
        ]
        return [
            rf"\ifdim\linewidth<{needed}\scriptsize\fi\ifdim\linewidth<{needed}\tiny\fi",
            rf"\setlength{{\tabcolsep}}{{{_BETWEEN_COLUMNS / 2}em}}",
            rf"\begin{{tabular*}}{{\linewidth}}{{@{{\extracolsep{{\fill}}}}{''.join(columns)}@{{}}}}",
            r"\toprule",
            " & ".join(headings) + r" \tabularnewline",
            r"\midrule",
        ]

    def row(self, cells: Sequence[Cell], mark: str) -> str:
        texts = [
            rf"\raggedright\hspace{{0pt}}{_wrapping(cell.text)}"
            if k in self._shares
            else as_latex(cell.text) + r"\rlap{$^\dagger$}" * cell.vacuous
            for k, cell in enumerate(cells)
        ]
        texts[0] += mark
        return " & ".join(texts) + r" \tabularnewline"

    def group(self, title: str) -> str:
        text = rf"\itshape {_wrapping(title)}"
        across = rf"\multicolumn{{{len(self.headings)}}}{{@{{}}p{{\linewidth}}@{{}}}}{{{text}}}"
        return rf"\addlinespace[2pt]{across} \tabularnewline"

    def height(self, cells: Sequence[Cell]) -> float:
        """On the whole line or in one of two columns, whichever is more."""

        def lines(width: float) -> int:
            room = width - self._fixed
            return max(1, *(_lines(cells[k].text, room * x) for k, x in self._shares.items()))

        fitting = (size for size in _NARROW.values() if size[0] >= self._needed)
        width, height = next(fitting, _NARROW["tiny"])
        return max(lines(_LINE), height * lines(width))


def _heading(column: Column, cells: Sequence[Cell]) -> list[str]:
    """Its lines, which are no longer than the cells below them if that can be helped."""
    room = max(7, *(len(cell.text) for cell in cells))
    title = re.sub(" (?=[≤≥])", "\0", column.short or column.title)
    return [x.replace("\0", " ") for x in textwrap.wrap(title, room, break_long_words=False)]


def _stacked(lines: Sequence[str]) -> str:
    return r"\\".join(map(as_latex, lines))


@dataclass
class _Float:
    lines: float
    rows: list[str] = field(default_factory=list)
    footnotes: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    group: str = ""
    vacuous: bool = False


def _filled(table: Table, layout: _Layout, remarks: Sequence[str]) -> list[_Float]:
    floats = [_Float(lines=5 + 1.3 * _lines(f"{table.title} {table.caption}", 22))]

    def with_room(lines: float) -> _Float:
        if floats[-1].lines + lines > _LINES_ON_A_PAGE and (floats[-1].rows or floats[-1].notes):
            floats.append(_Float(lines=5))
        floats[-1].lines += lines
        return floats[-1]

    for line in table.lines():
        new_remark = bool(line.remark) and line.remark not in floats[-1].footnotes
        heading = 1.2 * _lines(line.group) * (line.group != floats[-1].group)
        last = with_room(
            layout.height(line.cells) + heading + 0.85 * _lines(line.remark) * new_remark
        )
        if line.group != last.group:
            last.rows.append(layout.group(line.group))
        if line.remark and line.remark not in last.footnotes:
            last.footnotes.append(line.remark)
        mark = line.remark and f"$^{{{last.footnotes.index(line.remark) + 1}}}$"
        last.rows.append(layout.row(line.cells, mark))
        last.group = line.group
        last.vacuous |= any(cell.vacuous for cell in line.cells)
    for note in dict.fromkeys([*table.cautions, *table.notes, *remarks]):
        with_room(0.85 * _lines(note)).notes.append(note)
    return floats


def _floats(table: Table, remarks: Sequence[str]) -> Iterator[str]:
    layout, title = _Layout(table), _wrapping(table.title)
    for number, part in enumerate(_filled(table, layout, remarks)):
        caption = (
            rf"\caption{{{title}. {_wrapping(table.caption)}}}\label{{tab:itgen-{table.name}}}"
        )
        if number:
            caption = rf"\centerline{{\tablename~\ref{{tab:itgen-{table.name}}}, continued.}}"
        grid = [*layout.opening(), *part.rows, r"\bottomrule", r"\end{tabular*}\par\smallskip"]
        notes = [f"$^{{{k}}}${_wrapping(x)}." for k, x in enumerate(part.footnotes, 1)]
        notes += [_VACUOUS] * part.vacuous + [rf"\par {_wrapping(note)}" for note in part.notes]
        yield "\n".join(
            [
                r"\begin{table}[tbp]",
                caption,
                r"\centering\footnotesize\smallskip",
                *grid * bool(part.rows),
                *[r"\parbox{\linewidth}{\scriptsize\raggedright", *notes, "}"] * bool(notes),
                r"\end{table}",
            ]
        )
