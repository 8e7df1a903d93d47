import io

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA

from itgen.errors import InputError
from itgen.models import Features, FeaturesConfig, fit_features
from itgen.models import features as features_module

EVERY_STAGE = FeaturesConfig(power=0.5, align=True, kind="wavelets", standardize=True, whiten=6)
CONFIGS = [FeaturesConfig(), FeaturesConfig(kind="wavelets"), EVERY_STAGE]


def rows(*shape, seed=0):
    return np.random.default_rng(seed).random(shape, dtype=np.float32)


def test_the_default_centres_on_the_reserved_rows_and_scales_to_unit_norm():
    reserved, inputs = rows(20, 2, 3, 4), rows(7, 2, 3, 4, seed=1)
    centred = inputs - reserved.mean(0)
    expected = centred / np.sqrt((centred**2).sum((1, 2, 3), keepdims=True))
    actual = fit_features(FeaturesConfig(), reserved).transform(inputs)
    assert actual.dtype == torch.float32
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_unit_norm_copes_with_zero_tiny_and_huge_rows():
    inputs = np.pad(np.float32([[0, 0], [3e-30, 4e-30], [3e30, -4e30]]), [(0, 0), (0, 7)])
    actual = fit_features(FeaturesConfig(center=False), inputs[:0]).transform(inputs)
    np.testing.assert_allclose(actual[:, :2], [[0, 0], [0.6, 0.8], [0.6, -0.8]], atol=1e-6)


def test_a_row_of_few_features_keeps_what_its_length_says():
    inputs = np.float32([[0, 0], [2, 2], [3e30, -4e30]])
    actual = fit_features(FeaturesConfig(center=False), inputs[:0]).transform(inputs)
    np.testing.assert_allclose(actual, [[0, 0], [2 / 3, 2 / 3], [0.6, -0.8]], atol=1e-6)


def test_the_power_keeps_signs():
    features = fit_features(FeaturesConfig(power=0.5, center=False, unit_norm=False), rows(0, 3))
    assert features.transform(np.array([[-4, 0, 9]])).tolist() == [[-2, 0, 3]]


@pytest.mark.parametrize(("shape", "axes"), [((5, 30), 1), ((5, 3, 6, 6), (2, 3))])
def test_standardizing_acts_within_a_row_and_a_channel(shape, axes):
    inputs = rows(*shape)
    config = FeaturesConfig(standardize=True, center=False, unit_norm=False)
    expected = (inputs - inputs.mean(axes, keepdims=True)) / inputs.std(axes, keepdims=True)
    np.testing.assert_allclose(fit_features(config, inputs).transform(inputs), expected, atol=1e-3)


@pytest.mark.parametrize("damping", [0.0, 0.5])
@pytest.mark.parametrize(("count", "width"), [(60, 12), (12, 60)])
def test_whitening_agrees_with_principal_components(count, width, damping):
    reserved, inputs = rows(count, width), rows(9, width, seed=1)
    pca = PCA(5, svd_solver="full").fit(reserved.astype(float))
    variances = pca.explained_variance_ * (count - 1) / count
    expected = pca.transform(inputs) / np.sqrt(variances + damping * variances.mean())
    config = FeaturesConfig(whiten=5, damping=damping, unit_norm=False)
    np.testing.assert_allclose(
        fit_features(config, reserved).transform(inputs), expected, atol=1e-4
    )


def test_whitening_drops_an_axis_that_never_varied():
    reserved = rows(30, 3) * np.float32([1, 1, 0])
    config = FeaturesConfig(whiten=3, damping=0.0, unit_norm=False)
    outputs = fit_features(config, reserved).transform(rows(4, 3))
    assert outputs[:, :2].all() and not outputs[:, 2].any()


@pytest.mark.slow
@pytest.mark.parametrize("config", CONFIGS)
def test_a_row_has_the_same_features_in_any_company(config, monkeypatch):
    monkeypatch.setattr(features_module, "_BLOCK_VALUES", 3000)
    monkeypatch.setattr(features_module, "_PIECE_VALUES", 200)
    features, inputs = fit_features(config, rows(20, 1, 8, 8)), rows(53, 1, 8, 8, seed=1)
    inputs[3] *= 1e6
    kept = inputs.copy()
    alone = torch.cat([features(torch.tensor(row[None])) for row in inputs])
    assert alone.shape == (53, *features.output_shape)
    assert torch.allclose(features.transform(inputs), alone, atol=1e-4)
    assert np.array_equal(inputs, kept)
    assert not list(features.parameters())


@pytest.mark.parametrize("config", CONFIGS)
def test_no_rows_give_no_features(config):
    features = fit_features(config, rows(20, 1, 8, 8))
    assert features.transform(rows(0, 1, 8, 8)).shape == (0, *features.output_shape)
    assert features(torch.zeros(0, 1, 8, 8)).shape == (0, *features.output_shape)


@pytest.mark.parametrize("config", [*CONFIGS, FeaturesConfig(power=np.float64(2), center=False)])
def test_the_state_survives_a_weights_only_load(config):
    features, inputs = fit_features(config, rows(20, 1, 8, 8)), rows(5, 1, 8, 8, seed=1)
    file = io.BytesIO()
    torch.save(features.to_state(), file)
    loaded = Features.from_state(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert torch.equal(loaded.transform(inputs), features.transform(inputs))


def test_a_state_of_another_format_is_refused():
    state = fit_features(FeaturesConfig(), rows(5, 3)).to_state()
    with pytest.raises(InputError, match="format 99"):
        Features.from_state(state | {"format": 99})
    with pytest.raises(InputError, match="newer itgen"):
        Features.from_state(state | {"config": {"new_stage": True}})


@pytest.mark.parametrize(
    ("options", "reserved", "message"),
    [
        ({}, rows(0, 4), "features.center .* raise data.reserved"),
        ({"center": False, "whiten": 2}, rows(0, 4), "features.whiten .* raise data.reserved"),
        ({"whiten": 5}, rows(9, 4), "only 4 features"),
        ({"whiten": 3}, rows(3, 4), "more than the 3 reserved rows"),
        ({"whiten": 2}, np.ones((9, 4)), "no variation"),
        ({"kind": "wavelets"}, rows(9, 4), "features.kind needs images"),
        ({"align": True}, rows(9, 4), "features.align needs images"),
        ({}, rows(9), "must be shaped"),
        ({}, np.array([[1, 2], [3, np.nan]]), "row 1 .* not finite"),
    ],
)
def test_what_cannot_be_fitted_is_refused(options, reserved, message):
    with pytest.raises(InputError, match=message):
        fit_features(FeaturesConfig(**options), reserved)


def test_rows_of_another_shape_are_refused_and_not_broadcast():
    with pytest.raises(InputError, match=r"shaped \(4,\); got rows shaped \(1,\)"):
        fit_features(FeaturesConfig(), rows(9, 4)).transform(rows(2, 1))
