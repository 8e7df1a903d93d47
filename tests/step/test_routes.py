"""Every route to G, Γ and r, against each example's gradient written out in float64."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import itgen
from itgen.core.ranks import Ranks
from itgen.sgld import folds as fold_products
from itgen.sgld.folds import FoldProducts
from itgen.sgld.gradients import factored
from itgen.sgld.gradients.fold_rows import FoldRows
from itgen.sgld.gradients.layers import Clipped, Dense, Lookups, Outer
from tests.helpers import make_accountant, train

ROUTES = [
    "rows",
    "blocks",
    "pairs",
    pytest.param("compiled", marks=pytest.mark.slow),
]


@pytest.fixture
def route(request, monkeypatch):
    """Sends even the smallest layer by this route, in several blocks."""
    if request.param == "compiled":
        pytest.importorskip("numba")
    monkeypatch.setenv("ITGEN_FAST", str(int(request.param == "compiled")))
    monkeypatch.setattr(factored, "_FEWEST_NUMBERS", 2**60 if request.param == "rows" else 0)
    monkeypatch.setattr(factored, "_pairs_are_cheaper", lambda *_: request.param == "pairs")
    monkeypatch.setattr(factored, "_BLOCK", 1)
    monkeypatch.setattr(factored, "_FEWEST_OUTPUTS", 16)
    monkeypatch.setattr(fold_products, "_CPU_BLOCK", 2**11)
    return request.param


def random_gradients(parameters, count, positions, common, generator):
    def draw(*shape):
        shared = common * torch.randn(shape, generator=generator)
        return torch.randn(count, *shape, generator=generator) + shared

    matrix, vector, table, _ = parameters
    ids = torch.randint(8, (count, positions), generator=generator) * 25
    return {
        matrix: Outer(draw(positions, matrix.shape[1]), draw(positions, len(matrix))),
        vector: Dense(draw(len(vector))),
        table: Lookups(ids, draw(positions, table.shape[1])),
    }


def check_batch(shape, runs, cut, positions, *, common=0, clipped=True, tolerance=1e-5):
    """For a batch with `runs` examples of each fold, whose first chunk has `cut` of them."""
    generator = torch.Generator().manual_seed(sum(runs))
    parameters = [nn.Parameter(torch.zeros(s)) for s in (shape, shape[0], (200, 3), 2)]
    groups = [parameters[:1], parameters[1:]]
    release = itgen.SGLD([{"params": g} for g in groups], lr=1, noise_std=1, seed=0).release
    rows, present = FoldRows(groups, len(runs), 0), np.flatnonzero(runs).tolist()
    owners = np.arange(len(runs)).repeat(runs)
    rows.gradient.values.fill_(torch.nan)
    release.choose_passes()
    rows.expect(present, {}, release)
    rows.begin(len(present), len(owners), Ranks())
    exact = torch.zeros(len(runs), len(rows.gradient.values), dtype=torch.float64)
    for own in filter(len, np.split(owners, [cut])):
        gradients = random_gradients(parameters, len(own), positions, common, generator)
        factors = torch.rand(len(own), generator=generator) if clipped else None
        chunk = Clipped(gradients, torch.ones(len(own), 2), factors)
        written = torch.cat([chunk.written_out(p) for p in parameters], 1)
        exact.index_add_(0, torch.from_numpy(own), written.double())
        rows.add(chunk, present.index(own[0]), np.unique(own, return_counts=True)[1].tolist())
    rows.finish(len(runs), 7)

    size = float(exact.abs().max())
    np.testing.assert_allclose(rows.gradient.values, exact.sum(0) / 7, atol=1e-5 * size)
    exact[:, : parameters[0].numel()] *= -2
    exact[:, parameters[0].numel() :] *= 0.5
    exact -= exact.mean(0)
    noise = torch.cat([part.ravel() for group in release.noise([1, 1]) for part in group])
    sums, spread = FoldProducts(rows.products, [-2, 0.5]).centred(), float(exact.norm())
    np.testing.assert_allclose(sums[:-1], exact @ exact.T, atol=tolerance * spread**2)
    np.testing.assert_allclose(sums[-1], exact @ noise.double(), atol=10 * tolerance * spread)


@pytest.mark.parametrize("route", ROUTES, indirect=True)
def test_a_route_gives_the_products_of_the_written_gradients(route):
    @settings(max_examples=20)
    @given(
        shape=st.tuples(st.integers(1, 40), st.integers(1, 110)),
        runs=st.lists(st.integers(0, 9), min_size=2, max_size=9),
        cut=st.sampled_from([0, 0, 1, 6]),
        positions=st.integers(1, 3),
        clipped=st.booleans(),
    )
    def check(shape, runs, cut, positions, clipped):
        check_batch(shape, runs, cut, positions, clipped=clipped)

    check()


@pytest.mark.parametrize("route", ROUTES, indirect=True)
def test_a_large_common_part_does_not_cancel(route):
    # Products of the uncentred G_k would be off by more than a third in float32.
    check_batch((17, 50), [3] * 4, 0, 1, common=3000, clipped=False, tolerance=2e-3)


@pytest.mark.parametrize("route", ROUTES, indirect=True)
def test_lookups_that_outgrow_their_share_of_the_table_go_to_the_rows(route):
    check_batch((2, 2), [20, 0, 25], 6, 3)


@pytest.mark.slow
@pytest.mark.parametrize("route", ["compiled"], indirect=True)
@pytest.mark.parametrize("threads", [1, 3])
def test_a_layer_that_outgrows_the_cache_on_any_number_of_threads(route, threads):
    with (
        mock.patch("torch.get_num_threads", return_value=threads),
        mock.patch("itgen.sgld.fused.passes._WORK_FOR_A_THREAD", 1),
    ):
        check_batch((43, 401), [60, 70, 50], 0, 3)


def test_pairs_are_taken_where_the_folds_are_many():
    assert factored._pairs_are_cheaper(256, 512, 784, 64, False)
    assert not factored._pairs_are_cheaper(256, 512, 784, 4, False)


def test_products_with_the_noise_of_another_seed_are_not_counted():
    accountant = train(make_accountant(), 1)
    state = copy.deepcopy(accountant.optimizer.state_dict()) | {"seed": 1}
    accountant.backward(next(accountant.batches(1)))
    accountant.optimizer.load_state_dict(state)
    accountant.optimizer.step()
    assert "did not come from accountant.backward" in accountant.report().unavailable["certificate"]
