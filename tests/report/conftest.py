import csv
import json
import shutil
from html.parser import HTMLParser
from types import SimpleNamespace

import numpy as np
import pytest

from itgen.report import page, write_report
from itgen.report.reading import read_runs
from itgen.report.sections import tables, verdict
from itgen.runs import load_config, run_comparison
from itgen.studies import run_gap, run_sweep

COLUMNS = ("_cost $x^{2$ <script>alert(1)</script>", "=温度 50% \\input{x} \x07")
LABELS = ("_no $a$", "<b>yes</b> & é")


@pytest.fixture(scope="session")
def table(tmp_path_factory):
    """Two features far from unit scale. The second label is where `truth` is positive."""

    def truth(across, up):
        return (across - 1000) / 200 + 0.5 * (up - 20) / 3

    points = np.random.default_rng(0).normal((1000, 20), (200, 3), (600, 2))
    path = tmp_path_factory.mktemp("table") / "a_<i>$&.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow([*COLUMNS, "label"])
        writer.writerows([*point, LABELS[int(truth(*point) > 0)]] for point in points.round(3))
    settings = {
        "data": {"path": str(path), "target": "label"},
        "delta": 0.15,
        "compare": {"parts": ["sgld", "pacbayes", "held-out"]},
        "model": {"kind": "linear"},
        "sgld": {"steps": 8, "evaluate_every": 4},
        "pacbayes": {"hidden": [3], "steps": 10, "prior_steps": 150},
        "trainer": {"progress": False, "accelerator": "cpu"},
    }
    return SimpleNamespace(settings=settings, truth=truth, columns=COLUMNS, labels=LABELS)


@pytest.fixture(scope="session")
def comparison(table, tmp_path_factory):
    out = tmp_path_factory.mktemp("comparison")
    run_comparison(load_config(table.settings), out)
    return out


@pytest.fixture(scope="session")
def sweep(table, tmp_path_factory):
    out = tmp_path_factory.mktemp("sweep")
    own = {"delta": 0.04, "sgld.steps": 2, "sgld.folds": 4, "sweep.workers": 1}
    run_sweep(load_config(table.settings, own, {"sweep.grid": {"seed": [0, 1, 2]}}), out)
    return out


@pytest.fixture(scope="session")
def gap_study(table, tmp_path_factory):
    out = tmp_path_factory.mktemp("gap")
    own = {"gap": {"supersamples": 2, "splits": 3, "workers": 1}, "data.train_size": 20}
    run_gap(load_config(table.settings, own, {"sgld.steps": 2, "sgld.batch_size": 5}), out)
    return out


@pytest.fixture(scope="session")
def snapshot():
    return lambda root: {p: p.read_bytes() for p in root.rglob("*") if p.is_file()}


@pytest.fixture(scope="session")
def report(comparison, snapshot, tmp_path_factory):
    """The whole report, written into a copy of the comparison as `itgen compare` writes it."""
    out = shutil.copytree(comparison, tmp_path_factory.mktemp("report") / "out")
    before = snapshot(out)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(out)
        assert write_report(["."], out) == out / "report.html"
    return SimpleNamespace(out=out, before=before)


@pytest.fixture
def edited(comparison, tmp_path):
    """Copy a run to `name`, with entries of its result replaced by their dotted keys."""

    def copy(part, changes=None, *, name=None):
        path = shutil.copytree(comparison / part, tmp_path / (name or part), dirs_exist_ok=True)
        result = json.loads((path / "result.json").read_text())
        for key, value in (changes or {}).items():
            *parents, last = key.split(".")
            entry = result
            for parent in parents:
                entry = entry[parent]
            if value is ...:
                del entry[last]
            else:
                entry[last] = value
        (path / "result.json").write_text(json.dumps(result))
        return path

    return copy


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.html, self.tags, self._pieces = html, [], []
        self.feed(html[html.index("<body>") :])
        self.text = " ".join("".join(self._pieces).split())

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self._pieces.append(data)


@pytest.fixture(scope="session")
def words():
    """The verdict and the tables of some runs, without the figures, which take the time."""

    def build(*paths):
        runs = read_runs(paths)
        sections = [*verdict.sections(runs), *tables.sections(runs)]
        parsed = Parsed(page.render(runs, sections))
        parsed.files, parsed.cards = sections[-1].files, sections[0].cards | sections[-1].cards
        return parsed

    return build
