"""The five parts of a comparison: their footing, their shares of δ, and what is left out."""

import json
import shutil
from decimal import Decimal

import numpy as np
import pytest
import torch

from itgen.cli import main
from itgen.config.compare import PARTS
from itgen.errors import InputError
from itgen.methods.parts import TABLE, on_equal_footing
from itgen.report.reading import read_runs
from itgen.report.sections.overview import figures_of, overview_figure
from itgen.runs import RunFolder, load_config, run_comparison
from itgen.runs.compared import Comparison, read_comparison
from itgen.runs.prepare import prepare, with_sizes
from itgen.tasks import TaskFacts
from tests.helpers import ROOT

slow = pytest.mark.slow
SHORT = {
    "model.epochs": 3,
    "sgld": {"steps": 2, "evaluate_every": 2, "folds": 4},
    "pacbayes": {"steps": 2, "evaluate_every": 2, "draws": 11},
    "trainer": {"accelerator": "cpu", "progress": False},
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    inputs = np.random.default_rng(0).normal(size=(400, 3))
    path = tmp_path_factory.mktemp("data") / "rows.npz"
    np.savez(path, X=inputs, y=(inputs[:, 0] > 0).astype(int))
    return {"data.path": str(path)}


@pytest.fixture(scope="module")
def compared(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("compared")
    returned = run_comparison(load_config(data, SHORT), out)
    assert [run.path.name for run in returned] == ["sgld", "pacbayes", "held-out"]
    return out


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr("itgen.report.write_report", lambda _, out, **__: out / "report.html")


def footing(settings, outputs=10):
    return on_equal_footing(load_config({"data.train_size": 1000}, settings), outputs=outputs)


@slow
def test_five_parts_share_the_network_the_split_and_delta(compared):
    results = {name: RunFolder(compared / name).result() for name in PARTS}
    assert len({(x["parameters"], str(x["data"])) for x in results.values()}) == 1
    assert {x["bounds"]["certificate"]["delta"] for x in results.values()} == {0.01}
    rows = results["sgld"]["data"]["train_size"]
    assert results["sgld"]["n"] == results["pacbayes-random"]["n"] == rows
    assert results["sgld-learned"]["n"] == results["pacbayes"]["n"] == rows - round(rows / 2)
    assert RunFolder(compared).config().delta == 0.05


@slow
def test_the_start_and_the_prior_are_the_same_weights_from_the_same_rows(data):
    prepared = prepare(config := load_config(data, SHORT))
    comparison = Comparison(on_equal_footing(with_sizes(config, prepared), outputs=2))
    start, prior = (
        TABLE[name].method(comparison.config_of(name), prepared.problem)
        for name in ("sgld-learned", "pacbayes")
    )
    assert len(start.seen) and set(start.seen) == set(prior.seen)
    networks = (start.accountant.model, prior.model.network)
    torch.testing.assert_close(*(network.state_dict() for network in networks))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ("mlp", [128], "model", None)),
        ({"model.kind": "linear"}, ("linear", None, "model", None)),
        ({"model": {"kind": "cnn"}}, ("cnn", None, "model", None)),
        ({"model.factory": "a:b"}, ("linear", None, "model", None)),
        ({"pacbayes.hidden": [7]}, ("mlp", [7], "sign", [7])),
        ({"pacbayes.hidden": []}, ("linear", None, "sign", [])),
        ({"pacbayes.prior_steps": 5}, ("mlp", [40], "sign", [40])),
        ({"pacbayes.network": "sign", "model.kind": "linear"}, ("linear", None, "sign", [])),
        ({"pacbayes.hidden": [7], "model.kind": "mlp"}, ("mlp", None, "sign", [7])),
    ],
)
def test_the_network_that_one_method_is_given_goes_to_the_other(settings, expected):
    model, pacbayes = (config := footing(settings)).model, config.pacbayes
    assert (model.kind, model.hidden, pacbayes.network, pacbayes.hidden) == expected


def test_one_fraction_serves_both_and_two_are_refused():
    for key in ("sgld.start_fraction", "pacbayes.prior_fraction"):
        config = footing({key: 0.3})
        assert config.sgld.start_fraction == config.pacbayes.prior_fraction == 0.3
    with pytest.raises(InputError, match="same rows"):
        footing({"sgld.start_fraction": 0.3, "pacbayes.prior_fraction": 0.5})


def test_a_batch_of_all_rows_shrinks_to_what_the_start_leaves():
    comparison = Comparison(footing({"sgld.batch_size": 1000, "sgld.sampling": "full"}))
    sizes = [comparison.config_of(name).sgld.batch_size for name in ("sgld", "sgld-learned")]
    assert sizes == [1000, 500]


@pytest.mark.parametrize("delta", [0.05, 0.1, 0.2, 1e-7, 0.999999999])
@pytest.mark.parametrize("count", range(1, 6))
def test_the_shares_use_up_delta_and_never_exceed_it(delta, count):
    share = Comparison(load_config({"delta": delta, "compare.parts": PARTS[:count]})).share
    assert Decimal(0.9999 * delta) < count * Decimal(repr(share)) <= Decimal(repr(delta))


def test_each_part_that_cannot_run_has_its_reason():
    def reasons(settings, parts, **task):
        config = load_config(footing(settings), {"compare.parts": parts})
        return " ".join(Comparison(config).left_out(TaskFacts(**task)))

    three = ["sgld", "pacbayes", "held-out"]
    assert not reasons({}, three)
    assert "no rows are set aside" in reasons({"pacbayes.prior_fraction": 0}, three)
    assert "pacbayes.prior_run" in reasons({"pacbayes.prior_run": "earlier"}, three)
    labels = Comparison(footing({"pacbayes.prior_fraction": 0})).parts
    assert labels["pacbayes"] == "PAC-Bayes with a random prior"


@slow
def test_the_terminal_states_the_best_certificate_at_the_whole_delta(
    compared, tmp_path, capsys, no_report
):
    out = shutil.copytree(compared, tmp_path / "out")
    before = {name: RunFolder(out / name).result() for name in PARTS}
    assert main(["compare", f"--out={out}", "--resume"]) == 0
    assert before == {name: RunFolder(out / name).result() for name in PARTS}
    best = min(PARTS, key=lambda name: before[name]["bounds"]["certificate"]["risk"])
    shown = " ".join(capsys.readouterr().out.split())
    assert f"Tightest: {TABLE[best].title}. Certified: with probability 95%," in shown
    assert "δ = 0.05 is divided among the 5 certificates, 0.01 for each" in shown


@slow
@pytest.mark.parametrize(
    "change",
    [
        {"delta": 0.25},
        {"compare.parts": ["sgld"]},
        {"model.kind": "linear", "model.hidden": []},
        {"sgld.start_fraction": 0.3, "pacbayes.prior_fraction": 0.5},
    ],
)
def test_a_resume_cannot_change_the_footing(compared, data, change):
    with pytest.raises(InputError, match=r"cannot resume with|same rows"):
        run_comparison(load_config(data, SHORT, change), compared, resume=True)


@slow
def test_the_held_out_bound_alone_has_all_of_delta_and_is_made_once(data, tmp_path):
    config = load_config(data, SHORT, {"compare.parts": "held-out"})
    (run,) = run_comparison(config, tmp_path)
    assert run.result()["bounds"]["certificate"]["delta"] == 0.05
    written = (run.path / "model.pt").stat().st_mtime_ns
    run_comparison(config, tmp_path, resume=True)
    assert (run.path / "model.pt").stat().st_mtime_ns == written


@slow
def test_a_comparison_of_the_release_resumes_as_it_was_made(tmp_path, capsys, no_report):
    stored = shutil.copytree(ROOT / "tests" / "fixtures" / "format-1", tmp_path / "stored")
    out = stored / "comparison"
    parts = list(read_comparison(out).parts)
    before = [RunFolder(out / name).result()["bounds"]["certificate"] for name in parts]
    assert main(["compare", f"--out={out}", "--resume", f"--data.path={stored / 'rows.csv'}"]) == 0
    assert "with probability 85%" in " ".join(capsys.readouterr().out.split())
    assert list(read_comparison(out).parts) == parts == ["sgld", "pacbayes", "held-out"]
    for name, old in zip(parts, before, strict=True):
        new = RunFolder(out / name).result()["bounds"]["certificate"]
        assert (new["risk"], new["delta"]) == pytest.approx((old["risk"], 0.05), rel=1e-5)


@slow
def test_the_chart_draws_each_parts_own_figures(compared):
    runs = read_runs([compared / name for name in PARTS])
    _, gaps, risks = overview_figure(runs).axes
    assert [bar.get_width() for bar in risks.patches] == [x.result.certificate.risk for x in runs]
    kl = runs[1].result.bounds["kl"]
    assert gaps.patches[1].get_width() == pytest.approx(
        (kl.information / 2 / runs[1].result.n) ** 0.5
    )
    assert len(gaps.patches) == 4 and figures_of(runs[-1].result).information is None


def test_a_dense_posterior_takes_the_same_step_in_one_pass_as_in_several(data):
    config = load_config(data, SHORT, {"model.kind": "mlp", "model.hidden": [4, 3]})
    config = load_config(config, {"pacbayes": {"network": "model", "prior_fraction": 0}})
    problem = prepare(config).problem
    stacked, apart = (TABLE["pacbayes"].method(config, problem) for _ in range(2))
    apart.model.built_from = None
    for method in (stacked, apart):
        method.learner.backward()
    assert stacked.model.shift.grad.any()
    torch.testing.assert_close(stacked.model.shift.grad, apart.model.shift.grad)


@slow
@pytest.mark.parametrize(("claim", "count"), [("recall", 5), ("precision", 3)])
def test_groups_and_claims_reach_every_part_that_can_certify_them(
    claim, count, tmp_path, capsys, no_report
):
    x = np.random.default_rng(0).normal(size=600)
    lines = [f"{value:.5f},{'ab'[int(value > 0)]},p{k // 2}" for k, value in enumerate(x)]
    (path := tmp_path / "visits.csv").write_text("\n".join(["x,y,patient", *lines]))
    data = {"path": str(path), "target": "y", "group": "patient"}
    (config := tmp_path / "c.yaml").write_text(json.dumps(SHORT | {"data": data}))
    out = tmp_path / "out"
    assert main(["compare", f"--config={config}", f"--task.claims={claim}", f"--out={out}"]) == 0
    results = [RunFolder(out / name).result() for name in read_comparison(out).parts]
    assert len(results) == count and all(f"{claim}/a" in x["claims"] for x in results)
    stated = [y for x in results for y in (x["bounds"]["certificate"], *x["claims"].values())]
    assert sum(x["delta"] for x in stated) <= 0.05 + 1e-12
    assert len({x["prior_rows"] for x in results if x.get("prior_rows")}) == 1
    assert ("cannot certify precision for groups" in capsys.readouterr().out) == (count == 3)
