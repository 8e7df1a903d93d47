"""Warnings, and the note on tuned defaults, reach every place where a result is read."""

import html
import json
import warnings

import numpy as np
import pytest

from itgen.cli import main
from itgen.errors import ItgenWarning, warn
from itgen.report import write_report
from itgen.runs import RunFolder, load_config, run_comparison, run_pacbayes, run_sgld
from itgen.runs.result import TUNED
from itgen.sgld.accountant import Accountant
from itgen.studies import measure_gap, run_gap, run_sweep
from tests.helpers import logged

pytestmark = pytest.mark.slow

COMMANDS = {
    "train": run_sgld,
    "pacbayes": run_pacbayes,
    "compare": run_comparison,
    "gap": run_gap,
    "sweep": run_sweep,
}
UNLABELLED, OWN = "Dropped 3 rows without a label.", "The accountant has a doubt."


@pytest.fixture
def doubtful(rows, monkeypatch):
    """Data with a warning, and an accountant with another."""
    stored = dict(np.load(rows["data.path"]))
    np.savez(rows["data.path"], X=stored["X"], y=np.r_[[np.nan] * 3, stored["y"][3:]])
    build = Accountant.__init__

    def doubting(accountant, *arguments, **options):
        build(accountant, *arguments, **options)
        accountant.optimizer.release.warn(OWN)

    monkeypatch.setattr(Accountant, "__init__", doubting)
    return rows


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    blank = b'<svg viewBox="0 0 100 100"></svg>'
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda _, file, **__: file.write(blank))


def command(name, settings, out, capsys):
    """The terminal's text, the result and the page."""
    (config := out.with_suffix(".yaml")).write_text(json.dumps(settings))
    assert main([name, f"--config={config}", f"--out={out}"]) == 0
    printed = capsys.readouterr()
    page = out / "report.html" if (out / "report.html").exists() else write_report([out], out)
    result = RunFolder(out / "sgld" if name == "compare" else out).result()
    return (
        [" ".join(text.split()) for text in printed],
        result,
        html.unescape(page.read_text("utf-8")),
    )


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_gives_each_warning_once_and_stores_it(name, doubtful, tmp_path, capsys, recwarn):
    (out, err), result, page = command(name, doubtful, tmp_path / "run", capsys)
    events = tmp_path / "run" / ("sgld" if name == "compare" else "")
    card = html.unescape(logged(events)["bounds/text_summary"][-1][1].tensor.string_val[0].decode())
    expected = [UNLABELLED] if name == "pacbayes" else [UNLABELLED, OWN]
    assert [text.removeprefix("In 4 of 4 runs: ") for text in result["warnings"]] == expected
    for text in expected:
        assert out.count(text) == 1 and text not in err and text in card
        assert text in page.partition("Check before you rely")[2].partition("</div>")[0]
    assert not [x for x in recwarn if x.category is ItgenWarning]
    assert TUNED not in out + page + str(result["notes"])


@pytest.mark.parametrize("name", COMMANDS)
def test_python_gets_the_warnings(name, doubtful, tmp_path):
    with pytest.warns(ItgenWarning) as caught:
        COMMANDS[name](load_config(doubtful), tmp_path / "run")
    messages = " ".join(str(x.message) for x in caught)
    assert UNLABELLED in messages and (OWN in messages) == (name != "pacbayes")


def test_a_refused_command_still_shows_its_warnings(doubtful, tmp_path, capsys):
    words = [f"--data.path={doubtful['data.path']}", "--sgld.batch_size=999"]
    assert main(["train", *words, f"--out={tmp_path / 'run'}"]) == 2
    assert capsys.readouterr().err.count(f"Warning: {UNLABELLED}") == 1


def test_a_study_counts_the_runs_that_warn_alike():
    seeds = []

    def train(inputs, targets, seed):
        seeds.append(seed)
        if len(seeds) > 1:
            warn(f"{len(seeds)} rows look odd.")
        return lambda rows: np.zeros(len(rows), int)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        study = measure_gap(train, np.eye(16), np.arange(16) % 2, supersamples=2, splits=2)
    assert study.warnings == ("In 3 of 4 runs: 2 rows look odd.",)
    assert [str(x.message) for x in caught] == list(study.warnings)
    assert "WARNING: In 3 of 4" in str(study)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_run_on_a_built_in_set_says_where_the_defaults_were_tuned(name, rows, tmp_path, capsys):
    settings = rows | {"data.path": None, "data.train_size": 60}
    (out, _), result, page = command(name, settings, tmp_path / "run", capsys)
    assert out.count(TUNED) == 1 and TUNED in page and TUNED in result["notes"]


def test_a_stored_study_resumes_though_it_lacks_a_newer_key(rows, tmp_path):
    first = run_gap(load_config(rows), out := tmp_path / "study")
    stored = json.loads((out / "study.json").read_text())
    del stored["sgld.independent_start"]
    (out / "study.json").write_text(json.dumps(stored))
    assert run_gap(load_config(rows), out, resume=True).to_dict() == first.to_dict()
