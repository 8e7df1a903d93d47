import math

import numpy as np
import pytest
from scipy import stats

from itgen import Bound, InputError, Report
from itgen.studies import Snapshot, measure_gap
from itgen.studies.estimates import CMI_CONDITIONS, jackknife
from itgen.studies.supersamples import Design

ROWS = np.arange(2000)
LABELS = np.random.default_rng(0).integers(2, size=2000)


def study(train, labels=LABELS, **options):
    options = {"n": 100, "supersamples": 4, "splits": 30, "progress": False} | options
    return measure_gap(train, ROWS, labels, **options)


def memorize(rows, labels, seed):
    table = np.zeros(len(ROWS), int)
    table[rows] = labels
    return table.__getitem__


def guess(rows, labels, seed):
    return np.random.default_rng(seed).integers(2, size=len(ROWS)).__getitem__


def test_a_learner_that_ignores_its_data_stays_at_the_floors():
    result = study(guess)
    assert result.measured_gap.low < 0 < result.measured_gap.high
    assert result.information_floor.low == 0 and result.information_floor.mean < 0.1
    for name in ("f_cmi", "e_cmi", "ld_cmi"):
        # Near the floor, which is far from 0: nothing was subtracted.
        assert result.bounds[name].gap == pytest.approx(result.bias_floors[name], rel=0.06)
        assert result.bounds[name].gap > 0.2
    assert result.bounds["e_cmi_pooled"].gap < 0.03


def test_a_constant_learner_has_no_information_at_all():
    result = study(lambda rows, labels, seed: lambda new: new % 2)
    assert [result.bounds[name].gap for name in ("f_cmi", "e_cmi", "ld_cmi")] == [0, 0, 0]


def test_a_learner_that_memorizes_has_every_estimate_above_its_gap():
    result = study(memorize)
    gap = result.measured_gap.mean
    assert result.train_error == 0 and gap == pytest.approx(0.5, abs=0.05)
    for name in CMI_CONDITIONS:
        assert result.bounds[name].gap > gap > 2 * result.bias_floors[name]
    assert result.information_floor.mean == pytest.approx(-100 * math.log(1 - gap))
    # A pair reveals its coin unless both labels are the default one.
    assert result.bounds["f_cmi"].gap == pytest.approx(0.75 * math.log(4) ** 0.5, rel=0.07)
    # Pooled, the coin shows exactly when the unused member is wrong.
    assert result.bounds["e_cmi_pooled"].information == pytest.approx(100 * gap * math.log(2), 0.01)
    assert result.bounds["e_cmi_pooled"].gap == pytest.approx(2 * (1 - 2**-gap), rel=0.01)


def test_f_cmi_sees_what_pooling_the_labels_would_hide():
    """Wrong on every unseen row: over all pairs the labels look alike for either coin."""

    def contrary(rows, labels, seed):
        return lambda new: np.where(np.isin(new, rows), LABELS[new], 1 - LABELS[new])

    result = study(contrary)
    assert result.measured_gap.mean == 1
    assert result.bounds["f_cmi"].gap > 1 and result.bounds["f_cmi"].vacuous


def test_the_interval_is_students_over_the_supersamples():
    design = Design(pool=2000, n=100, supersamples=4, splits=30, seed=0)
    gaps = [
        np.mean([LABELS[design.rows(s)[np.arange(100), 1 - design.coins(s, k)]] for k in range(30)])
        for s in range(4)
    ]
    found, expected = study(memorize).measured_gap, stats.ttest_1samp(gaps, 0).confidence_interval()
    assert (found.low, found.high) == pytest.approx(expected)


def test_the_jackknife_follows_the_delta_method():
    values = np.random.default_rng(1).normal(4, 0.1, size=200)
    found = jackknife(lambda means: math.sqrt(means["x"]), {"x": values})
    assert found.high - found.mean == pytest.approx(1.972 * stats.sem(values) / 4, rel=0.01)


def reporting(bounds_of, n=100):
    def train(rows, labels, seed):
        bounds = bounds_of(seed)
        missing = {} if bounds else {"own": "needs luck"}
        report = Report(n=n, steps=1, bounds=bounds, unavailable=missing)
        return Snapshot(step=1, predictor=guess(rows, labels, seed), report=report)

    return train


def test_information_is_averaged_before_the_root():
    drawn = []

    def bounds(seed):
        drawn.append(50.0 * (seed % 2))
        return {"own": Bound(kind="estimate", information=drawn[-1], gap=0.0)}

    bound = study(reporting(bounds), splits=4).bounds["own"]
    assert 0 < bound.information == pytest.approx(np.mean(drawn))
    assert bound.gap == pytest.approx(math.sqrt(np.mean(drawn) / 200))


def test_a_bound_that_some_runs_lack_is_not_averaged_over_the_others():
    train = reporting(
        lambda seed: {"own": Bound(kind="estimate", information=1)} if seed % 2 else {}
    )
    result = study(train, splits=4)
    assert "own" not in result.bounds
    assert "in some runs it needs luck" in result.unavailable["own"]


def test_certificates_are_not_averaged():
    train = reporting(lambda seed: {"own": Bound(kind="certificate", information=1, risk=0.5)})
    assert "own" not in study(train, splits=2).bounds


def test_a_report_on_other_rows_is_refused():
    with pytest.raises(OSError, match="speaks of 50 rows and the study of 100"):
        study(reporting(lambda seed: {}, n=50))


def test_snapshots_give_curves_and_must_agree_in_their_steps():
    def train(rows, labels, seed, last=lambda seed: 7):
        yield Snapshot(step=0, predictor=lambda new: 0 * new)
        yield Snapshot(step=last(seed), predictor=memorize(rows, labels, seed))

    curves = study(train, splits=4).curves
    assert curves["step"].tolist() == [0, 7]
    assert curves["gap_bound/f_cmi"][0] == 0 < curves["gap_bound/f_cmi"][1]
    assert (curves["low/measured_gap"] < curves["high/measured_gap"]).all()
    with pytest.raises(InputError, match="different steps"):
        study(lambda *run: train(*run, last=lambda seed: 1 + seed % 2), splits=4)


def test_supersamples_are_disjoint_while_they_fit_and_say_so_when_not():
    design = Design(pool=2000, n=300, supersamples=3, splits=2, seed=0)
    assert len(np.unique([design.rows(s) for s in range(3)])) == 1800
    assert len(np.unique(design.rows(3))) == 600
    apart, shared = (study(guess, n=300, supersamples=k, splits=2) for k in (3, 4))
    assert not apart.overlapping and "overlap" not in str(apart)
    assert shared.overlapping and "supersamples overlap" in str(shared)
    assert study(guess, n=None, splits=2).n == 250
