"""An unbiased, non-negative estimate of E(L), where the subsets are too many to list.

For subsets of one size, with x_k = 1 for a member, a term's exponent is a·x − (κ²/2)·xᵀOx, where
O is Γ without its diagonal. For any vector p that equals

    (a − κ²·Op)·x + (κ²/2)·pᵀOp − (κ²/2)·(x − p)ᵀO(x − p)

The first part is summed exactly, by elementary symmetric polynomials. The last is small when p is
near the mean of x, and sequential Monte Carlo takes it in, fold by fold. The choice of p, and of
the λ and L at which the particles are drawn, changes the variance but never the mean.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from itgen.theory.subset_terms import RATES, Evidence, Folds, log_choose

_MEAN_FIELD_ROUNDS = 12
# Each size is sampled at its best λ, and also at those that are among the best of all sizes.
_LEADING_PAIRS = 6


def sampled_sizes(count: int) -> np.ndarray:
    """⌊7K/8⌋, and ⌊K/2⌋, ⌊K/4⌋, …, 1. They have equal weight in E."""
    return np.array([7 * count // 8, *(count >> k for k in range(1, count.bit_length()))])


@dataclass(frozen=True)
class _Tilts:
    """Pairs of a size m and a λ, one in each row, and the exponents that are sampled for them."""

    members: np.ndarray
    rates: np.ndarray
    growth: np.ndarray  # −ln(1 − L·(1 − e^−λ)), at the guess of L
    fields: np.ndarray  # a
    means: np.ndarray  # p

    def take(self, rows: np.ndarray) -> "_Tilts":
        return _Tilts(*(column[rows] for column in vars(self).values()))


def sampled_terms(
    folds: Folds, level: float, particles: int, generator: np.random.Generator
) -> Evidence:
    """The estimate, made most precise near the L at which ln E(L) = `level`."""
    count, sizes = len(folds.sizes), sampled_sizes(len(folds.sizes))
    coupling = folds.gram - np.diag(np.diag(folds.gram))
    log_weight = -np.log(len(RATES) * len(sizes))
    tilts, promise = _mean_field(folds, coupling, sizes, level - log_weight)
    best_of_size = promise.reshape(len(sizes), -1).argmax(1) + len(RATES) * np.arange(len(sizes))
    tilts = tilts.take(np.union1d(best_of_size, np.argsort(-promise)[:_LEADING_PAIRS]))
    chosen, logs = _sample(tilts, coupling, particles, generator)

    parts = []
    for row, (members, rate) in enumerate(zip(tilts.members, tilts.rates, strict=True)):
        losses, examples = folds.losses @ chosen[row], folds.sizes @ chosen[row]
        untilted = logs[row] + rate * losses - tilts.growth[row] * examples
        untilted += log_weight - log_choose(count, members)
        # Each λ is served by exactly one row of this size, the nearest.
        own = np.flatnonzero(tilts.members == members)
        nearest = own[np.abs(np.log(RATES[:, None] / tilts.rates[own])).argmin(1)]
        parts.append(Evidence.of_subsets(untilted, losses, examples, RATES[nearest == row]))
    return Evidence.added(parts)


def _mean_field(
    folds: Folds, coupling: np.ndarray, sizes: np.ndarray, level: float
) -> tuple[_Tilts, np.ndarray]:
    """For every size and λ: p as if the folds were independent, and a rough ln of the term."""
    count = len(folds.sizes)
    members, rates = sizes.repeat(len(RATES)), np.tile(RATES, len(sizes))
    kappa, share = (count / (count - members))[:, None], members / count
    own = -rates[:, None] * folds.losses - kappa**2 / 2 * np.diag(folds.gram) - kappa * folds.noise
    means, offset = np.outer(share, np.ones(count)), special.logit(share)[:, None]
    baseline = count * _entropy(share)
    for number in range(_MEAN_FIELD_ROUNDS + 1):
        pull = kappa**2 * (means @ coupling)
        rest = (means * (own - pull / 2) + _entropy(means)).sum(1) - baseline
        examples = means @ folds.sizes
        risks = np.expm1((rest - level) / examples) / np.expm1(-rates)
        risk = np.clip(np.nan_to_num(risks, nan=1.0).min(), 0, 1)
        growth = -np.log1p(risk * np.expm1(-rates))
        fields = own + growth[:, None] * folds.sizes
        if number < _MEAN_FIELD_ROUNDS:
            target, offset = _with_sum(fields - pull, members, offset)
            means += (target - means) * min(0.5, 3 / (number + 3))
    promise = np.nan_to_num(rest + growth * examples, nan=-np.inf)
    return _Tilts(members, rates, growth, fields, means), promise


def _entropy(chances: np.ndarray) -> np.ndarray:
    chances = np.clip(chances, 1e-12, 1 - 1e-12)
    return -chances * np.log(chances) - (1 - chances) * np.log1p(-chances)


def _with_sum(
    fields: np.ndarray, members: np.ndarray, offset: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Chances of the form sigmoid(field + c) that add up to `members` in each row, and c."""
    rows = np.arange(len(fields))
    ordered = np.sort(fields, axis=1)
    fields = fields - (ordered[rows, -members] + ordered[rows, -members - 1])[:, None] / 2
    for _ in range(3):
        chances = (1 + np.tanh((fields + offset) / 2)) / 2
        slope = (chances * (1 - chances)).sum(1) + 1e-3
        offset = offset + np.clip((members - chances.sum(1)) / slope, -3, 3)[:, None]
    return chances * (members / chances.sum(1))[:, None], offset


def _sample(
    tilts: _Tilts, coupling: np.ndarray, particles: int, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Subsets as x, shaped (rows, folds, particles), and the logarithms of their weights.

    For any f, Σ weight·f(x) is unbiased for the sum of exp(exponent)·f(x) over a row's subsets.
    """
    rows, count = tilts.fields.shape
    strength, means = (count / (count - tilts.members))[:, None] ** 2, tilts.means
    pull = strength * (means @ coupling)
    linear = tilts.fields - pull
    # tails[k, row, j + 1]: ln of the sum of exp(linear·x) over the ways to take j folds from k on.
    tails = np.full((count + 1, rows, tilts.members.max() + 2), -np.inf)
    tails[count, :, 1] = 0
    for k in reversed(range(count)):
        tails[k, :, 1:] = np.logaddexp(
            tails[k + 1, :, 1:], linear[:, k, None] + tails[k + 1, :, :-1]
        )

    row = np.arange(rows)[:, None]
    left = np.repeat(tilts.members[:, None] + 1, particles, axis=1)
    logs = tails[0][row, left] + (means * pull).sum(1, keepdims=True) / 2 - np.log(particles)
    deviations = np.zeros((rows, count, particles))
    for k in range(count):
        field, mean = strength * (coupling[k, :k] @ deviations[:, :k]), means[:, k, None]
        skip = tails[k + 1][row, left] + mean * field
        take = tails[k + 1][row, left - 1] + linear[:, k, None] - (1 - mean) * field
        either = np.logaddexp(skip, take)
        logs += either - tails[k][row, left]
        taken = generator.random(left.shape) < np.exp(take - either)
        left -= taken
        deviations[:, k] = taken - mean

        tops = logs.max(1)
        weights = np.exp(logs - tops[:, None])
        for thin in np.flatnonzero(weights.sum(1) ** 2 < (weights**2).sum(1) * particles / 2):
            # Systematic resampling: each particle's mean number of copies is as its weight.
            edges = weights[thin].cumsum()
            marks = (generator.random() + np.arange(particles)) / particles * edges[-1]
            kept = np.searchsorted(edges[:-1], marks, side="right")
            left[thin] = left[thin, kept]
            deviations[thin, : k + 1] = deviations[thin, : k + 1].take(kept, axis=1)
            logs[thin] = tops[thin] + np.log(edges[-1] / particles)
    return (deviations + means[:, :, None]).round(), logs
