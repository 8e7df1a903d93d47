import dataclasses
import itertools
import sys
import warnings

import matplotlib
import numpy as np
import pytest
import torch

from itgen.pacbayes import SignNetwork, evaluate
from itgen.pacbayes.posteriors.sign.layers import Signs
from itgen.report import drawing
from itgen.report.plane import read_plane
from itgen.report.reading import read_runs
from itgen.report.sections import comparison as bars
from itgen.report.sections import curves, patterns, regions
from itgen.runs import Predictor, folder, load_config, run_sgld
from itgen.sgld.bounds.records import title_of

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def styled():
    with drawing.styled():
        yield


def test_each_bar_splits_at_the_training_error_and_ends_at_the_certificate(edited):
    changes = {"train_error": 0.1, "test_error": 0.15, "bounds.certificate.risk": 0.35}
    estimates = {"estimates": {"leave_one_out": {"risk": 0.13, "gap": 0.03}}}
    runs = read_runs([edited("sgld", changes | estimates), edited("held-out", changes)])
    (axes,) = bars.risk_figure(runs).axes
    spans = [(bar.get_x(), bar.get_x() + bar.get_width()) for bar in axes.patches]
    assert np.allclose(spans, [(0, 0.1), (0.1, 0.35), (0, 0.35)])
    marks = [line.get_xydata().tolist() for line in axes.lines]
    assert marks == [[[0.15, 0]], [[0.13, 0.25]], [[0.15, 1]]]


def test_leave_one_out_is_drawn_or_withheld_with_its_reason(edited, monkeypatch):
    monkeypatch.setattr(curves, "curve_figure", lambda lines, **_: lines)
    monkeypatch.setattr(drawing, "finish", lambda lines, *_: {x.label: x.values[-1] for x in lines})
    (run,) = read_runs([edited("sgld")])
    gaps, risks = (section.exhibits[0].plots[0] for section in curves.sections([run]))
    estimate = run.result.estimates["leave_one_out"]
    label = "Leave-one-out estimate"
    assert (gaps[label], risks[label]) == (estimate.gap, estimate.risk)
    withheld = {"estimates": ..., "unavailable.leave_one_out": "needs more noise"}
    for section in curves.sections(read_runs([edited("sgld", withheld, name="withheld")])):
        assert "withheld: it needs more noise" in section.exhibits[0].caption


def test_information_bars_tell_certificates_apart(comparison):
    sgld, pacbayes, _ = read_runs([comparison])
    (axes,) = bars.information_figure([sgld, pacbayes]).axes
    blue = matplotlib.colors.to_rgba(drawing.CERTIFIED)
    widths = [bar.get_width() for bar in axes.patches if bar.get_facecolor() == blue]
    assert widths == [sgld.result.certificate.information, pacbayes.result.certificate.information]
    names = [*sgld.result.bounds, *pacbayes.result.bounds]
    assert len(axes.patches) == len(names) - len(["vote", "trajectory_cmi", "haghifam"])


def test_gap_curves_show_every_gap_bound_and_no_certificate(comparison):
    (run,) = read_runs([comparison / "sgld"])
    *lines, measured = curves.gap_lines(run, run.curves())
    ends = {name: line.values[-1] for line in lines for name in line.bounds}
    assert "Pensia et al." in [line.label for line in lines]
    assert all(line.label.split("\n= ") == list(map(title_of, line.bounds)) for line in lines)
    assert ends == pytest.approx(
        {k: b.gap for k, b in run.result.bounds.items() if k != "certificate"}
    )
    assert measured.values[-1] == pytest.approx(run.result.test_error - run.result.train_error)


@pytest.mark.parametrize(("batch", "steps"), [(None, 1), (43, 10), (10_000, 1)])
def test_the_axis_is_in_epochs(edited, batch, steps):
    (run,) = read_runs([edited("sgld", {"n": 430})])
    run = dataclasses.replace(run, settings={"sgld.batch_size": batch})
    line = curves.Line("a", np.array([10.0, 30.0]), np.array([0.1, 0.2]), {})
    figure = curves.curve_figure(
        [line], title="", quantity="", scale="linear", epoch=run.steps_per_epoch
    )
    assert figure.axes[0].lines[0].get_xdata().tolist() == [10 / steps, 30 / steps]
    assert figure.axes[0].get_xlabel().startswith(f"epochs ({steps} step")


def test_long_runs_are_thinned_but_keep_both_ends_and_vacuous_values():
    steps = np.arange(1.0, 100_001)
    line = curves.Line("pensia", steps, np.sqrt(steps), {})
    figure = curves.curve_figure([line], title="SGLD", quantity="gap", scale="log")
    drawn = figure.axes[0].lines[0].get_xydata()
    assert len(drawn) <= 400
    assert drawn[:3, 0].tolist() == [1, 2, 3] and drawn[-1].tolist() == [100_000, 100_000**0.5]
    assert figure.axes[0].get_ylim()[1] > 316
    plot = drawing.finish(figure, "long", "")
    assert max(len(plot.png), len(plot.pdf)) < 100_000


@pytest.mark.parametrize("scale", ["linear", "log"])
@pytest.mark.parametrize("values", [[0.0], [0.3], [0.0, -0.1], [1e-300, 1e150]], ids=str)
def test_degenerate_curves_draw_without_a_warning(values, scale):
    line = curves.Line("a", np.arange(1.0, len(values) + 1), np.array(values), {})
    with warnings.catch_warnings(action="error"):
        figure = curves.curve_figure([line], title="SGLD", quantity="gap", scale=scale)
        figure.draw_without_rendering()
    low, high = figure.axes[0].get_ylim()
    assert np.isfinite([low, high]).all() and low < high


def test_regions_are_in_original_units_under_the_users_own_names(comparison, table):
    (run,) = read_runs([comparison / "held-out"])
    predictor = Predictor(run.folder.path)
    plane = read_plane(run, predictor.encoder)
    assert plane.names[0] == table.columns[0]
    decisions = predictor.predict_encoded(plane.grid).reshape(plane.shape)
    centres = np.meshgrid(*((edges[1:] + edges[:-1]) / 2 for edges in plane.edges))
    second = predictor.classes.index(table.labels[1])
    assert ((decisions == second) == (table.truth(*centres) > 0)).mean() > 0.9
    assert ((plane.targets == second) == (table.truth(*plane.points.T) > 0)).all()

    with (
        matplotlib.rc_context({"text.usetex": True}),
        drawing.styled(),
        warnings.catch_warnings(action="error"),
    ):
        figure = regions.regions_figure(plane, decisions, predictor.classes, "title")
        drawing.finish(figure, "regions", "")
    assert {text.get_text() for text in figure.legends[0].get_texts()} == set(table.labels)
    assert figure.axes[0].get_xlabel() == table.columns[0]
    assert figure.axes[0].get_ylabel().startswith("=<U+6E29><U+5EA6>")


def test_an_outlier_does_not_stretch_the_plane(edited):
    path = edited("held-out")
    points = folder.read_arrays(path / "points.npz")
    points["inputs"][0] = 15
    folder.write_arrays(path / "points.npz", points)
    plane = read_plane(read_runs([path])[0], Predictor(path).encoder)
    assert plane.points[0, 0] > 10_000 and 1400 < plane.edges[0][-1] < 2000


def test_a_factory_is_imported_only_on_the_users_word(table, tmp_path, monkeypatch):
    (tmp_path / "report_factory.py").write_text(
        "import torch\n\ndef build(*args, **kwargs):\n    return torch.nn.Linear(2, 2)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    name = "report_factory:build"
    run_sgld(load_config(table.settings, {"model.factory": name}), tmp_path / "run")
    del sys.modules["report_factory"]
    runs = read_runs([tmp_path / "run"])
    for given in (None, "another:build"):
        (section,) = regions.sections(runs, given)
        assert not section.exhibits and "--model.factory" in section.notes[0]
        assert "report_factory" not in sys.modules
    (section,) = regions.sections(runs, name)
    assert len(section.exhibits[0].plots) == 1 and not section.notes


@pytest.mark.parametrize(("hidden", "classes"), [([3], 2), ([3], 4), ([3, 2], 2)], ids=str)
def test_the_patterns_add_up_to_the_posteriors_prediction(hidden, classes):
    network = SignNetwork(2, hidden, classes=classes, weight_scale=2.0, seed=1)
    with torch.no_grad():
        network.layers[0].mean.copy_(torch.tensor([[1, -2, 1], [0.5, 1, 0], [-1, 0.3, 2]]))
        inputs = torch.tensor([[0.6, -0.2]])
        layers = Signs(network.layers, network.hidden, network.posterior, network.input_scale)
        means = layers.first_means(inputs.double()).numpy()
    signs, weights = patterns.heaviest(means, 0)
    assert weights.sum() == pytest.approx(1) and len(signs) == 8
    chances = weights @ [patterns.ballot(network, pattern, 0) for pattern in signs]
    for label in range(classes):
        error = evaluate(network, (inputs, [label]), draws=20_000).gibbs
        assert chances[label] == pytest.approx(1 - error, abs=0.02)


def test_the_search_in_a_wide_layer_finds_the_heaviest_patterns():
    means = np.tanh(3 * np.random.default_rng(0).standard_normal((5, 13)))
    every = np.array(list(itertools.product((-1, 1), repeat=13)))
    exact = np.prod((1 + every[:, None] * means) / 2, axis=2).mean(1)
    assert patterns.heaviest(means, 0)[1] == pytest.approx(np.sort(exact)[::-1][:8])


def test_a_run_without_test_rows_has_a_bar_and_no_mark(edited, words):
    path = edited("pacbayes", {"test_error": None, "vote_test_error": None})
    (axes,) = bars.risk_figure(read_runs([path])).axes
    assert len(axes.patches) == 2 and not axes.lines
    assert "Measured test error: –" in words(path).text
