import numpy as np
import pytest
from torch.utils.tensorboard import SummaryWriter

from itgen.lightning.dashboard import Dashboard, Placement, cards, lines
from itgen.lightning.dashboard.logger import PlacedLogger
from itgen.studies.board import of_candidates
from itgen.theory import Bound, Report
from tests.helpers import logged


def drawn(folder, tag):
    """Each line of a chart, as an array of steps and values."""
    found = {path.name: logged(path).get(tag) for path in folder.iterdir() if path.is_dir()}
    return {name: np.array(points) for name, points in found.items() if points}


@pytest.mark.parametrize("total", [61, 130, 500])
def test_rising_bounds_end_inside_the_scale_that_tensorboard_chooses(total, tmp_path):
    steps, every = np.arange(1, total + 1), total // 20
    checked = np.unique([1, *steps[every - 1 :: every], total])
    roots = (steps / total) ** 0.7
    with SummaryWriter(tmp_path) as writer:
        dashboard = Dashboard([writer], steps=total, every=every)
        dashboard.draw(
            {"step": steps, "gap_bound/subsampled": roots, "gap_bound/folds": roots / 3}, every
        )
        dashboard.draw({"step": checked, "measured_gap": checked / total / 9})
        dashboard.draw({"step": checked, "leave_one_out/gap": checked / total / 12})
    found = drawn(tmp_path, "Generalization/2 Gap")
    # It spans the middle 90% of the chart's points, and adds 5%. A marker reaches 2% further.
    values = np.concatenate([points[:, 1] for points in found.values()])
    low, high = (
        np.quantile(values, 0.05, method="higher"),
        np.quantile(values, 0.95, method="lower"),
    )
    assert len(found) == 4
    for points in found.values():
        assert points[-1, 0] == total and low < points[-1, 1] < high + 0.07 * (high - low)


def test_a_run_that_stops_between_two_points_is_drawn_to_its_end(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        dashboard = Dashboard([writer], steps=1000, every=50)
        dashboard.steps({"step": np.arange(1, 73), "gap_bound/folds": np.arange(1, 73)})
        dashboard.conclude(Report(n=1, steps=72), {}, {})
    assert drawn(tmp_path, "Generalization/2 Gap")[lines.ESTIMATED][:, 0].tolist() == [1, 50, 72]


def test_a_method_with_few_evaluations_weighs_as_much_in_the_common_chart(tmp_path):
    dashboard = Dashboard([PlacedLogger(tmp_path, Placement(role="part"))], steps=200)
    dashboard.scalars({"step": [1, 100, 200], "certificate/risk": [1, 0.5, 0.25]})
    points = logged(tmp_path)["All methods, by percent of each run/1 Certificate"]
    assert points == [(0, 1), *((percent, 0.5) for percent in range(50, 100, 5)), (100, 0.25)]


@pytest.mark.parametrize(
    ("values", "leading"),
    [
        ([1, 2], "lr"),
        ([{"kind": "a", "start": 1, "end": 3}, {"kind": "a", "start": 2, "end": 3}], "lr.start"),
        ([{"kind": "a", "start": 1}, {"kind": "b", "start": 1}, {"kind": "a", "start": 2}], "lr"),
        ([{"kind": "a", "start": 1}, 2], "lr"),
    ],
)
def test_a_sweep_leads_with_what_tells_its_candidates_apart(values, leading):
    assert of_candidates({"lr": values}).leading == (leading,)


def test_the_tightest_line_stays_within_its_kind_and_ends_with_its_bounds():
    columns = {
        "gap_bound/pensia": np.array([9, 9, np.nan]),
        "gap_bound/per_example": np.array([3, np.nan, np.nan]),
        "gap_bound/folds": np.array([2, 2, 2]),
        "gap_bound/unknown": np.array([1, 4, 4]),
        "information/folds": np.array([5, 5, 5]),
        "information/haghifam": np.array([1, 1, 1]),
    }
    found = lines.lines_of(columns, ["pensia"])
    np.testing.assert_equal(found[lines.GAP, lines.PROVED], [3, 9, np.nan])
    np.testing.assert_equal(found[lines.GAP, lines.ESTIMATED], [1, 2, 2])
    np.testing.assert_equal(found[lines.INFORMATION, lines.ESTIMATED], [5, 5, 5])


def test_a_chart_without_a_bound_does_not_claim_one():
    assert lines.GAP.title_for([lines.TEST, lines.LEAVE_ONE_OUT]) == "Measured gap"
    assert lines.RISK.title_for([lines.TEST, lines.TRAINING]) == "Errors"
    assert lines.GAP.title_for([lines.PROVED]) == "Gap bounds"


def test_a_title_cannot_break_a_tag(tmp_path):
    Dashboard([PlacedLogger(tmp_path, Placement(title="a/b (c)"))]).draw({"step": 1, "train/lr": 2})
    assert list(logged(tmp_path / "training")) == ["ab c/5 Step size η"]


def test_a_verdict_never_overstates():
    def verdict(**fields):
        return cards.verdict_of(Report(n=1, steps=1, **fields))

    bound = {"kind": "certificate", "risk": 0.123401, "delta": 0.0125}
    assert "98.75%, a risk of at most 0.1235 " in verdict(bounds={"certificate": Bound(**bound)})
    assert "vacuous" in verdict(bounds={"certificate": Bound(**bound, vacuous=True)})
    assert verdict(unavailable={"certificate": "it peeked"}) == "Nothing is certified: it peeked."


def test_text_stays_text_in_a_table():
    table = cards.text_table([["claim", "risk"], ["</pre><b>x\n", "0.5"], ["y", "1,200"]])
    assert table.count("<") == 4 and table.count("\n") == 2
    assert table.splitlines()[1].endswith("x     0.5")
