"""Groups, claims and regression, from a file to the result, the terminal and the report."""

import csv
import io
import json

import numpy as np
import pytest
from scipy import stats

from itgen import InputError
from itgen.cli import main
from itgen.config.loading import load_config
from itgen.data import load_split
from itgen.errors import collected_warnings
from itgen.methods import METHODS, Langevin, PacBayes
from itgen.runs import Predictor, run_sgld
from itgen.runs.fit import fit, prepare_arrays
from itgen.studies import run_gap

pytestmark = pytest.mark.slow

QUICK = {"sgld": {"steps": 6, "evaluate_every": 6, "folds": 4}, "trainer.progress": False}
QUICK["pacbayes"] = {"steps": 20, "evaluate_every": 20, "prior_steps": 20, "hidden": []}


def write_table(path, **columns):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return str(path)


def fitted(method, inputs, targets, settings=None, **options):
    config = load_config(QUICK, settings or {})
    return fit(method, config, prepare_arrays(config, inputs, targets, **options))


def imbalanced(count=1500, seed=0):
    generator = np.random.default_rng(seed)
    rare = generator.random(count) < 0.12
    return generator.normal(size=(count, 3)) + np.outer(rare, [1.5, 0, 0]), np.where(rare, "y", "n")


@pytest.mark.parametrize("method", METHODS.values())
def test_coin_labels_for_each_group_keep_every_certificate_above_a_half(method):
    generator = np.random.default_rng(0)
    groups = np.arange(40).repeat(generator.integers(30, 60, 40))
    inputs = np.eye(40)[groups] + 0.01 * generator.normal(size=(len(groups), 40))
    labels = (generator.permutation(40) % 2)[groups]
    settings = {"sgld.steps": 15, "pacbayes.prior_steps": 60}
    assert fitted(method, inputs, labels, settings).result.certificate.risk < 0.45
    result = fitted(method, inputs, labels, settings, groups=groups).result
    assert result.certificate.risk >= 0.5
    assert result.data.train_size + result.data.test_size + result.data.reserved == 40
    assert result.certified_rows <= result.data.train_size and result.report.grouped


def test_no_setting_follows_the_sizes_of_the_certified_groups():
    inputs, labels = imbalanced(300)
    config, groups = load_config({"sgld.sampling": "poisson"}), np.arange(300) // 3
    prepared = prepare_arrays(config, inputs, labels, groups=groups)
    problem = prepared.problem
    longer = problem.train.take(np.arange(len(problem.train)).repeat(7))
    assert (
        Langevin(config, type(problem)(**vars(problem) | {"train": longer})).config
        == Langevin(config, problem).config
    )


@pytest.mark.parametrize("method", METHODS.values())
def test_claims_lie_below_the_truth_and_balance_raises_the_rare_recall(method):
    settings = {"task.claims": ["recall", "precision/Y"], "sgld.steps": 20}
    plain = fitted(method, *imbalanced(), settings)
    balanced = fitted(method, *imbalanced(), settings | {"task.class_weights": "balanced"})
    claims, (inputs, labels) = balanced.result.claims, imbalanced(20_000, seed=1)
    predictor = Predictor(balanced, seed=0)
    predicted = np.array(predictor.predict(inputs))
    truth = {f"recall/{k}": np.mean(predicted[labels == k] == k) for k in "ny"}
    truth["precision/y"] = np.mean(labels[predicted == "y"] == "y")
    assert list(claims) == list(truth)
    for name, claim in claims.items():
        assert 0.1 < claim.at_least < truth[name]
        assert claim.measured == pytest.approx(truth[name], abs=0.15)
        assert claim.delta == balanced.result.certificate.delta == 0.05 / 4
    assert claims["recall/y"].train > plain.result.claims["recall/y"].train + 0.2
    if method.needs_test_rows:
        rare = claims["recall/y"]
        hits = round(rare.measured * rare.n)
        assert rare.at_least == pytest.approx(stats.beta.ppf(0.05 / 4, hits, rare.n - hits + 1))


def prices(count, seed):
    generator = np.random.default_rng(seed)
    inputs = generator.normal(size=(count, 2))
    return inputs, 1e9 + 300 * inputs[:, 0] + 50 * generator.standard_t(2, count)


def test_only_the_reserved_rows_shape_a_regression():
    (inputs, targets), config = prices(400, 0), load_config()
    prepared = prepare_arrays(config, inputs, targets)
    reserved = prepared.split.reserved.targets
    assert prepared.facts.constant == np.median(reserved)
    usual = np.quantile(np.abs(reserved - np.median(reserved)), 0.95)
    assert usual <= prepared.facts.cap <= 1.1 * usual


def test_a_comparison_of_regressions_goes_on_without_pac_bayes(tmp_path, capsys):
    inputs, targets = prices(900, 0)
    path = write_table(tmp_path / "prices.csv", a=inputs[:, 0], b=inputs[:, 1], price=targets)
    words = [f"--data.path={path}", "--data.target=price", "--task.cap=500", "--sgld.folds=4"]
    words += ["--sgld.steps=20", "--sgld.evaluate_every=20"]
    assert not main(["compare", *words, f"--out={tmp_path / 'all'}"])
    shown = " ".join(capsys.readouterr().out.split())
    page = (tmp_path / "all" / "report.html").read_text()
    for text in (shown, page):
        assert "capped at 500" in text and "Always predicting" in text and "left out" in text
    assert not (tmp_path / "all" / "pacbayes").exists()

    inputs, targets = prices(5000, 1)
    new = write_table(tmp_path / "new.csv", a=inputs[:, 0], b=inputs[:, 1])
    for part in ("sgld", "held-out"):
        result = json.loads((tmp_path / "all" / part / "result.json").read_text())
        assert not main(["predict", str(tmp_path / "all" / part), new])
        printed = capsys.readouterr()
        assert "capped at 500" in " ".join(printed.err.split())
        assert "capped at 500" in (tmp_path / "all" / "bounds.csv").read_text()
        predicted = np.loadtxt(io.StringIO(printed.out), skiprows=1)
        truth = np.abs(predicted - targets).clip(max=500).mean()
        certified = result["bounds"]["certificate"]["risk"]
        assert truth < certified < result["task"]["constant_train_error"]
        assert result["test_error"] == pytest.approx(truth, rel=0.2)

    assert main(["pacbayes", *words[:3], f"--out={tmp_path / 'refused'}"])
    assert "this target is a number" in capsys.readouterr().err


def test_a_run_with_groups_and_claims_is_stored_shown_and_kept_on_resume(tmp_path, capsys):
    inputs, labels = imbalanced(600)
    labels = np.where(labels == "y", "<y>", labels)
    path = write_table(tmp_path / "t.csv", x=inputs[:, 0], who=np.arange(600) // 3, label=labels)
    data = {"path": path, "target": "label", "group": "who"}
    config = load_config(QUICK, {"data": data, "task.claims": ["error", "recall"]})
    result = run_sgld(config, out := tmp_path / "run").result()
    assert result["n"] == len(np.unique(load_split(config.data, seed=0).train.groups))
    assert {"at_least", "measured", "n", "delta"} <= result["claims"]["recall/<y>"].keys()
    assert result["bounds"]["certificate"]["delta"] == pytest.approx(0.05 / 3)
    assert run_sgld(config, out, resume=True).result()["claims"] == result["claims"]
    for change in ({"task.claims": ["recall/n"]}, {"task.class_weights": "balanced"}):
        with pytest.raises(InputError, match="cannot resume with task"):
            run_sgld(load_config(config, change), out, resume=True)

    assert not main(["report", str(out)])
    for name in ("bounds.csv", "bounds.json", "bounds.tex", "tables/certificates.csv"):
        assert "on average over groups" in (out / name).read_text()
    assert not main(["predict", str(out), path])
    assert "Each group counts once" in " ".join(capsys.readouterr().err.split())
    page = (out / "report.html").read_text()
    assert "recall/&lt;y&gt;" in page and "<y>" not in page
    assert "with probability 95%" in page and "on average over groups" in page
    stored = {row["claim"]: row for row in csv.DictReader((out / "claims.csv").open())}
    assert float(stored["recall/n"]["at_least"]) == result["claims"]["recall/n"]["at_least"]
    with pytest.raises(InputError, match="nor a regression"):
        run_gap(config, tmp_path / "gap")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"task.claims": "recall,precision"}, "list in brackets"),
        ({"task.claims": ["recall/maybe"]}, "but the classes are"),
        ({"task.class_weights": {"maybe": 2}}, "but the classes are"),
        ({"task.class_weights": "equal"}, "must be balanced"),
        ({"task.cap": 3}, "is for regression"),
        ({"task.cap": 0}, "task.cap"),
        ({"task.claims": ["precision"]}, "precision for groups"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(InputError, match=message), collected_warnings():
        fitted(PacBayes, *imbalanced(300), settings, groups=np.arange(300) // 2)
