"""Rows that belong together without being equal, and honest rows that must not pass for such."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn.datasets import load_breast_cancer, load_digits, make_blobs
from torch.utils.data import TensorDataset

import itgen
from itgen._near_copies import _distances, _may_be_missing
from itgen.core.examples import Examples
from itgen.core.groups import Grouping
from itgen.core.guards import check_repeats, check_shared_rows
from itgen.data import DataConfig, load_split
from itgen.estimators.repeats import _passed_over
from tests.core.test_rows_and_start import Lazy

RANDOM = np.random.default_rng(0)
PATIENTS = RANDOM.permutation(200) % 50
X = RANDOM.normal(size=(50, 20))[PATIENTS] + 0.05 * RANDOM.normal(size=(200, 20))
Y = RANDOM.integers(2, size=50)[PATIENTS]


def tensors(x, y):
    return Examples(TensorDataset(torch.as_tensor(x), torch.as_tensor(y)))


@pytest.mark.parametrize(
    "examples",
    [
        tensors(X, Y),
        tensors((1e6 * X).round(), Y),
        tensors(np.c_[X[:, :12], np.arange(200)], Y),
        tensors(X * 10.0 ** np.arange(-10, 10), Y + X[:, 0]),
        tensors((128 + 30 * X).clip(0, 255).astype(np.uint8).reshape(200, 4, 5), Y),
        Examples(Lazy(lambda i: {"x": X[i], "name": f"row {i}", "labels": Y[i]})),
    ],
)
def test_visits_are_warned_of_unless_their_groups_are_named_in_order(examples):
    assert "% of the training rows have near copies:" in check_repeats(examples)[0]
    assert "in another group" in check_repeats(examples, Grouping.of(np.sort(PATIENTS), 200))[0]
    assert not check_repeats(examples, Grouping.of(PATIENTS, 200))


@pytest.mark.parametrize(
    "rows",
    [
        load_digits(return_X_y=True),
        load_breast_cancer(return_X_y=True),
        make_blobs(1000, 20, centers=100, random_state=0),
        (np.sin(RANDOM.normal(size=(200, 1)) * np.arange(1, 21)), Y),
        (np.c_[np.eye(50)[PATIENTS], RANDOM.normal(size=(200, 2))], Y),
    ],
    ids=["digits", "cancer", "tight classes", "a curve", "categories"],
)
def test_independent_rows_are_not_warned_of(rows):
    assert not check_repeats(tensors(*rows))


def test_held_out_rows_and_files_are_searched_too(tmp_path):
    with pytest.warns(UserWarning, match="held-out rows have near copies"):
        itgen.certify_held_out(lambda x: x[:, 0] > 0, X, Y)

    def warnings(x, y, test=None, **options):
        np.savez(tmp_path / "rows.npz", x=x, y=y, patient=PATIENTS)
        if test is not None:
            np.savez(path := tmp_path / "test.npz", x=test, y=y[: len(test)])
            options["test_path"] = str(path)
        split = load_split(DataConfig(path=str(tmp_path / "rows.npz"), **options), seed=0)
        return [text for text in split.warnings if "near copies" in text]

    assert warnings(X, Y)
    assert not warnings(X, Y, group="patient")
    fresh, other = RANDOM.normal(size=(2, 200, 20))
    assert "100% of the test file's rows" in warnings(fresh, Y, fresh[:30].round(2))[0]
    assert not warnings(fresh, Y, other[:30])


def test_near_copies_among_outside_rows_are_warned_of():
    fresh, other = np.random.default_rng(1).normal(size=(2, 200, 20))

    def warnings(outside):
        rows = Examples(Lazy(lambda i: (outside[i], Y[i])))
        return check_shared_rows(rows, tensors(fresh, Y), learner="the start")

    assert "100% of the certified rows have near copies" in warnings(fresh + 0.02 * other)[0]
    assert not warnings(other)


@pytest.mark.parametrize(("paired", "warned"), [(22, False), (44, True)])
def test_a_quarter_of_the_rows_is_the_threshold(paired, warned):
    rows = np.random.default_rng(2).normal(size=(128, 40))
    rows[1:paired:2] = rows[:paired:2] + 0.01
    assert bool(check_repeats(tensors(rows, Y[:128]))) == warned


@pytest.mark.parametrize(("noise", "warned"), [(0.25, True), (0.7, False)])
def test_rows_must_be_under_half_as_far_apart_as_all_others(noise, warned):
    cases, own = np.random.default_rng(3).normal(size=(2, 200, 64))
    assert bool(check_repeats(tensors(cases[PATIENTS] + noise * own, Y))) == warned


def test_one_equal_row_does_not_hide_the_near_copies(tmp_path):
    found = check_repeats(tensors(np.r_[X, X[:1]], np.r_[Y, Y[:1]]))
    assert ["near copies" in text for text in found] == [False, True]
    fresh = np.random.default_rng(4).normal(size=(30, 20))
    np.savez(path := tmp_path / "rows.npz", x=X, y=Y)
    np.savez(test := tmp_path / "test.npz", x=np.r_[X[:1], fresh], y=Y[:31])
    found = load_split(DataConfig(path=str(path), test_path=str(test)), seed=0).warnings
    assert ["near copies" in text for text in found] == [False, True]


def with_gaps(rows, share, code):
    return np.where(np.random.default_rng(5).random(rows.shape) < share, code, rows)


@pytest.mark.parametrize("code", [np.nan, np.inf, -999, 0, [-999, 999] * 100, [-1, -2] * 100])
def test_missing_cells_do_not_hide_the_near_copies(code):
    code = np.reshape(code, (-1, 1))
    assert "near copies" in check_repeats(tensors(with_gaps(X + 3, 0.15, code), Y))[0]
    fresh = np.random.default_rng(6).normal(size=X.shape)
    assert not check_repeats(tensors(with_gaps(fresh + 3, 0.15, code), Y))


def test_rows_that_share_few_columns_are_not_near_copies():
    fresh = np.random.default_rng(7).normal(size=(200, 10))
    assert not check_repeats(tensors(with_gaps(fresh, 0.4, np.nan), Y))


def test_distances_are_those_over_the_shared_columns():
    ranks = with_gaps(np.random.default_rng(8).integers(16_384, size=(30, 12)), 0.3, np.nan)
    differences = np.ma.masked_invalid(ranks[:5, None] - ranks)
    expected = np.where(differences.count(2) < 6, np.nan, (differences**2).mean(2) ** 0.5)
    assert 0.1 < np.isnan(expected).mean() < 0.9
    assert _distances(ranks[:5], ranks) == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize("targets", [PATIENTS * 1.0, PATIENTS + 20, PATIENTS * 1000])
def test_whole_measurements_are_not_taken_for_classes(targets):
    assert "near copies" in check_repeats(tensors(X, targets))[0]
    with pytest.warns(UserWarning, match="near copies"):
        itgen.certify_held_out(lambda x: x[:, 0], X, targets, cap=1)


@pytest.mark.parametrize("labels", [PATIENTS + 1, PATIENTS * 7.0, PATIENTS.astype(str)])
def test_tight_classes_are_not_warned_of_whatever_their_labels(labels):
    assert not itgen.certify_held_out(lambda x: labels[:1].repeat(len(x)), X, labels).warnings
    assert not check_repeats(tensors(X, PATIENTS + 1))


@pytest.mark.parametrize(
    "rows",
    [
        sparse.csr_matrix(X),
        [dict(zip("abcdefghijklmnopqrst", row, strict=True)) for row in X.tolist()],
        with_gaps(X, 0.01, None).tolist(),
        (100 * X).astype(int).tolist(),
        torch.tensor(100 * X).long(),
        sparse.hstack([sparse.eye(200, 1500), X]).tocsr(),
        np.tile(100 * X, 60).astype(int),
        (100 * X).astype(int).reshape(200, 4, 5),
        list((100 * X).astype(int)),
        pd.Series(list(X)),
        [{"embedding": row} for row in X],
        [(row, "seen") for row in X],
        [{"labs": dict(enumerate(row.tolist()))} for row in X],
        [SimpleNamespace(**{f"c{k}": x for k, x in enumerate(row)}) for row in X],
        [{"x": row, "ids": np.arange(64) * k % 199} for k, row in enumerate(X)],
        [np.tile(row, (1 + k % 3, 1)) for k, row in enumerate(X)],
        pd.DataFrame({"embedding": list(X)}),
        pd.DataFrame(X).add_prefix("c").to_records(index=False),
    ],
    ids=lambda rows: type(rows).__name__,
)
def test_held_out_rows_are_searched_in_any_container(rows):
    def zeros(some):
        return np.zeros(some.shape[0] if hasattr(some, "shape") else len(some), int)

    with pytest.warns(UserWarning, match="near copies"):
        itgen.certify_held_out(zeros, rows, Y)


def test_a_mixed_table_is_searched_beside_several_targets():
    rows = pd.DataFrame(X).add_prefix("c").assign(note="seen")
    free = itgen.EvaluatedLoss(lambda said, true: torch.zeros(len(true)), low=0, high=1)
    with pytest.warns(UserWarning, match="near copies"):
        itgen.certify_held_out(
            lambda x: np.zeros((len(x), 2)), rows, np.c_[Y, Y], evaluated_loss=free
        )


@pytest.mark.parametrize(("code", "width", "noise"), [(0, 24, 0.1), (np.nan, 60, 0.02)])
def test_near_copies_are_found_in_columns_that_are_mostly_empty(code, width, noise):
    cases, own = np.random.default_rng(9).normal(size=(2, 200, width))

    def rectified(rows):
        return tensors(np.where(rows > 0.3, rows, code), Y)

    assert "near copies" in check_repeats(rectified(cases[PATIENTS] + noise * own))[0]
    assert not check_repeats(rectified(own))


@pytest.mark.parametrize(("ranges", "is_code"), [(9, False), (11, True)])
def test_a_value_is_a_code_beyond_ten_interquartile_ranges(ranges, is_code):
    values = np.append(np.linspace(-1, 1, 201), ranges)
    assert _may_be_missing(values).tolist() == [False] * 201 + [is_code]


@pytest.mark.parametrize(("count", "are_codes"), [(6, False), (7, True)])
def test_values_are_codes_if_over_three_times_as_common_as_their_neighbours(count, are_codes):
    counts = np.where(np.isin(np.arange(60), [20, 40]), count, 2)
    assert _may_be_missing(np.arange(60).repeat(counts)).sum() == 2 * count * are_codes


def test_sparse_columns_are_searched_if_over_an_eighth_is_filled():
    matrix = sparse.csr_matrix(1.0 * (np.arange(80)[:, None] < [10, 11]))
    assert _passed_over(matrix).sum(0).tolist() == [11]
