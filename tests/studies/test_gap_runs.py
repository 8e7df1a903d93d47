import json
import math

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from itgen import InputError
from itgen.cli import main
from itgen.runs import RunFolder, load_config
from itgen.runs.prepare import prepare
from itgen.studies import gap_runs, plan_training, run_gap

pytestmark = pytest.mark.slow

SMALL = {
    "data.train_size": 60,
    "sgld": {"steps": 6, "evaluate_every": 3, "batch_size": 20},
    "gap": {"supersamples": 2, "splits": 3, "workers": 1},
    "trainer": {"progress": False, "accelerator": "cpu"},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("gap") / "study"
    assert (
        main(["gap", f"--out={path}", *(f"--{k}={json.dumps(x)}" for k, x in SMALL.items())]) == 0
    )
    return path


def test_the_result_has_the_fields_of_any_run_and_the_measured_gap(folder):
    result = RunFolder(folder).result()
    assert [result[k] for k in ("method", "n", "parameters", "steps")] == ["gap", 60, 650, 6]
    gap = result["measured_gap"]
    assert gap["low"] < gap["mean"] < gap["high"]
    assert gap["mean"] == pytest.approx(result["test_error"] - result["train_error"])
    assert {"f_cmi", "e_cmi", "ld_cmi", "folds", "incoherence"} <= result["bounds"].keys()
    for name in ("folds", "subsampled_measured"):
        bound = result["bounds"][name]
        assert bound["gap"] == pytest.approx(math.sqrt(bound["information"] / 120))


def test_the_a_priori_bounds_are_the_planned_ones(folder):
    bounds, planned = RunFolder(folder).result()["bounds"], plan_training(load_config(SMALL)).report
    for name in ("pensia", "per_example", "subsampled"):
        assert bounds[name]["gap"] == pytest.approx(planned.bounds[name].gap)
    assert bounds["individual"]["gap"] < 0.97 * math.sqrt(bounds["individual"]["information"] / 120)


def test_tensorboard_has_every_curve_with_its_band(folder):
    events, curves = EventAccumulator(str(folder / "tensorboard")), RunFolder(folder).evaluations()
    events.Reload()
    for tag in ("measured_gap", "high/measured_gap", "low/gap_bound/folds", "bias_floor/f_cmi"):
        assert [event.step for event in events.Scalars(tag)] == [3, 6]
        assert [event.value for event in events.Scalars(tag)] == pytest.approx(curves[tag])


def test_the_report_shows_the_gap_and_the_floors(folder):
    page, result = (folder / "report.html").read_text(), RunFolder(folder).result()
    assert f"The measured gap is {result['measured_gap']['mean']:z.4f}".replace("-", "−") in page
    assert "Bias floor" in page and page.count("<svg") == 4
    assert "f_cmi" in (folder / "bounds.csv").read_text()


def test_a_resume_repeats_only_what_is_missing_and_refuses_other_settings(folder, capsys):
    before = (folder / "result.json").read_bytes()
    assert main(["gap", f"--out={folder}", "--resume", "--sgld.steps=7"]) == 2
    assert "sgld.steps=6, not 7" in capsys.readouterr().err
    (folder / "runs" / "001-001.npz").unlink()
    kept = (folder / "runs" / "000-000.npz").stat().st_mtime_ns
    run_gap(load_config(SMALL), folder, resume=True)
    assert (folder / "result.json").read_bytes() == before
    assert (folder / "runs" / "000-000.npz").stat().st_mtime_ns == kept


def test_a_resume_on_edited_data_is_refused(tmp_path):
    inputs = np.random.default_rng(0).normal(size=(300, 2))
    table, config = tmp_path / "rows.csv", load_config(SMALL, {"gap.splits": 2})
    config = load_config(config, {"data.path": table, "data.target": "y"})
    table.write_text("a,b,y\n" + "".join(f"{a},{b},{int(a > 0)}\n" for a, b in inputs))
    run_gap(config, tmp_path / "study")
    table.write_text(table.read_text().replace(",1\n", ",0\n", 1))
    with pytest.raises(InputError, match="other data"):
        run_gap(config, tmp_path / "study", resume=True)


def test_a_learned_prior_stays_out_of_every_supersample(tmp_path, monkeypatch):
    own = {
        "hidden": [],
        "steps": 10,
        "evaluate_every": 5,
        "prior_steps": 10,
        "prior_fraction": 0.25,
    }
    config = load_config(SMALL, {"gap.method": "pacbayes", "pacbayes": own})
    config = load_config(config, {"data.name": "breast-cancer"})
    given, study_class = [], gap_runs.Study
    monkeypatch.setattr(
        gap_runs, "Study", lambda *parts: given.extend(parts) or study_class(*parts)
    )
    study = run_gap(config, tmp_path)
    (train, inputs, *_), pool = given, prepare(gap_runs._whole_pool(config)).problem.train
    unseen = ~np.isin(pool.ids, train.args[-1].seen)
    assert (~unseen).sum() == 15
    np.testing.assert_array_equal(inputs, pool.inputs[unseen])
    assert study.n == 45 and study.curves["step"].tolist() == [5, 10]
    assert 0 < study.bounds["kl"].gap == pytest.approx((study.bounds["kl"].information / 90) ** 0.5)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--gap.supersamples=1", "too few for an interval"),
        ("--data.train_size=1000", "needs 2,000 rows, and the data has 1,746"),
        ("--trainer.num_nodes=2", "Dask cluster"),
    ],
)
def test_a_refused_study_writes_nothing(tmp_path, capsys, option, message):
    assert main(["gap", f"--out={tmp_path / 'study'}", option]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "study").exists()
