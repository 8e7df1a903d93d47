"""What a module contributes to the report."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class Plot:
    """A drawn figure; `drawing.finish` makes one.

    Attributes:
        name: the stem of its files in `figures/`, unique in the report and free of users' text.
        description: what it shows, for a reader who cannot see it.
        width: on the page, in CSS pixels.
        markup: the `svg` element that the page shows.
    """

    name: str
    description: str
    width: int
    markup: str
    svg: bytes
    png: bytes
    pdf: bytes

    @property
    def files(self) -> dict[str, bytes]:
        kinds = {"pdf": self.pdf, "svg": self.svg, "png": self.png}
        return {f"figures/{self.name}.{kind}": content for kind, content in kinds.items()}


@dataclass(frozen=True, kw_only=True)
class Exhibit:
    """Plots under one numbered caption. They stand side by side where the screen has room."""

    plots: Sequence[Plot]
    caption: str


@dataclass(frozen=True)
class Column:
    """A table's column.

    Attributes:
        style: `name` heads its row, and `text` may wrap. `short` and `number` never do, and `main`
            is the number that matters most. `remark` is set small, and in LaTeX as a footnote. A
            `group` is a heading above the rows that share it.
        short: the title in LaTeX, where there is less room.
    """

    title: str
    style: Literal["name", "text", "short", "number", "main", "remark", "group"] = "number"
    short: str = ""


@dataclass(frozen=True)
class Cell:
    """Text with more to it: a bound's `key` in `result.json`, or that its value is `vacuous`."""

    text: str
    key: str = ""
    vacuous: bool = False


@dataclass(frozen=True)
class TableLine:
    """A row as it is set: its cells in the grid, the heading above it and the remark below."""

    cells: Sequence[Cell]
    group: str
    remark: str


@dataclass(frozen=True, kw_only=True)
class Table:
    """A numbered table, which the page shows and offers as LaTeX and CSV.

    Attributes:
        name: the stem of its files in `tables/`, unique in the report and free of users' text.
        title, caption: a few words, and the sentences after them.
        rows: the cells as a reader sees them, rounded.
        records: the same at full precision, by the columns of the CSV file.
        tone: whether its main numbers are `certificates`, or bounds on `gaps`.
        notes: paragraphs that explain it.
        cautions: what must go wherever its numbers go. The page has said these at its top.
    """

    name: str
    title: str
    caption: str = ""
    columns: Sequence[Column]
    rows: Sequence[Sequence[str | Cell]]
    records: Sequence[Mapping[str, Any]]
    tone: Literal["certificates", "gaps", "plain"] = "plain"
    notes: Sequence[str] = ()
    cautions: Sequence[str] = ()

    @property
    def grid(self) -> list[Column]:
        """The columns that stand side by side."""
        return [column for column in self.columns if column.style not in ("remark", "group")]

    def lines(self) -> Iterator[TableLine]:
        for row in self.rows:
            pairs = list(zip(self.columns, row, strict=True))
            apart = {column.style: str(cell) for column, cell in pairs}
            cells = [x if isinstance(x, Cell) else Cell(x) for c, x in pairs if c in self.grid]
            yield TableLine(cells, apart.get("group", ""), apart.get("remark", ""))


@dataclass(frozen=True, kw_only=True)
class Section:
    """One heading of the page: its template, then its tables, exhibits, notes and files.

    Attributes:
        anchor: its id in the page.
        template: the file in `templates/` that is included below the heading. It sees this object
            as `section`.
        context: whatever else the template needs, as `section.context`.
        notes: paragraphs of plain text.
        files: further files to write beside the page, by name.
        offer: the words before the links to those files, if the page is to have them.
        cards: Markdown for TensorBoard, by tag; see `board.markdown_table`.
    """

    anchor: str
    title: str
    template: str | None = None
    context: Mapping[str, Any] = field(default_factory=dict)
    tables: Sequence[Table] = ()
    exhibits: Sequence[Exhibit] = ()
    notes: Sequence[str] = ()
    files: Mapping[str, bytes] = field(default_factory=dict)
    offer: str = ""
    cards: Mapping[str, str] = field(default_factory=dict)


def plots_of(sections: Sequence[Section]) -> Iterator[Plot]:
    for section in sections:
        for exhibit in section.exhibits:
            yield from exhibit.plots
