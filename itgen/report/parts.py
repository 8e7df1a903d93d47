"""What a module contributes to the report."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Plot:
    """A drawn figure; `drawing.finish` makes one.

    Attributes:
        name: the stem of its files in `figures/`, unique in the report and free of users' text.
        description: what it shows, for a reader who cannot see it.
        width: on the page, in CSS pixels.
    """

    name: str
    description: str
    width: int
    png: bytes
    pdf: bytes


@dataclass(frozen=True, kw_only=True)
class Exhibit:
    """Plots under one numbered caption. They stand side by side where the screen has room."""

    plots: Sequence[Plot]
    caption: str


@dataclass(frozen=True, kw_only=True)
class Section:
    """One heading of the page.

    Attributes:
        anchor: its id in the page.
        template: the file in `templates/` that is included below the heading. It sees this object
            as `section`. The exhibits follow it.
        context: whatever else the template needs, as `section.context`.
        notes: paragraphs of plain text that follow the exhibits.
        files: further files to write beside the page, by name.
        cards: Markdown for TensorBoard, by tag; see `board.markdown_table`.
    """

    anchor: str
    title: str
    template: str | None = None
    context: Mapping[str, Any] = field(default_factory=dict)
    exhibits: Sequence[Exhibit] = ()
    notes: Sequence[str] = ()
    files: Mapping[str, bytes] = field(default_factory=dict)
    cards: Mapping[str, str] = field(default_factory=dict)


def plots_of(sections: Sequence[Section]) -> Iterator[Plot]:
    for section in sections:
        for exhibit in section.exhibits:
            yield from exhibit.plots
