"""The compiled passes of `itgen[fast]`, with the plain ones as their oracle."""

import copy
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torch import nn

import itgen
from itgen.core.checksums import checksums
from itgen.sgld import noise
from itgen.sgld.fused import choice
from tests.certifier import problems
from tests.helpers import blobs, flat, make_accountant, mlp, train

pytest.importorskip("numba")
pytestmark = pytest.mark.slow


@pytest.fixture
def switch(monkeypatch):
    return lambda on: monkeypatch.setenv("ITGEN_FAST", str(int(on)))


@pytest.fixture
def passes(switch):
    switch(True)
    return choice.choose([torch.zeros(1)], 1)


def accountant_in_float32(**options):
    options = {"clip_norm": 1, "sampling": "poisson", "batch_size": 9} | options
    return make_accountant(mlp(dtype=torch.float32), blobs(dtype=torch.float32), **options)


@pytest.mark.parametrize("size", [1, 2, 33, 1002, 2 * noise._BLOCK + 7])
def test_the_noise_is_the_plain_noise(passes, size):
    def draw(how):
        source = noise.NoiseSource(size, "", 3)
        return noise.NoiseBuffers(0).draw([torch.zeros(size)], 0.5, source, how)[0]

    np.testing.assert_allclose(draw(passes), draw(None), rtol=0, atol=2e-6)


def test_the_ends_of_the_range_of_words_give_the_exact_transform(passes):
    ends = [0, 1, -1, 5, 2**29 - 1, 2**29, -(2**29) - 1, 3 * 2**29, 2**31 - 1, -(2**31)]
    bits, out = np.random.SFC64(0), np.empty(2, np.float32)
    for radius in ends:
        for angle in ends:
            # SFC64's next word is the sum of its first, second and last.
            state, word = bits.state, np.array([radius, angle], np.int32).view(np.uint64)[0]
            state["state"]["state"][:] = word, 0, 0, 0
            bits.state = state
            passes.fill_normal(out, 1, bits, 2)
            length = np.sqrt(-2 * np.log(min(1, (abs(radius) + 0.5) / 2**31)))
            exact = length * np.exp(1j * np.pi * angle / 2**31)
            assert complex(*out) == pytest.approx(exact, abs=1e-6 if length > 0.1 else 1e-4)


def test_the_noise_is_normal_in_its_tails_too(passes):
    values = np.empty(2**23, np.float32)
    passes.fill_normal(values, 1, np.random.SFC64(0), noise._BLOCK)
    edges = np.array([-np.inf, *np.linspace(-4.5, 4.5, 37), np.inf])
    counts, expected = np.histogram(values, edges)[0], np.diff(stats.norm.cdf(edges)) * len(values)
    assert stats.chisquare(counts, expected).pvalue > 0.01


def test_a_survey_gives_checksums_and_norms(passes):
    torch.manual_seed(0)
    tensors = torch.randn(5000).split([0, 1, 2, 1023, 1024, 2950])
    sums, squares = passes.survey(tensors)
    assert torch.equal(sums, checksums(tensors, sums.device))
    np.testing.assert_allclose(squares, [t.double().square().sum() for t in tensors], rtol=1e-6)
    assert passes.survey([torch.zeros(3, 2).T]) is None


def test_the_update_is_the_plain_update(switch):
    @settings(max_examples=25)
    @given(
        sizes=st.lists(st.sampled_from([1, 2, 7, 1024, 2051]), min_size=3, max_size=5),
        options=st.fixed_dictionaries(
            {},
            optional={
                "momentum": st.just(0.7),
                "weight_decay": st.just(0.2),
                "average_power": st.sampled_from([0, 2]),
                "max_grad_norm": st.just(0.5),
            },
        ),
        odd=st.sampled_from(["", "frozen", "no gradient", "strided", "sparse"]),
    )
    def check(sizes, options, odd):
        def run(on):
            switch(on)
            torch.manual_seed(0)
            weights = [nn.Parameter(torch.randn(size)) for size in sizes]
            groups = [{"params": weights[:2]}, {"params": weights[2:], "lr": 0.1, "noise_std": 1}]
            optimizer = itgen.SGLD(
                groups, lr=0.3, noise_std=0.05, seed=1, independent_start=True, **options
            )
            for step in range(3):
                for weight in weights:
                    weight.grad = torch.randn_like(weight)
                first = weights[0].requires_grad_(not (step and odd == "frozen"))
                if odd == "no gradient":
                    first.grad = None
                elif odd == "strided" and step == 1:
                    first.grad = torch.randn(2 * len(first))[::2]
                elif odd == "sparse" and step == 1:
                    first.grad = first.grad.to_sparse()
                optimizer.step()
            with optimizer.predictor_weights():
                predictor = flat(weights)
            ledger = optimizer.release.settle()
            assert ledger.why_void("all") is None
            return flat(weights), predictor, ledger.columns()["weighted_gradient"]

        for compiled, plain in zip(run(True), run(False), strict=True):
            np.testing.assert_allclose(compiled, plain, rtol=1e-5, atol=1e-5)

    check()


@pytest.mark.parametrize("options", [{}, {"smoothing": 0.5, "chunk_size": 4}])
def test_a_run_resumes_with_or_without_the_extra(switch, options):
    def run(first, second):
        switch(first)
        begun, resumed = (
            train(accountant_in_float32(**options), 3),
            accountant_in_float32(**options),
        )
        switch(second)
        resumed.model.load_state_dict(begun.model.state_dict())
        resumed.optimizer.load_state_dict(copy.deepcopy(begun.optimizer.state_dict()))
        ledger = train(resumed, 3).optimizer.release.settle()
        assert not ledger.voided
        return flat(resumed.model.parameters()), ledger.total("folds")

    plain = run(False, False)
    for mixed in (run(True, False), run(False, True)):
        np.testing.assert_allclose(mixed[0], plain[0], atol=1e-5)
        np.testing.assert_allclose(mixed[1], plain[1], atol=1e-4)


@pytest.mark.parametrize(
    ("before", "between", "message"),
    [
        (lambda w: w.data.mul_(1.01), lambda w: None, "changed outside"),
        (lambda w: None, lambda w: w.data.mul_(1.01), "changed outside"),
        (lambda w: w.data.neg_(), lambda w: w.data.neg_(), "changed outside"),
        (lambda w: None, lambda w: w.grad.data.mul_(0.5), "gradient was changed"),
    ],
    ids=["weights before", "weights between", "weights put back", "gradient"],
)
def test_the_compiled_step_notices_edits(passes, before, between, message):
    accountant = train(accountant_in_float32(), 2)
    bias = accountant.model[-1].bias
    before(bias)
    accountant.backward(next(accountant.batches(1)))
    between(bias)
    accountant.optimizer.step()
    reason = accountant.report().unavailable["certificate"]
    assert "at step 3" in reason and message in reason


def test_a_certifier_releases_what_it_does_without_the_extra(switch):
    def run(on):
        switch(on)
        model = mlp(dtype=torch.float32)
        certifier = problems.make(model, blobs(120, dtype=torch.float32))[2]
        return problems.train(model, certifier).report().bounds["certificate"], model.parameters()

    (compiled, weights), (plain, plain_weights) = run(True), run(False)
    np.testing.assert_allclose(flat(weights), flat(plain_weights), atol=1e-4)
    assert (compiled.risk, compiled.information) == pytest.approx(
        (plain.risk, plain.information), rel=1e-4
    )


@pytest.mark.parametrize("other_has_it", [True, False])
def test_ranks_use_it_only_if_all_can(passes, other_has_it):
    def gather(own):
        return [own, other_has_it if own is True else own]

    release = itgen.SGLD([nn.Parameter(torch.ones(3))], lr=1, noise_std=1, seed=0).release
    release.join(SimpleNamespace(size=2, gather=gather))
    assert (release.choose_passes() is passes) == other_has_it


def test_a_gradient_that_is_not_finite_moves_nothing(passes):
    weight = nn.Parameter(torch.ones(3))
    weight.grad = torch.tensor([0, torch.inf, 0])
    with pytest.raises(itgen.InputError, match="not finite"):
        itgen.SGLD([weight], lr=1, noise_std=1).step()
    assert weight.tolist() == [1, 1, 1]


def test_autograd_notices_the_compiled_update(passes):
    weight = nn.Parameter(torch.ones(3))
    loss = weight.square().sum()
    itgen.SGLD([weight], lr=1, noise_std=1).step()
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_only_long_runs_of_large_models_load_it(monkeypatch):
    monkeypatch.delenv("ITGEN_FAST", raising=False)
    large = torch.zeros(2**19)
    assert choice.choose([large], 1000) is not None
    for weights, steps in ((large, 10), (torch.zeros(1000), 10**9), (large.double(), 1000)):
        assert choice.choose([weights], steps) is None


def test_a_broken_numba_leaves_the_plain_step(switch, monkeypatch):
    switch(True)
    monkeypatch.setitem(sys.modules, "itgen.sgld.fused.passes", None)
    monkeypatch.setattr(choice, "_load", choice._load.__wrapped__)
    with pytest.warns(UserWarning, match="takes the plain one"):
        assert "certificate" in train(accountant_in_float32(), 1).bounds()
