"""The noise of `noise.py`: the same random words and the same transform, equal up to rounding."""

import math

import numpy as np
from numpy import float32 as f32
from numpy import int32 as i32
from numpy import uint64 as u64

from itgen.sgld.fused.compiling import helper, kernel, use_widest_vectors

_ROOT_OF_HALF = int(f32(math.sqrt(0.5)).view(i32))
# Taylor series, the highest power first. What they leave out is below float32's rounding.
_ATANH = tuple(f32(-4 / n) for n in (9, 7, 5, 3, 1))
_SINE = tuple(f32((-1) ** (n // 2) / math.factorial(n)) for n in (9, 7, 5, 3, 1))
_COSINE = tuple(f32((-1) ** (n // 2) / math.factorial(n)) for n in (8, 6, 4, 2, 0))


@helper
def _polynomial(c: tuple[f32, ...], x: f32) -> f32:
    return (((c[0] * x + c[1]) * x + c[2]) * x + c[3]) * x + c[4]


@helper
def _radius(word: i32) -> f32:
    """√(−2·ln u) for u = m·2^e in (0, 1], through ln m = 2·atanh((m − 1)/(m + 1))."""
    bits = f32((abs(f32(word)) + f32(0.5)) * f32(2.0**-31)).view(i32)
    exponent = i32(i32(bits - _ROOT_OF_HALF) >> 23)
    mantissa = i32(bits - (exponent << 23)).view(f32)
    ratio = (mantissa - f32(1)) / (mantissa + f32(1))
    whole = f32(exponent) * f32(-2 * math.log(2))
    return np.sqrt(ratio * _polynomial(_ATANH, ratio * ratio) + whole)


@helper
def _direction(word: i32) -> tuple[f32, f32]:
    """The cosine and sine of π·word/2^31, from the nearest quarter turn."""
    turns = i32(i32(word + 2**29) >> 30)
    angle = f32(i32(word - (turns << 30))) * f32(math.pi * 2.0**-31)
    cosine, sine = _polynomial(_COSINE, angle * angle), angle * _polynomial(_SINE, angle * angle)
    x, y = (-sine, cosine) if turns & 1 else (cosine, sine)
    return (-x, -y) if turns & 2 else (x, y)


@kernel
def fill(out: np.ndarray, std: f32, state: np.ndarray, words: np.ndarray) -> None:
    """Draw N(0, std²) from SFC64 in that `state`. `words` is room for one block."""
    use_widest_vectors()
    a, b, c, counter = state[0], state[1], state[2], state[3]
    halves = words.view(i32)
    for start in range(0, len(out), len(halves)):
        block = out[start : start + len(halves)]
        pairs = (len(block) + 1) // 2
        for k in range(pairs):
            words[k] = word = a + b + counter
            a, b, c = b ^ (b >> u64(11)), c + (c << u64(3)), (c << u64(24) | c >> u64(40)) + word
            counter += u64(1)
        angles, sines = halves[pairs:], block[pairs:]
        for k in range(len(sines)):
            radius, (cosine, sine) = _radius(halves[k]) * std, _direction(angles[k])
            block[k], sines[k] = cosine * radius, sine * radius
        if len(sines) < pairs:
            last = pairs - 1
            block[last] = _direction(angles[last])[0] * (_radius(halves[last]) * std)
