"""The terms of the sum E(L) over subsets of folds, and their exact enumeration."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy import special

# The values of λ.
RATES = 2.0 ** (np.arange(-16, 7) / 2)


@dataclass(frozen=True)
class Folds:
    """Γ, r, and each fold's sum of losses and number of examples."""

    gram: np.ndarray
    noise: np.ndarray
    losses: np.ndarray
    sizes: np.ndarray


@dataclass(frozen=True)
class Evidence:
    """E(L) = Σ exp(logs − sizes·ln(1 − L·(1 − e^−rates))), over flat arrays."""

    logs: np.ndarray
    sizes: np.ndarray
    rates: np.ndarray

    @classmethod
    def of_subsets(
        cls, logs: np.ndarray, losses: np.ndarray, sizes: np.ndarray, rates: np.ndarray
    ) -> "Evidence":
        """From each subset's ln π − ℓ_J, e_J and n_J. Subsets of equal n_J share one term."""
        order = np.argsort(sizes, kind="stable")
        logs, losses = logs[order], losses[order]
        distinct, starts, counts = np.unique(sizes[order], return_index=True, return_counts=True)
        sums = []
        for rate in rates:
            exponents = logs - rate * losses
            tops = np.maximum.reduceat(exponents, starts)
            # Terms that are too small to matter would take the slow path of exp.
            gaps = exponents - np.repeat(tops, counts)
            shares = np.exp(gaps, out=np.zeros(len(gaps)), where=gaps > -60)
            sums.append(tops + np.log(np.add.reduceat(shares, starts)))
        return cls(np.concatenate(sums), np.tile(distinct, len(rates)), rates.repeat(len(distinct)))

    @classmethod
    def added(cls, parts: Iterable["Evidence"]) -> "Evidence":
        columns = zip(*((part.logs, part.sizes, part.rates) for part in parts), strict=True)
        return cls(*map(np.concatenate, columns))


def log_choose(count: int, chosen: np.ndarray) -> np.ndarray:
    return -np.log1p(count) - special.betaln(chosen + 1, count - chosen + 1)


def _subset_sums(values: np.ndarray) -> np.ndarray:
    """At index J, read as bits, the sum of the values in J."""
    sums = np.zeros(1)
    for value in values:
        sums = np.concatenate([sums, sums + value])
    return sums


def enumerated_terms(folds: Folds) -> Evidence:
    """Every subset but the empty and the full one, with π ∝ 1/(m·C(K, m))."""
    count, quadratic = len(folds.sizes), np.zeros(1)
    for k, row in enumerate(folds.gram):
        quadratic = np.concatenate([quadratic, quadratic + row[k] + 2 * _subset_sums(row[:k])])
    members, noise, losses, sizes = (
        _subset_sums(x)[1:-1] for x in (np.ones(count), folds.noise, folds.losses, folds.sizes)
    )
    m = np.arange(1, count)
    log_weights = -np.log(len(RATES) * m * (1 / m).sum()) - log_choose(count, m)
    kappa = count / (count - members)
    log_ratios = kappa**2 / 2 * quadratic[1:-1] + kappa * noise
    logs = log_weights[members.astype(int) - 1] - log_ratios
    return Evidence.of_subsets(logs, losses, sizes, RATES)
