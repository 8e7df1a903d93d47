"""From run folders to the report's files."""

import base64
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

import itgen
from itgen.report import board, drawing, output
from itgen.report.drawing.inline import dark_variables
from itgen.report.exports import table_files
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
from itgen.report.text import error, error_bound, listed, percent, visible

PAGE = "report.html"
# By a file's ending: what its link says, and its media type.
_DOWNLOADS = {
    "pdf": ("PDF", "application/pdf"),
    "svg": ("SVG", "image/svg+xml"),
    "png": ("PNG", "image/png"),
    "tex": ("LaTeX", "application/x-tex"),
    "csv": ("CSV", "text/csv"),
    "json": ("JSON", "application/json"),
}
_WORDS = Section(anchor="words", title="Glossary", template="glossary.html")


def write_report(
    runs: Sequence[str | os.PathLike[str]],
    out: str | os.PathLike[str],
    *,
    factory: str | None = None,
) -> Path:
    """Write the report on finished runs into the folder `out`, and return the page's path.

    The page needs no other file, and offers each figure and table for download. Beside it go the
    same files: tables as CSV and LaTeX, figures as PDF, SVG and PNG, and both for TensorBoard. An
    earlier report in `out` is replaced; any other file of the same name is refused, and the runs'
    own files are only read.

    Args:
        runs: folders of single runs, comparisons or studies, in any mix.
        out: the folder to write to; it is made if it does not exist.
        factory: the `model.factory` that runs were trained with. Their decision regions are drawn
            only if it is given, since itgen never imports code that a run folder names.

    Returns:
        The path of `report.html`.

    Examples:
        >>> short = {"data.name": "breast-cancer", "model.epochs": 1, "compare.parts": ["held-out"]}
        >>> itgen.runs.run_comparison(itgen.runs.load_config(short), "run")
        (RunFolder('run/held-out'),)
        >>> itgen.report.write_report(["run"], "report").name
        'report.html'
    """
    found, path = read_runs(runs), Path(out)
    output.check_replaceable(path, [PAGE])
    with drawing.styled():
        sections = _sections(found, factory)
    files = {name: content for section in sections for name, content in section.files.items()}
    for table in (table for section in sections for table in section.tables):
        files |= table_files(table)
    for plot in plots_of(sections):
        files |= plot.files
    files |= board.event_file(sections)
    files[PAGE] = render(found, sections).encode()
    output.write_files(path, files)
    return path / PAGE


def _sections(runs: Sequence[Finished], factory: str | None) -> list[Section]:
    """In the order of the page. Each module picks the runs that it knows, if there are any."""
    results = [*studies.sections(runs), *study_sweep.sections(runs), *claims.sections(runs)]
    return [
        *verdict.sections(runs),
        *overview.sections(runs),
        *results,
        *tables.sections(runs, results),
        *comparison.risk_sections(runs),
        *curves.sections(runs),
        *comparison.information_sections(runs),
        *regions.sections(runs, factory),
        *record.sections(runs),
        _WORDS,
    ]


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("itgen.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_finalize,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "percent": percent,
        "error": error,
        "error_bound": error_bound,
        "thousands": "{:,}".format,
        "table_files": table_files,
        "links": _links,
    }
    return environment.get_template("page.html")


def render(runs: Sequence[Finished], sections: Sequence[Section]) -> str:
    names = dict.fromkeys(run.result.data.name for run in runs if run.result.data)
    return _template().render(
        subject=listed(names) if 0 < len(names) <= 3 else f"{len(runs)} runs",
        sections=sections,
        dark_figures=dark_variables(plot.markup for plot in plots_of(sections)),
        version=itgen.__version__,
    )


def _links(files: Mapping[str, bytes]) -> Iterator[tuple[str, str, str]]:
    """Each file's name, its kind, and an address that holds the file itself."""
    for path, content in files.items():
        kind, media = _DOWNLOADS[path.rpartition(".")[2]]
        address = f"data:{media};base64,{base64.b64encode(content).decode()}"
        yield path.rpartition("/")[2], kind, address


def _finalize(value: Any) -> Any:
    """Markup, which a macro returns, is a subclass of str and has been through this already."""
    return visible(value) if type(value) is str else value
