"""Fixed maps of images shaped (rows, channels, height, width). Each image is treated on its own."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

# The deviations of a wavelet's envelope, along and across the wave, in radians of the wave.
_ALONG = 1.9
_ACROSS = 1.25 * _ALONG

# The deviations that alignment aims at, where an image spans -1 to 1.
_HEIGHT_SPREAD, _WIDTH_SPREAD = 0.42, 0.3


def signed_power(values: Tensor, power: float) -> Tensor:
    return values.abs().pow(power).copysign(values)


def resize(images: Tensor, side: int) -> Tensor:
    if images.shape[2:] == (side, side):
        return images
    return F.interpolate(images, (side, side), mode="bilinear", antialias=True)


def align(images: Tensor) -> Tensor:
    """Move each image's centre of mass to the middle, remove its slant, and even out its size.

    The height gets a fixed spread. The width goes only halfway to one, on a log scale, so that a
    thin stroke stays thin. This suits a single bright figure on a dark ground.
    """
    mass = images.abs().sum(1)
    mass = mass / mass.sum((1, 2), keepdim=True).clamp(min=1e-12)
    ys, xs = (2 * _cell_centres(size).to(images) - 1 for size in images.shape[2:])
    by_row, by_column = mass.sum(2), mass.sum(1)
    y, x = by_row @ ys, by_column @ xs
    # The floor keeps a blank image, a point or a line from being stretched without limit.
    y_variance = by_row @ ys**2 - y**2 + 1e-3
    x_variance = by_column @ xs**2 - x**2 + 1e-3
    covariance = mass @ xs @ ys - x * y
    slant = covariance / y_variance
    y_zoom = y_variance.sqrt() / _HEIGHT_SPREAD
    x_zoom = ((x_variance - slant * covariance).sqrt() / _WIDTH_SPREAD).sqrt()
    sources = torch.stack([x_zoom, slant * y_zoom, x, torch.zeros_like(x), y_zoom, y], dim=1)
    grid = F.affine_grid(sources.view(-1, 2, 3), list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, align_corners=False)


def scatter(images: Tensor, *, angles: int, scales: int, frequency: float, grid: int) -> Tensor:
    """A second-order scattering transform, after Bruna and Mallat (2013).

    With ψ the Morlet wavelets, the channels are x, each |x * ψ|, and each ||x * ψ| * ψ'| whose ψ'
    is coarser than its ψ, in that order. Each is averaged to `grid` by `grid` values, of which the
    signed square root is returned. The finest wavelets have `frequency` cycles a pixel; a coarser
    one is the same filter on a halved image.

    A channel of the input gives 1 + scales·angles + scales·(scales − 1)·angles²/2 channels.
    """
    filters = _morlet_filters(angles, 2 * math.pi * frequency).to(images)
    zeroth, first, second = [_pool(images, grid)], [], []
    finer: list[Tensor] = []
    for scale in range(scales):
        if scale:
            images, *finer = (F.avg_pool2d(x, 2, ceil_mode=True) for x in (images, *finer))
        second += [_pool(_moduli(x, filters), grid) for x in finer]
        finer.append(_moduli(images, filters))
        first.append(_pool(finer[-1], grid))
    return signed_power(torch.cat(zeroth + first + second, dim=1), 0.5)


def _morlet_filters(angles: int, radians_per_pixel: float) -> Tensor:
    """The real parts of all angles, then the imaginary parts. Each sums to zero."""
    angle = torch.arange(angles, dtype=torch.float64)[:, None, None] * math.pi / angles
    radius = math.ceil(3 * _ALONG / radians_per_pixel)
    offsets = radians_per_pixel * torch.arange(-radius, radius + 1, dtype=torch.float64)
    y, x = offsets[:, None], offsets[None, :]
    along, across = x * angle.cos() + y * angle.sin(), y * angle.cos() - x * angle.sin()
    envelope = torch.exp(-((along / _ALONG) ** 2 + (across / _ACROSS) ** 2) / 2)
    envelope /= envelope.sum((1, 2), keepdim=True)
    real, imaginary = envelope * along.cos(), envelope * along.sin()
    real -= envelope * real.sum((1, 2), keepdim=True)
    return torch.cat([real, imaginary])[:, None]


def _moduli(images: Tensor, filters: Tensor) -> Tensor:
    rows, _, height, width = images.shape
    responses = F.conv2d(images.reshape(-1, 1, height, width), filters, padding="same")
    real, imaginary = responses.square().chunk(2, dim=1)
    return (real + imaginary).sqrt().reshape(rows, -1, height, width)


def _pool(images: Tensor, grid: int) -> Tensor:
    """Gaussian averages around the centres of a grid's cells, half a cell in deviation."""
    vertical, horizontal = (
        (-2 * (grid * (_cell_centres(grid)[:, None] - _cell_centres(size))) ** 2).softmax(1)
        for size in images.shape[2:]
    )
    weights = torch.kron(vertical, horizontal)
    # Products with weights this small are subnormal, which slows a CPU many times over.
    weights = weights.where(weights > 1e-12, 0).to(images)
    return (images.flatten(2) @ weights.T).unflatten(2, (grid, grid))


def _cell_centres(cells: int) -> Tensor:
    return (torch.arange(cells, dtype=torch.float32) + 0.5) / cells
