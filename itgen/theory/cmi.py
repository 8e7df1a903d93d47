"""Estimates of the information that a pair of a supersample holds about its coin.

A supersample has n pairs, and a fair coin chooses each pair's training member. Arrays here are
shaped (runs, pairs) or (runs, pairs, 2). The last axis is the pair's slot in the supersample, never
(used, unused), which would hide the coin. Every estimate is a plug-in one, biased upward near 0.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import xlogy

from itgen.errors import InputError, check_number
from itgen.theory.kl import kl_inverse

# The pairs of 0-1 losses (0,0), (0,1), (1,0) and (1,1), grouped by their difference.
_BY_DIFFERENCE = np.array([[1, 0, 0, 1], [0, 1, 0, 0], [0, 0, 1, 0]])


def _unnormalized_entropy(ones: ArrayLike, total: ArrayLike) -> NDArray[np.float64]:
    """total·H(ones/total), in nats."""
    zeros = np.subtract(total, ones)
    return xlogy(total, total) - xlogy(ones, ones) - xlogy(zeros, zeros)


def joint_values(slots: ArrayLike) -> NDArray[np.int64]:
    """One whole number for each ordered pair of the non-negative whole numbers in the last axis."""
    values = np.asarray(slots, dtype=np.int64)
    return values[..., 0] * (values.max() + 1) + values[..., 1]


def pair_information(values: ArrayLike, coins: ArrayLike) -> NDArray[np.float64]:
    """For each pair, the information between its coin and its value over the runs, in nats.

        I_i = H(U_i) − H(U_i | value_i), of the observed frequencies

    Args:
        values: whole numbers shaped (runs, pairs), from runs on one supersample.
        coins: 0 or 1, shaped alike; leading axes hold further sets of coins, and are kept.
    """
    outcomes, flips = np.asarray(values, dtype=np.int64), np.asarray(coins)
    if outcomes.ndim != 2 or flips.shape[-2:] != outcomes.shape:
        raise InputError(
            f"values and coins must be shaped (runs, pairs); got {outcomes.shape} and {flips.shape}"
        )
    runs, pairs = outcomes.shape
    keys = (outcomes - outcomes.min()) * pairs + np.arange(pairs)
    cells, cell_of, sizes = np.unique(keys.ravel(), return_inverse=True, return_counts=True)
    information = np.empty((*flips.shape[:-2], pairs))
    for index in np.ndindex(flips.shape[:-2]):
        heads = np.bincount(cell_of, weights=flips[index].ravel())
        left = np.bincount(cells % pairs, weights=_unnormalized_entropy(heads, sizes))
        information[index] = (_unnormalized_entropy(flips[index].sum(0), runs) - left) / runs
    # Rounding leaves about 1e-16 of either sign, whose root would show.
    return np.where(information > 1e-14, information, 0.0)


def loss_counts(losses: ArrayLike, coins: ArrayLike) -> NDArray[np.int64]:
    """How often each pair of 0-1 losses met each coin, over all runs and pairs; shaped (4, 2).

    Tables of several supersamples may be added. No such pooling holds for predicted labels.
    """
    wrong = np.asarray(losses, dtype=np.int64)
    cells = 4 * wrong[..., 0] + 2 * wrong[..., 1] + np.asarray(coins)
    return np.bincount(cells.ravel(), minlength=8).reshape(4, 2)


def difference_counts(counts: ArrayLike) -> NDArray[np.float64]:
    """A table of `loss_counts`, for the difference of the two losses."""
    return _BY_DIFFERENCE @ np.asarray(counts, dtype=np.float64)


def table_information(counts: ArrayLike) -> float:
    """The information between value and coin in a table of counts shaped (values, 2)."""
    table = np.asarray(counts, dtype=np.float64)
    left = _unnormalized_entropy(table[:, 1], table.sum(1)).sum()
    return max(0.0, float(_unnormalized_entropy(table[:, 1].sum(), table.sum()) - left)) / float(
        table.sum()
    )


def root_gap(information: ArrayLike) -> NDArray[np.float64]:
    """|expected gap| ≤ mean_i √(2·I_i), over the last axis, for a loss in [0, 1].

    I_i may look at the two predictions (Harutyunyan et al., 2021), the two losses (Hellström and
    Durisi, 2022) or their difference (Wang and Mao, 2023).
    """
    return np.sqrt(2 * np.atleast_1d(information)).mean(-1)


def kl_gap(train_error: float, information: float) -> float:
    """The largest |L − L̂| with kl(L̂ ‖ (L̂ + L)/2) ≤ I (Hellström and Durisi, 2022).

    L̂ and L are expected errors in [0, 1]. I is the mean over the pairs, and looks at both losses:
    their difference is not enough.
    """
    error = check_number("train_error", train_error, at_least=0, at_most=1)
    # L is never below 0, so the side on which the error has less room is limited by that room.
    above = 2 * (kl_inverse(error, information) - error)
    below = 2 * (kl_inverse(1 - error, information) - (1 - error))
    return max(above, min(below, error))


def permuted_coins(coins: ArrayLike, count: int = 10) -> NDArray[np.int8]:
    """Up to `count` copies of the coins, in each of which every run has another run's coins.

    What an estimate shows with these is its bias floor: the values vary as before, and say nothing.
    """
    flips = np.asarray(coins, dtype=np.int8)
    shifts = range(1, min(count + 1, len(flips)))
    return np.stack([np.roll(flips, shift, axis=0) for shift in shifts])
