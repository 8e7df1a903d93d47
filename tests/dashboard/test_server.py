import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

from itgen.lightning import Monitor
from itgen.runs import RunFolder, load_config, run_comparison, run_sgld
from itgen.sgld.bounds.records import RECORDS
from itgen.studies import measure_gap, run_sweep
from itgen.theory.bound import format_bound
from tests.helpers import blobs
from tests.lightning.learners import Learner, make_certify, training_loader
from tests.lightning.test_monitor import Own

pytestmark = pytest.mark.slow

ALL_METHODS = "All methods, by percent of each run"
DECAYING = {"kind": "polynomial", "scale": 0.1, "power": 0.2}
RISK, GAP = "Certificate and errors", "Gap bounds and measured gap"


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    inputs = np.random.default_rng(0).normal(size=(400, 6))
    path = tmp_path_factory.mktemp("data") / "rows.npz"
    np.savez(path, X=inputs, y=(inputs[:, 0] > 0).astype(int))
    settings = {
        "data.path": str(path),
        "model": {"kind": "linear", "epochs": 2},
        "sgld": {"steps": 4, "evaluate_every": 2, "folds": 4, "lr": 0.5, "noise_std": 0.1},
        "pacbayes": {"steps": 10, "evaluate_every": 5, "prior_steps": 5, "hidden": []},
        "sweep": {"workers": 1, "grid": {"sgld.noise_std": [DECAYING, DECAYING | {"scale": 0.2}]}},
        "trainer": {"accelerator": "cpu", "progress": False},
    }
    return load_config(settings)


def ends(lines):
    """The last value of each line, by the line's name."""
    return {run.rpartition("/")[2]: points[-1][1] for run, points in lines.items()}


def tightest(result, kind, figure="gap"):
    return min(x[figure] for x in result["bounds"].values() if x["kind"] == kind)


def test_a_run_has_few_lines_each_in_its_colour_and_keeps_every_tag(board, config, tmp_path):
    result = (run := run_sgld(config, tmp_path / "run")).result()
    charts = board.show(run.path).categories()["SGLD"]
    estimate, bounds = result["estimates"]["leave_one_out"], result["bounds"]
    assert ends(board.lines(charts[RISK])) == pytest.approx(
        {
            "certificate": bounds["certificate"]["risk"],
            "test": result["test_error"],
            "training": result["train_error"],
            "leave-one-out estimate": estimate["risk"],
        }
    )
    assert ends(board.lines(charts[GAP])) == pytest.approx(
        {
            "tightest proved bound": tightest(result, "a_priori"),
            "tightest estimated bound": tightest(result, "estimate"),
            "test": result["test_error"] - result["train_error"],
            "leave-one-out estimate": estimate["gap"],
        }
    )
    with_pensia = ends(board.lines(charts["With the bound of Pensia et al."]))
    assert with_pensia["Pensia et al"] == pytest.approx(bounds["pensia"]["gap"])
    for title, value in (("Step size η", 0.5), ("Noise σ", 0.1)):
        assert ends(board.lines(charts[title])) == pytest.approx({"training": value})
    assert "Bu et al." in board.categories()["Every bound on the gap"]

    for columns in (run.steps(), run.evaluations()):
        steps = columns.pop("step")
        for tag, values in columns.items():
            expected = np.c_[steps, values][~np.isnan(values)]
            np.testing.assert_allclose(board.scalars("tensorboard", tag), expected, rtol=1e-6)

    card, text = board.text("tensorboard")
    risk = format_bound(bounds["certificate"]["risk"])
    assert text.startswith("This run gives a guarantee: with probability 95%") and risk in text[:99]
    guaranteed, *others = [part.partition("</pre>")[0] for part in card.split("<pre>")[1:]]
    assert "<th" not in card and risk in guaranteed and guaranteed.count("\n") == 1
    assert not any("Certificate" in table for table in others)


def test_a_server_that_watches_a_resume_ends_with_each_step_once(board, config, tmp_path):
    run = run_sgld(config, tmp_path / "resumed")
    board.show(run.path)
    result = run_sgld(load_config(config, {"sgld.steps": 8}), run.path, resume=True).result()
    risk = pytest.approx(result["bounds"]["certificate"]["risk"])
    board.show(run.path)
    charts = board.categories()["SGLD"]
    board.wait_for(lambda: board.hparams()[2]["tensorboard"]["final/certificate/risk"] == risk)
    board.wait_for(lambda: board.lines(charts[RISK])["tensorboard/certificate"][-1] == (8, risk))
    board.wait_for(
        lambda: board.lines(charts[GAP])["tensorboard/tightest proved bound"][-1][0] == 8
    )
    assert [step for step, _ in board.scalars("tensorboard", "train/lr")] == list(range(1, 9))
    lines = board.lines(charts[RISK]) | board.lines(charts[GAP])
    assert [step for step, _ in lines["tensorboard/certificate"]] == [1, 2, 4, 6, 8]
    assert [step for step, _ in lines["tensorboard/tightest proved bound"]] == list(range(1, 9))
    assert len(list((run.path / "tensorboard" / "certificate").iterdir())) == 1


def test_a_comparison_gives_each_method_its_own_axis_and_a_common_one(board, config, tmp_path):
    run_comparison(config, path := tmp_path / "comparison")
    (path / "sgld" / "result.json").unlink()
    run_comparison(config, path, resume=True)
    parts = ["sgld", "pacbayes-random", "sgld-learned", "pacbayes", "held-out"]
    results = {f"{part}/tensorboard": RunFolder(path / part).result() for part in parts}
    risks = {run: x["bounds"]["certificate"]["risk"] for run, x in results.items()}
    categories = board.show(path).categories()
    first, *methods, _ = categories
    assert first == ALL_METHODS and len(methods) == 4
    common = board.lines(categories[ALL_METHODS]["Certificate"])
    assert {run: x[-1] for run, x in common.items()} == {
        run: (100, pytest.approx(risk)) for run, risk in risks.items()
    }
    for title, (run, result) in zip(methods, results.items(), strict=False):
        own = board.lines(categories[title][RISK])["tensorboard/certificate"]
        assert own[-1] == (result["steps"], pytest.approx(risks[run]))
        assert ("Noise σ" in categories[title]) == (result["method"] == "sgld")
        for chart in categories[title].values():
            assert max(x[-1][0] for x in board.lines(chart).values()) == result["steps"]
    assert len(list((path / "tensorboard" / "certificate").iterdir())) == 4

    settings, metrics, rows = board.hparams()
    assert {"sgld.lr", "sgld.noise_std at step 1", "pacbayes.steps"} <= set(settings[:5])
    assert {run: row[metrics[0]] for run, row in rows.items()} == pytest.approx(risks)
    row, result = rows["sgld/tensorboard"], results["sgld/tensorboard"]
    assert (row["sgld.lr"], rows["pacbayes/tensorboard"]["pacbayes.steps"]) == (0.5, 10)
    assert row["sgld.noise_std at step 1"] == row["sgld.noise_std"] == 0.1
    assert row[metrics[3]] == pytest.approx(tightest(result, "a_priori"))
    for name in {record.name for record in RECORDS} & result["bounds"].keys():
        assert row[f"final/gap_bound/{name}"] == pytest.approx(result["bounds"][name]["gap"])


def test_a_sweep_leads_with_what_was_swept_and_titles_no_gap_a_bound(board, config, tmp_path):
    result = (sweep := run_sweep(config, tmp_path / "sweep")).result()
    categories = board.show(sweep.path).categories()
    assert list(categories) == ["Every candidate", "The pick"]
    risks = {f"{run['folder']}/tensorboard": run["certificate"] for run in result["runs"]}
    lines = board.lines(categories["Every candidate"]["Certificate"])
    assert {run: points[-1][1] for run, points in lines.items()} == pytest.approx(risks)
    best, train = min(risks.values()), result["train_error"]
    assert ends(board.lines(categories["The pick"][GAP]))["certificate"] == pytest.approx(
        best - train
    )

    settings, metrics, rows = board.hparams()
    assert settings[:2] == ["sgld.noise_std.scale", "Certificate"] and "sgld.lr" in settings
    assert [row["sgld.noise_std.scale"] for row in rows.values()] == [0.1, 0.2]
    assert {run: row["Certificate"] for run, row in rows.items()} == risks
    assert metrics[0] == "final/certificate/risk"
    assert all(tag in row for tag in metrics[:4] for row in rows.values())
    verdict = board.text("tensorboard", "Sweep/text_summary")[1].partition("\n")[0]
    assert result["runs"][result["best"]]["folder"] in verdict and format_bound(best) in verdict


def nearest_neighbour(inputs, targets, seed):
    return lambda rows: targets[np.abs(rows - inputs.T).argmin(1)]


def test_a_gap_study_has_its_verdict_its_floors_and_its_bands(board, tmp_path):
    inputs, labels = np.random.default_rng(0).normal(size=(80, 1)), np.arange(80) % 2
    options = {"supersamples": 2, "splits": 3, "progress": False, "out": tmp_path / "study"}
    study = measure_gap(nearest_neighbour, inputs, labels, **options)
    categories = board.show(tmp_path / "study").categories()
    name = min(study.bounds, key=lambda name: study.bounds[name].gap)
    assert ends(board.lines(categories["Gap study"]["CMI estimate and its bias floor"])) == (
        pytest.approx(
            {"tightest CMI estimate": study.bounds[name].gap, "floor": study.bias_floors[name]}
        )
    )
    (band,) = categories["With 95% intervals"]["Measured gap"]["margin"]["series"]
    assert board.scalars("tensorboard", band["upper"])[-1][1] == pytest.approx(
        study.measured_gap.high
    )
    text = board.text("tensorboard")[1]
    assert text.startswith(f"The measured gap is {study.measured_gap.mean:.4f}")
    assert "bias floor" in text and "Wang and Mao" in text


class WithSettings(Learner):
    def __init__(self, width=6, rates=None):
        super().__init__()
        self.save_hyperparameters()


def test_lightnings_default_logger_shows_the_callbacks(board, tmp_path):
    quiet = dict.fromkeys(
        ["enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False
    )
    options = {"default_root_dir": tmp_path / "own", "max_epochs": 2, "accelerator": "cpu", **quiet}
    certify, monitor = make_certify(), Monitor()
    module = WithSettings(rates={"head": 0.1})
    pl.Trainer(callbacks=[certify], **options).fit(module, certify.loader(training_loader()))
    risk = certify.report().bounds["certificate"].risk
    settings, metrics, rows = board.show(tmp_path / "own").hparams()
    row = rows["lightning_logs/version_0"]
    assert settings == ["rates/head", "width"] and "hp_metric" in metrics[:5]
    assert (row["rates/head"], row[metrics[0]]) == (0.1, pytest.approx(risk))

    loader = DataLoader(blobs(dtype=torch.float32), batch_size=30)
    pl.Trainer(callbacks=[monitor], gradient_clip_val=1, **options).fit(Own(), loader)
    charts, bounds = (
        board.show(tmp_path / "own").categories()["Generalization"],
        monitor.report().bounds,
    )
    assert ends(board.lines(charts[RISK]))["certificate"] == pytest.approx(risk)
    assert ends(board.lines(charts["With the bound of Pensia et al."])) == pytest.approx(
        {
            "Pensia et al": bounds["pensia"].gap,
            "tightest estimated bound": bounds["gradient_norm"].gap,
        }
    )
    nats = ends(board.lines(charts["Information in nats"]))
    assert nats["Pensia et al"] == pytest.approx(bounds["pensia"].information)
    rates = board.lines(charts["Step size η"]).values()
    assert [points[-1][1] for points in rates] == pytest.approx([0.05, 0.2])
    assert board.runs()[-2:] == ["lightning_logs/version_0", "lightning_logs/version_1"]
