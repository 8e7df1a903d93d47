"""What leaves the page: the results of studies, and LaTeX that fits."""

import csv
import io
import json
import os
import re
import shutil
import subprocess
from types import SimpleNamespace

import pytest

from itgen.report import drawing, write_report
from itgen.report.latex import as_document_part
from itgen.report.parts import Cell, Column, Plot, Table
from itgen.report.text import as_latex, table_figure

pytestmark = pytest.mark.slow


def rows_of(path):
    return list(csv.DictReader(io.StringIO(path.read_text("utf-8"))))


@pytest.fixture(scope="module")
def written(gap_study, sweep, tmp_path_factory):
    """The report of each study, with blank figures."""

    def blank(figure, name, description):
        files = {"markup": "", "svg": b"", "png": bytes(24), "pdf": b""}
        return Plot(name=name, description=description, width=1, **files)

    def write(study):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(drawing, "finish", blank)
            page = write_report([study], out := tmp_path_factory.mktemp("study"))
        shown = re.sub(r"<[^>]*>", "", page.read_text("utf-8").partition("<body>")[2])
        result = json.loads((study / "result.json").read_text())
        return SimpleNamespace(out=out, text=shown, result=result)

    return SimpleNamespace(gap=write(gap_study), sweep=write(sweep))


def test_the_exports_of_a_gap_study_hold_its_result(written):
    out, result = written.gap.out, written.gap.result
    for name in ("bounds.csv", "tables/gaps.csv"):
        rows = {row["bound"]: row for row in rows_of(out / name) if row["kind"]}
        assert rows.keys() == result["bounds"].keys()
        row = rows["f_cmi"]
        for key in ("measured_gap", "information_floor"):
            ends = [float(row[key + end]) for end in ("", "_low", "_high")]
            assert ends == list(result[key].values())
        assert float(row["expected_gap_high"]) == result["intervals"]["f_cmi"]["high"]
        assert float(row["bias_floor"]) == result["bias_floors"]["f_cmi"]
        assert (row["runs"], row["information_kind"]) == ("6", "cmi")
    tex = (out / "bounds.tex").read_text()
    assert all(as_latex(table_figure(x)) in tex for x in result["measured_gap"].values())
    assert "the 6 runs" in tex and "one run" not in tex and "Information floor" in tex
    assert "CMI nats below the floor are no contradiction" in written.gap.text
    assert float(rows_of(out / "gap-curves.csv")[-1]["epoch"]) == 2 * 5 / 20


def test_the_exports_of_a_sweep_hold_its_candidates_and_settings(written):
    out, result = written.sweep.out, written.sweep.result
    risks = [entry["certificate"] for entry in result["runs"]]
    rows = rows_of(out / "sweep-candidates.csv")
    assert [(row["seed"], float(row["certificate"])) for row in rows] == list(
        zip("012", risks, strict=True)
    )
    assert [int(row["rank"]) for row in rows] == [1 + sorted(risks).index(x) for x in risks]
    stored = json.loads((out / "bounds.json").read_text())
    assert [entry["certificate"] for entry in stored["candidates"]] == risks
    best = rows_of(out / "bounds.csv")[0]
    assert (json.loads(best["settings"]), best["candidates"]) == ({"seed": result["best"]}, "3")
    assert all(f"seed = {seed}" in (out / "bounds.tex").read_text() for seed in range(3))
    settings = {row["key"]: row["value"] for row in rows_of(out / "tables" / "settings.csv")}
    assert settings["seed"] == str(result["best"]) and float(settings["sgld.lr"]) > 0


def test_the_page_of_a_sweep_has_no_nulls_and_gives_each_reason_once(written):
    text = written.sweep.text
    assert not re.search(r"\b(null|None)\b", text)
    assert text.count(written.sweep.result["unavailable"]["pensia"]) == 1


def awkward_table():
    """Many rows, long words and wide numbers."""
    path = "_[$&%#{/" + "x" * 90
    return Table(
        name="awkward",
        title=path,
        columns=[
            *(Column("Run", "name"), Column("Run", "group"), Column("Settings", "text")),
            *(Column("Certified risk", "main"), Column("Test error"), Column("Why", "remark")),
        ],
        rows=[
            [
                f"[{k}] {path}",
                f"{k // 9} {path}",
                "a.b_c = 1; " * 6,
                Cell("123,456,789", vacuous=True),
                "−1e+300",
                f"{k % 30} " * 70,
            ]
            for k in range(70)
        ],
        records=[],
        notes=["A long note. " * 60] * 12,
    )


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="no pdflatex on PATH")
@pytest.mark.parametrize("layout", ["onecolumn", "twocolumn"])
def test_every_table_compiles_and_fits_the_page(written, report, tmp_path, layout):
    folders = (report.out, written.gap.out, written.sweep.out)
    files = [out / name for out in folders for name in ("bounds.tex", "tables/settings.tex")]
    files += [report.out / "tables" / f"{name}.tex" for name in ("runs", "pacbayes-patterns")]
    parts = [path.read_text("ascii") for path in files] + [as_document_part([awkward_table()])]
    every_character = " ".join(as_latex(chr(code)) for code in range(0x250))
    (tmp_path / "paper.tex").write_text(
        rf"\documentclass[{layout}]{{article}}\usepackage{{booktabs}}\begin{{document}}"
        + "\\clearpage\n".join([*parts, rf"\raggedright {every_character}"])
        + r"\end{document}",
        "ascii",
    )
    done = subprocess.run(
        ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-draftmode", "paper"],
        cwd=tmp_path,
        env=os.environ | {"TEXMFVAR": str(tmp_path)},
        capture_output=True,
        check=False,
    )
    log = done.stdout.decode(errors="replace")
    assert done.returncode == 0, log[-1500:]
    assert not re.findall(r"Overfull.*\n.*|Float too large.*", log)
