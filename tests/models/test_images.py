import numpy as np
import pytest
import torch
from scipy.signal import convolve2d

from itgen.models.images import align, scatter


def morlet(angle, frequency, radius):
    y, x = np.mgrid[-radius : radius + 1, -radius : radius + 1]
    turned = (x + 1j * y) * np.exp(-1j * angle)
    width = 1.9 / (2 * np.pi * frequency)
    envelope = np.exp(-(turned.real**2 + (turned.imag / 1.25) ** 2) / (2 * width**2))
    wave = np.exp(2j * np.pi * frequency * turned.real)
    return envelope * (wave - np.average(wave, weights=envelope)) / envelope.sum()


def halved(image):
    return image.reshape(len(image) // 2, 2, -1, 2).mean((1, 3))


def pooled(image, grid):
    y, x = np.meshgrid(*((np.arange(n) + 0.5) / n * grid for n in image.shape), indexing="ij")
    bumps = [
        np.exp(-((y - i - 0.5) ** 2 + (x - j - 0.5) ** 2) / (2 * 0.5**2))
        for i, j in np.ndindex(grid, grid)
    ]
    return np.reshape([np.average(image, weights=bump) for bump in bumps], (grid, grid))


@pytest.mark.parametrize(("frequency", "radius"), [(0.25, 4), (0.375, 3)])
def test_scattering_agrees_with_complex_convolutions(frequency, radius):
    def moduli(x):
        wavelets = [morlet(k * np.pi / 3, frequency, radius) for k in range(3)]
        return [abs(convolve2d(x, wavelet, mode="same")) for wavelet in wavelets]

    image = np.random.default_rng(0).random((12, 20))
    fine, middle, coarse = moduli(image), moduli(halved(image)), moduli(halved(halved(image)))
    parents = [halved(x) for x in [*fine, *map(halved, fine), *middle]]
    channels = [image, *fine, *middle, *coarse, *(y for x in parents for y in moduli(x))]
    expected = np.sqrt([pooled(channel, 4) for channel in channels])
    actual = scatter(
        torch.tensor(image)[None, None], angles=3, scales=3, frequency=frequency, grid=4
    )
    np.testing.assert_allclose(actual[0], expected, rtol=1e-5)


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 5, 9), (2, 28, 28)])
def test_scattering_takes_any_image(shape):
    features = scatter(-torch.ones(2, *shape), angles=4, scales=3, frequency=0.25, grid=9)
    assert features.shape == (2, shape[0] * (1 + 12 + 48), 9, 9)
    assert features.isfinite().all()
    assert torch.allclose(features[:, 0], torch.tensor(-1.0))


def test_alignment_gives_a_slanted_blob_the_promised_moments():
    y, x = np.meshgrid(np.linspace(-1, 1, 129)[1::2], np.linspace(-1, 1, 193)[1::2], indexing="ij")
    blob = np.exp(-(((y - 0.2) / 0.2) ** 2 + ((x + 0.1 - 0.5 * (y - 0.2)) / 0.075) ** 2) / 2)
    blob *= abs(y - 0.2) < 0.4  # cut off, so that the aligned blob fits in the frame
    mass = align(torch.tensor(blob)[None, None])[0, 0].numpy().ravel()
    points = np.stack([y.ravel(), x.ravel()])
    covariance = np.cov(points, aweights=mass)
    np.testing.assert_allclose(np.average(points, axis=1, weights=mass), 0, atol=0.005)
    np.testing.assert_allclose(np.sqrt(np.diag(covariance)), [0.42, 0.15], rtol=0.05)
    assert abs(covariance[0, 1]) < 0.005


def test_alignment_survives_a_blank_image_a_point_and_a_line():
    images = torch.zeros(3, 1, 8, 8)
    images[1, 0, 0, 7] = 1
    images[2, 0] = torch.eye(8)
    aligned = align(images)
    assert aligned.isfinite().all()
    assert aligned.flatten(1).any(1).tolist() == [False, True, True]
