import csv
import json
import signal

import numpy as np
import pytest

from itgen import InputError
from itgen.cli import main
from itgen.methods import Langevin
from itgen.report import write_report
from itgen.report.sections.study_sweep import numeric_axis
from itgen.runs import Predictor, RunFolder, StoppedError, load_config
from itgen.runs.fit import fit
from itgen.runs.prepare import prepare
from itgen.studies import RunsFailedError, run_sweep, sweep
from itgen.studies.grid import candidates, with_grid

pytestmark = pytest.mark.slow

SMALL = {
    "data.name": "breast-cancer",
    "sgld": {"steps": 4, "evaluate_every": 4},
    "sweep.workers": 1,
    "trainer": {"progress": False, "accelerator": "cpu"},
}
GRID = ["--sweep.grid.data.train_size=[40,300]", "--sweep.grid.seed=[0,1]", "--candidates=3"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("sweep") / "study"
    small = [f"--{key}={x if isinstance(x, str) else json.dumps(x)}" for key, x in SMALL.items()]
    assert main(["sweep", f"--out={path}", *small, *GRID]) == 0
    return path


def test_every_candidate_pays_for_the_grid_and_the_earlier_search(folder):
    result = RunFolder(folder).result()
    assert [run["n"] for run in result["runs"]] == [40, 40, 300, 300]
    for run in result["runs"]:
        alone = load_config(SMALL, run["settings"], {"delta": 0.05 / 12})
        risk = fit(Langevin, alone, prepare(alone)).result.certificate.risk
        assert run["certificate"] == pytest.approx(risk)
    assert result["bounds"].keys() == {"certificate"}
    assert result["bounds"]["certificate"]["risk"] == min(r["certificate"] for r in result["runs"])
    assert any("differ in their split" in note for note in result["notes"])


def test_the_sweep_predicts_as_its_pick_does(folder):
    result, rows = RunFolder(folder).result(), np.random.default_rng(0).normal(size=(300, 30))
    labels = [Predictor(folder / run["folder"]).predict_encoded(rows) for run in result["runs"]]
    own = Predictor(folder).predict_encoded(rows)
    assert [np.array_equal(own, x) for x in labels] == [k == result["best"] for k in range(4)]


def test_the_report_plots_each_swept_key_and_lists_each_candidate(folder):
    page = (folder / "report.html").read_text()
    assert "against data.train_size" in page and "against seed" in page
    with (folder / "sweep-candidates.csv").open() as file:
        picked = [row["picked"] == "true" for row in csv.DictReader(file)]
    assert picked == [k == RunFolder(folder).result()["best"] for k in range(4)]


def test_a_grid_cannot_change_after_its_results(folder, capsys):
    for option in ("--sweep.grid.seed=[0,1,2]", "--sweep.grid.seed=[0]", "--sgld.steps=9"):
        assert main(["sweep", f"--out={folder}", "--resume", option]) == 2
        assert "cannot resume" in capsys.readouterr().err
    assert main(["gap", f"--out={folder}", "--resume"]) == 2
    assert "holds a sweep" in capsys.readouterr().err


def test_a_stop_keeps_candidates_and_a_failure_is_listed_and_paid_for(tmp_path, monkeypatch):
    config, train = load_config(SMALL, {"sweep.grid": {"sgld": {"lr": [1, 2]}}}), sweep.run_method

    def troubled(event):
        def run(method, config, out, **options):
            return event() if config.sgld.lr == 2 else train(method, config, out, **options)

        monkeypatch.setattr(sweep, "run_method", run)

    def fail():
        raise ValueError("<b>diverged</b>")

    troubled(lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(StoppedError, match="1 of 2"):
        run_sweep(config, tmp_path)
    kept = (tmp_path / "runs/001/result.json").stat().st_mtime_ns
    troubled(fail)
    result = run_sweep(config, tmp_path, resume=True).result()
    assert result["candidates"] == 2 and "diverged" in result["runs"][1]["problem"]
    assert (tmp_path / "runs/001/result.json").stat().st_mtime_ns == kept
    assert "&lt;b&gt;diverged" in write_report([tmp_path], tmp_path).read_text()
    with pytest.raises(RunsFailedError, match="none of the 1 candidates"):
        run_sweep(load_config(SMALL, {"sweep.grid": {"sgld.lr": [2]}}), tmp_path / "hopeless")


def test_pacbayes_is_swept_too(tmp_path):
    own = {"steps": 5, "evaluate_every": 5, "prior_fraction": 0}
    sweep = {"method": "pacbayes", "grid": {"pacbayes.hidden": [[], [3]]}}
    result = run_sweep(load_config(SMALL, {"pacbayes": own, "sweep": sweep}), tmp_path).result()
    assert [run["parameters"] for run in result["runs"]] == [31, 97]
    assert "divided among 2 candidates" in result["bounds"]["certificate"]["conditions"]


def test_the_default_grid_scales_the_noise():
    grid = candidates(with_grid(load_config(SMALL, {"sgld.noise_std": 0.5})))
    assert [candidate.config.sgld.noise_std for candidate in grid] == [0.125, 0.25, 0.5, 1, 2]


def test_widths_and_schedules_are_plotted_by_their_number():
    assert numeric_axis("k", [[8], [32]]) == ("k", [8, 32])
    assert numeric_axis("k", [{"kind": "a", "x": 1}, {"kind": "a", "x": 3}]) == ("k.x", [1, 3])
    assert numeric_axis("k", [[], [8]]) is None


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"delta": [0.05, 0.5]}, "cannot sweep delta"),
        ({"candidates": [1, 2]}, "cannot sweep candidates"),
        ({"model.factory": ["a:b", "a:c"]}, "cannot sweep model.factory"),
        ({"pacbayes.lr": [1, 2]}, "sweep.method=sgld"),
        ({"sgld.lrr": [1, 2]}, "did you mean sgld.lr"),
        ({"sgld.lr": 1}, "must be a list"),
        ({"sgld.lr": [1, 1.0]}, "twice"),
        ({"sgld.lr": [1, -1]}, "sgld.lr=-1 is refused"),
        ({"data.train_size": [40, 4000]}, "train_size=4000 is refused"),
        ({"sgld.batch_size": [40, 4000]}, "batch_size=4000 is refused"),
        ({"seed": list(range(40)), "sgld.lr": list(range(40))}, "1,600 candidates"),
    ],
)
def test_a_bad_grid_is_refused_before_anything_is_written(tmp_path, grid, message):
    with pytest.raises(InputError, match=message):
        run_sweep(load_config(SMALL, {"sweep.grid": grid}), tmp_path / "study")
    assert not (tmp_path / "study").exists()
