"""From run folders to the report's files."""

import base64
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

import itgen
from itgen.report import board, drawing, output
from itgen.report.parts import Section, plots_of
from itgen.report.reading import Finished, read_runs
from itgen.report.sections import (
    claims,
    comparison,
    curves,
    overview,
    record,
    regions,
    studies,
    study_sweep,
    tables,
    verdict,
)
from itgen.report.text import (
    delta_text,
    error,
    error_bound,
    listed,
    percent,
    percent_bound,
    percent_floor,
    promise,
    table_figure,
    visible,
)
from itgen.theory.bound import format_bound

PAGE = "report.html"


def write_report(
    runs: Sequence[str | os.PathLike[str]],
    out: str | os.PathLike[str],
    *,
    factory: str | None = None,
) -> Path:
    """Write the report on finished runs into the folder `out`, and return the page's path.

    Beside `report.html`, which needs no other file, go the table of bounds as CSV, JSON and LaTeX,
    the figures as PDF and PNG, and both for TensorBoard. An earlier report in `out` is replaced;
    any other file of the same name is refused, and the runs' own files are only read.

    Args:
        runs: folders of single runs, comparisons or studies.
        factory: the `model.factory` that runs were trained with. Their decision regions are drawn
            only if it is given, since no code is imported on a folder's word.
    """
    found, path = read_runs(runs), Path(out)
    output.check_replaceable(path, [PAGE])
    with drawing.styled():
        sections = _sections(found, factory)
    files = {name: content for section in sections for name, content in section.files.items()}
    for plot in plots_of(sections):
        files |= {f"figures/{plot.name}.png": plot.png, f"figures/{plot.name}.pdf": plot.pdf}
    files |= board.event_file(sections)
    files[PAGE] = render(found, sections).encode()
    output.write_files(path, files)
    return path / PAGE


def _sections(runs: Sequence[Finished], factory: str | None) -> list[Section]:
    """In the order of the page. Each module picks the runs that it knows, if there are any."""
    return [
        *verdict.sections(runs),
        *overview.sections(runs),
        *studies.sections(runs),
        *study_sweep.sections(runs),
        *claims.sections(runs),
        *tables.sections(runs),
        *comparison.risk_sections(runs),
        *curves.sections(runs),
        *comparison.information_sections(runs),
        *regions.sections(runs, factory),
        *record.sections(runs),
    ]


def render(runs: Sequence[Finished], sections: Sequence[Section]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("itgen.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_finalize,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "bound": lambda value: "–" if value is None else format_bound(value),
        "percent_bound": percent_bound,
        "percent": percent,
        "percent_floor": percent_floor,
        "error": error,
        "error_bound": error_bound,
        "promise": promise,
        "delta": delta_text,
        "figure": table_figure,
        "thousands": lambda value: "–" if value is None else f"{value:,}",
        "base64": lambda content: base64.b64encode(content).decode(),
    }
    names = dict.fromkeys(run.result.data.name for run in runs if run.result.data)
    return environment.get_template("page.html").render(
        subject=listed(names) if 0 < len(names) <= 3 else f"{len(runs)} runs",
        sections=sections,
        version=itgen.__version__,
    )


def _finalize(value: Any) -> Any:
    """Markup, which a macro returns, is a subclass of str and has been through this already."""
    return visible(value) if type(value) is str else value
