import itertools
import math

import mpmath
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from itgen.errors import InputError
from itgen.pacbayes import expected_sign
from itgen.pacbayes.posteriors.sign import quadrature
from itgen.pacbayes.posteriors.sign.argmax import chance_right


def inputs(batch, width, units, scale=1.0, seed=0):
    generator = torch.Generator().manual_seed(seed)
    options = {"generator": generator, "dtype": torch.float64}
    means = 2 * torch.rand(batch, width, **options) - 1
    return [
        means,
        scale * torch.randn(units, width, **options),
        scale * torch.randn(units, **options),
    ]


def by_definition(means, weight, bias):
    signs = torch.tensor(list(itertools.product((-1, 1), repeat=means.shape[1]))).to(means)
    outputs = torch.erf((signs @ weight.T + bias) / math.sqrt(2 * (means.shape[1] + 1)))
    return ((1 + signs * means[:, None]) / 2).prod(2) @ outputs


def with_gradients(function, tensors, **options):
    tensors = [x.clone().requires_grad_() for x in tensors]
    value = function(*tensors, **options)
    upstream = torch.linspace(-1, 0.7, value.numel()).reshape(value.shape).to(value)
    return [value, *torch.autograd.grad(value, tensors, upstream)]


def assert_all_close(first, second, tolerance):
    for a, b in zip(first, second, strict=True):
        torch.testing.assert_close(a, b, atol=tolerance, rtol=0)


@pytest.mark.parametrize("method", ["auto", "quadrature", "enumeration"])
def test_check_value(method):
    tensors = [torch.tensor(x).double() for x in ([[3, -8, 5]], [[2, -1, 0.5]], [0.25])]
    value = expected_sign(tensors[0] / 10, *tensors[1:], method=method)
    assert value.item() == pytest.approx(0.480883802409352, abs=6e-12)


@settings(max_examples=40)
@given(
    means=st.lists(st.sampled_from([-1.0, 0.0, 1.0]) | st.floats(-1, 1), min_size=1, max_size=9),
    units=st.integers(1, 3),
    scale=st.sampled_from([0.0, 0.01, 1.0, 5.0, 40.0, 1000.0]),
    seed=st.integers(0, 1000),
)
def test_quadrature_equals_enumeration_in_value_and_gradient(means, units, scale, seed):
    tensors = inputs(2, len(means), units, scale, seed)
    tensors[0][0] = torch.tensor(means, dtype=torch.float64)
    enumerated = with_gradients(expected_sign, tensors, method="enumeration")
    assert_all_close(enumerated, with_gradients(by_definition, tensors), 1e-12)
    series = with_gradients(expected_sign, tensors, method="quadrature")
    assert_all_close(series, enumerated, 1e-9)
    assert (series[0] - enumerated[0]).abs().max() <= quadrature.TRUNCATION_ERROR


def test_gradient_survives_a_factor_that_vanishes():
    # With u = 1.4 and v = 0 the second term has cos(t·u) = 0, and m = 0 removes the rest.
    tensors = [torch.tensor(x, dtype=torch.float64) for x in ([[0.0]], [[1.4 * 2**0.5]], [0.0])]
    series = with_gradients(expected_sign, tensors, method="quadrature")
    assert_all_close(series, with_gradients(by_definition, tensors), 1e-9)


def test_small_blocks_change_nothing_and_only_the_inputs_are_kept(monkeypatch):
    tensors = inputs(70, 5, 3, scale=4)
    whole = with_gradients(expected_sign, tensors, method="quadrature")
    monkeypatch.setattr(quadrature, "_BLOCK", 1000)
    sizes, complex_ = [], torch.complex

    def watched(real, imag):
        sizes.append(imag.numel())
        return complex_(real, imag)

    monkeypatch.setattr(torch, "complex", watched)
    assert_all_close(with_gradients(expected_sign, tensors, method="quadrature"), whole, 1e-12)
    assert max(sizes) <= 1000
    node = quadrature.quadrature(tensors[0].requires_grad_(), *tensors[1:], 30).grad_fn
    assert node.kept == []
    assert sum(x.numel() for x in node.saved_tensors) == sum(x.numel() for x in tensors)


def test_a_wide_layer_matches_the_binomial_sum():
    width, mean, weight = 301, 0.05, 1.5
    expected = mpmath.fsum(
        mpmath.binomial(width, k)
        * ((1 + mean) / 2) ** k
        * ((1 - mean) / 2) ** (width - k)
        * mpmath.erf(weight * (2 * k - width) / mpmath.sqrt(2 * width))
        for k in range(width + 1)
    )
    full = [torch.full((1, width), x, dtype=torch.float64) for x in (mean, weight)]
    assert expected_sign(*full, None).item() == pytest.approx(float(expected), abs=1e-11)


def test_sampling_is_unbiased_in_value_and_gradient():
    tensors = inputs(2, 4, 2, scale=2)
    tensors[0][0, :2] = torch.tensor([1, -1])
    sampled = with_gradients(expected_sign, tensors, method="sampling", samples=40_000)
    assert_all_close(sampled, with_gradients(by_definition, tensors), 0.012)


@pytest.mark.parametrize("method", ["quadrature", "enumeration", "sampling"])
def test_an_empty_batch_gives_an_empty_result_and_zero_gradients(method):
    value, _, d_weight, _ = with_gradients(expected_sign, inputs(0, 3, 2), method=method)
    assert value.shape == (0, 2)
    assert not d_weight.any()


@pytest.mark.parametrize(
    ("tensors", "method", "message"),
    [
        (inputs(2, 40, 1), "enumeration", "use quadrature"),
        ([torch.zeros(2, 3), torch.zeros(1, 4), torch.zeros(1)], "auto", "shaped"),
        ([torch.zeros(2, 3), torch.zeros(2, 3), torch.zeros(2, 1)], "auto", "shaped"),
        ([torch.full((1, 1), 2.0), torch.ones(1, 1), None], "auto", "must lie in"),
        ([torch.zeros(1, 1), torch.full((1, 1), math.nan), None], "auto", "finite"),
        (inputs(1, 30, 1, scale=1e9), "auto", "Scale the weights down"),
    ],
)
def test_refusals(tensors, method, message):
    with pytest.raises(InputError, match=message):
        expected_sign(*tensors, method=method)


@pytest.mark.parametrize("classes", [3, 10, 100, 1000])
@pytest.mark.parametrize("tolerance", [1e-3, 1e-10])
def test_equal_outputs_win_equally_often(classes, tolerance):
    margins = torch.zeros(1, classes, dtype=torch.float64)
    chance = chance_right(margins, torch.tensor([1]), tolerance=tolerance)
    assert abs(chance.item() - 1 / classes) <= tolerance


def test_chance_right_matches_the_integral():
    margins = [0.3, 2.0, -1.0, 1.2]

    def integrand(z):
        return mpmath.npdf(z) * mpmath.fprod(mpmath.ncdf(z + 1.2 - o) for o in margins[:3])

    chance = chance_right(
        torch.tensor([margins], dtype=torch.float64), torch.tensor([3]), tolerance=1e-10
    )
    assert chance.item() == pytest.approx(float(mpmath.quad(integrand, [-10, 0, 10])), abs=1e-10)
