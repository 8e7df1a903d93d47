import csv
import io
import sys

import numpy as np
import pytest

from itgen.cli import main
from itgen.runs import Predictor, RunFolder
from itgen.theory.bound import format_bound
from tests.helpers import run_python

pytestmark = pytest.mark.slow

LABELS = ["=1+1", "-1", 'é, "quoted"']


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    generator = np.random.default_rng(0)
    classes = generator.integers(3, size=400)
    points = 3 * np.eye(3)[classes, :2] + generator.normal(0, 0.3, (400, 2))
    with open("table.csv", "w", newline="", encoding="utf-8") as file:
        rows = [[*point, LABELS[k]] for point, k in zip(points, classes, strict=True)]
        csv.writer(file).writerows([["x", "y", "1e3"], *rows])
    return classes


DATA = ["--data.path=table.csv", "--data.target", "1e3"]


def test_help_and_refusals_import_no_numerical_library():
    code = (
        "import sys, itgen.cli\n"
        "assert itgen.cli.main(['train', '--no.such.key=1']) == 2\n"
        "print(sorted({'torch', 'numpy', 'pandas'} & set(sys.modules)))\n"
        "import itgen; itgen.SGLD, itgen.Accountant, itgen.theory, itgen.pacbayes.expected_sign\n"
        "print(sorted({'pytorch_lightning', 'pandas', 'matplotlib'} & set(sys.modules)))"
    )
    assert run_python("-c", code).split() == ["[]", "[]"]


@pytest.mark.parametrize("command", ["train", "pacbayes", "compare", "gap", "plan", "sweep"])
def test_help_lists_the_keys(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert "--data.train_size" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "COMMAND"),
        (["trian"], "invalid choice"),
        (["train", "--sgld.lr=-1"], "sgld.lr"),
        (["train", "--sgld.lr", "nan"], "sgld.lr"),
        (["train", "--sgld.lr"], "needs a value"),
        (["train", "--sgld.lr={kind: cosine"], "not valid YAML"),
        (["train", "--sgld.lr={kind:cosine,start:1}"], "space after each colon"),
        (["train", "--sgld.clip_norm=None"], "write null"),
        (["train", "--model.hidden=16,16"], "[16,16]"),
        (["plan", "--plan.json"], "--plan.json=true"),
        (["train", "--sgld.step=3"], "did you mean sgld.steps"),
        (["train", "--config=absent.yaml"], "cannot read"),
        (["train", "--resume"], "needs --out"),
        (["train", "--resume", "first"], "--resume --out first"),
        (["train", "--sgld.batch_size=99999"], "larger than"),
        (["train", "--trainer.accelerator=cuda", "--trainer.devices=999"], "GPUs"),
        (["compare", "--data.path=absent.csv"], "absent.csv"),
        (["compare", "--sgld.batch_size=99999"], "larger than"),
        (["predict", "absent", "rows.csv"], "no result.json"),
    ],
)
def test_a_refusal_is_one_line_with_status_two(words, cause, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(words) == 2
    assert cause in capsys.readouterr().err.splitlines()[-1]
    assert not list(tmp_path.glob("runs/*"))


@pytest.mark.long
def test_compare_then_predict_gives_the_original_labels(table, capsys):
    assert main(["compare", *DATA, "--compare.parts=[sgld,pacbayes,held-out]"]) == 0
    shown = capsys.readouterr().out
    assert "runs/compare-1/report.html" in shown and "itgen predict runs/compare-1/" in shown
    results = [RunFolder(f"runs/compare-1/{p}").result() for p in ("sgld", "pacbayes", "held-out")]
    assert len({(str(r["data"]), r["bounds"]["certificate"]["delta"]) for r in results}) == 1
    expected = [["'=1+1", *LABELS[1:]][k] for k in table]
    for part in (["sgld"], ["held-out"], ["pacbayes", "--seed=0"], ["pacbayes", "--vote"]):
        assert main(["predict", f"runs/compare-1/{part[0]}", "table.csv", *part[1:]]) == 0
        out, err = capsys.readouterr()
        bounds = RunFolder(f"runs/compare-1/{part[0]}").result()["bounds"]
        assert format_bound(bounds["vote" if "--vote" in part else "certificate"]["risk"]) in err
        header, *rows = csv.reader(io.StringIO(out))
        assert header == ["prediction"]
        assert np.mean([row == [label] for row, label in zip(rows, expected, strict=True)]) > 0.85
    gibbs = Predictor("runs/compare-1/pacbayes", seed=0)
    grid = np.random.default_rng(0).normal(size=(2000, 2))
    assert (gibbs.predict_encoded(grid) != gibbs.predict_encoded(grid)).any()
    assert main(["predict", "runs/compare-1", "table.csv"]) == 2
    assert main(["compare", "--out=runs/compare-1", "--resume"]) == 0
    assert RunFolder("runs/compare-1/pacbayes").result() == results[1]
    assert main(["train", "--out=runs/compare-1", "--resume"]) == 2


def test_a_stored_factory_runs_only_when_the_user_names_it(table, tmp_path, capsys):
    (tmp_path / "my_networks.py").write_text(
        "import torch\ndef build(shape, classes): return torch.nn.Linear(shape[0], classes)"
    )
    factory = "--model.factory=my_networks:build"
    assert main(["train", *DATA, factory, "--out=run"]) == 0
    del sys.modules["my_networks"]
    for words in (["predict", "run", "table.csv"], ["train", "--out=run", "--resume"]):
        assert main(words) == 2
        assert "--model.factory" in capsys.readouterr().err
    assert main(["report", "run"]) == 0
    assert "my_networks" not in sys.modules
    assert main(["predict", "run", "table.csv", factory]) == 0


def test_another_commands_key_gets_a_note(table, capsys):
    assert main(["train", *DATA, "--sgld.steps=2", "--plan.gap=0.05", "--seed=1"]) == 0
    (note,) = [line for line in capsys.readouterr().err.splitlines() if "does not use" in line]
    assert "--plan.gap" in note and "kind: budget, gap" in note


def test_a_resume_says_when_it_outdates_the_report(table, tmp_path, capsys):
    assert main(["train", *DATA, "--sgld.steps=2", "--out=run"]) == 0
    (tmp_path / "run" / "report.html").touch()
    for steps, outdated in ((2, False), (3, True)):
        assert main(["train", "--out=run", "--resume", f"--sgld.steps={steps}"]) == 0
        assert ("report.html is older" in capsys.readouterr().err) == outdated


def test_a_retry_keeps_nothing_that_followed_from_the_failed_rate(table):
    words = ["train", *DATA, "--model.kind=mlp", "--sgld.clip_norm=null", "--sgld.steps=5"]
    assert main([*words, "--sgld.lr=1e30", "--out=run"]) == 2
    assert main([*words, "--sgld.lr=1", "--out=run", "--resume"]) == 0
    assert main([*words, "--sgld.lr=1", "--out=fresh"]) == 0
    assert RunFolder("run").result() == RunFolder("fresh").result()


@pytest.mark.parametrize(("rows", "place"), [(",\n1,2\n", "row 1"), ("1,2\n,\n3,4\n", "row 2")])
def test_predict_says_where_an_empty_row_shifts_its_labels(table, tmp_path, caplog, rows, place):
    assert main(["train", *DATA, "--sgld.steps=2", "--out=run"]) == 0
    assert main(["predict", "run", "table.csv"]) == 0
    assert "no prediction" not in caplog.text
    (tmp_path / "new.csv").write_text("x,y\n" + rows)
    assert main(["predict", "run", "new.csv"]) == 0
    assert f"holds {place} of the data" in caplog.text


def test_a_sweep_warns_of_repeated_rows_beside_its_verdict(table, tmp_path, capsys):
    header, *rows = (tmp_path / "table.csv").read_text(encoding="utf-8").splitlines(keepends=True)
    (tmp_path / "table.csv").write_text("".join([header, *rows, *rows]), encoding="utf-8")
    assert main(["sweep", *DATA, "--sweep.grid.seed=[0,1]", "--sgld.steps=2", "--out=run"]) == 0
    assert "Warning" in capsys.readouterr().out.partition("Certified")[2]
    page = (tmp_path / "run" / "report.html").read_text(encoding="utf-8")
    assert page.index("Check before you rely") < page.index("Every candidate")
