"""One pass over many tensors, given by their addresses: the update, and the checksums around it.

A checksum is that of `core.checksums`. Each block is summed while it is in the fastest cache.
"""

import numpy as np
from numba import carray
from numpy import float32 as f32

from itgen.sgld.fused.compiling import helper, kernel, pointer, summing, use_widest_vectors

_BLOCK = 2**10


@helper
def _block(address: int, start: int, count: int) -> np.ndarray:
    return carray(pointer(address + 4 * start), count, f32)


@helper
def _checksum(address: int, start: int, count: int) -> int:
    words, total = carray(pointer(address + 4 * start), count // 2, np.int64), 0
    for k in range(len(words)):
        total += words[k]
    for byte in carray(pointer(address + 4 * (start + count - 1)), 4 * (count % 2), np.uint8):
        total += np.int64(byte)  # type: ignore[assignment]
    return total


@summing
def _square(values: np.ndarray) -> f32:
    total = f32(0)
    for k in range(len(values)):
        total += values[k] * values[k]
    return total


@kernel
def survey(places: np.ndarray, checksums: np.ndarray, squares: np.ndarray) -> None:
    """Add to each tensor's checksum and squared norm. A place is its address and size."""
    use_widest_vectors()
    for number, (address, size) in enumerate(places):
        for start in range(0, size, _BLOCK):
            count = min(_BLOCK, size - start)
            checksums[number] += _checksum(address, start, count)
            squares[number] += _square(_block(address, start, count))


@kernel
def update(places: np.ndarray, rates: np.ndarray, share: f32, checksums: np.ndarray) -> None:
    """The step of `sgld.update`, with the weights' checksums before and after it as two rows.

    A place has the size and the addresses of weight, gradient, ξ, velocity and average, where 0
    stands for none. Its rates are the factors of the first four. The average moves by `share`.
    """
    use_widest_vectors()
    for number, (size, weight, gradient, noise, velocity, average) in enumerate(places):
        decay, rate, std, momentum = rates[number]
        for start in range(0, size, _BLOCK):
            count = min(_BLOCK, size - start)
            checksums[0, number] += _checksum(weight, start, count)
            w, g, z = (
                _block(weight, start, count),
                _block(gradient, start, count),
                _block(noise, start, count),
            )
            if noise and velocity:
                v = _block(velocity, start, count)
                for k in range(count):
                    v[k] = moved = std * z[k] + rate * g[k] + decay * w[k] + momentum * v[k]
                    w[k] += moved
            elif noise:
                for k in range(count):
                    w[k] += std * z[k] + rate * g[k] + decay * w[k]
            if average:
                mean = _block(average, start, count)
                for k in range(count):
                    mean[k] += share * (w[k] - mean[k])
            checksums[1, number] += _checksum(weight, start, count)
