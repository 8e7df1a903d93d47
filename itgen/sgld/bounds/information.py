"""Bounds on I(S;W), step by step, from the ledger. NaN marks a bound whose conditions fail."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from itgen.sgld.audit.ledger import Ledger, Setup
from itgen.theory.subsampling import subsampled_kl

NAMES = (
    "pensia",
    "gradient_norm",
    "per_example",
    "individual",
    "incoherence",
    "subsampled",
    "subsampled_measured",
    "folds",
)
# A gradient that was clipped to ρ in float32 may measure a hair above it.
_DECLARED_TOLERANCE = 1 + 1e-5

Columns = Mapping[str, np.ndarray]


def increments(
    rows: Columns, setup: Setup | None, voided: Mapping[str, tuple[int, str]]
) -> dict[str, np.ndarray]:
    """What each step in `rows` adds to each bound on the information, in nats."""

    def covered(scope: str) -> np.ndarray:
        return np.where(rows["step"] < voided.get(scope, (np.inf,))[0], 1.0, np.nan)

    # A step without noise has an infinite precision; it is voided, whatever comes out here.
    with np.errstate(invalid="ignore", over="ignore"):
        terms = dict.fromkeys(NAMES, np.full(len(rows["step"]), np.nan))
        squared_bound = np.fmin(rows["enforced_bound"] ** 2, _squared_declared_bound(rows, setup))
        if setup is not None:
            batches = covered("batches")
            terms |= {name: x * batches for name, x in _batch_increments(rows, setup).items()}
            if setup.clip_norm is not None:
                clipped = setup.clip_norm**2 * _second_moment_factor(setup)
                squared_bound = np.fmin(squared_bound, clipped * batches)
        d = rows["parameters"]
        terms["pensia"] = d / 2 * np.log1p(rows["precision"] * squared_bound / d)
        terms["gradient_norm"] = rows["weighted_gradient"] / 2
        everything = covered("all")
        return {name: terms[name] * everything for name in NAMES}


def _second_moment_factor(setup: Setup | None) -> float:
    """E|batch|²/b², where a batch may be larger than b."""
    if setup is None or setup.sampling != "poisson":
        return 1.0
    return 1 + (1 - setup.batch_size / setup.n) / setup.batch_size


def _squared_declared_bound(rows: Columns, setup: Setup | None) -> np.ndarray:
    limit = rows["declared_bound"] * _DECLARED_TOLERANCE
    if setup is not None:
        limit = limit * np.fmax(1, rows["batch_size"] / setup.batch_size)
    squared = rows["declared_bound"] ** 2 * _second_moment_factor(setup)
    return np.where(rows["gradient_norm"] > limit, np.nan, squared)


def _batch_increments(rows: Columns, setup: Setup) -> dict[str, np.ndarray]:
    n, b, folds = setup.n, setup.batch_size, setup.folds
    independent_draws = setup.sampling in ("poisson", "full")
    spread = np.maximum(rows["weighted_examples"] - rows["weighted_gradient"] / n, 0)
    terms = {
        "incoherence": (n / (n - 1)) ** 2 * spread / 2,
        "folds": (folds / (folds - 1)) ** 2 * rows["weighted_scatter"] / 2,
    }
    if independent_draws:
        terms["subsampled_measured"] = rows["subsampled_sum"] * n / b
    if setup.clip_norm is not None:
        squared_shift = rows["precision"] * (setup.clip_norm / b) ** 2
        expected_size = b if setup.sampling == "poisson" else rows["batch_size"]
        terms["per_example"] = squared_shift * expected_size / 2
        terms["individual"] = squared_shift * rows["batch_size"] / 2
        if independent_draws:
            shifts = np.sqrt(squared_shift)
            terms["subsampled"] = n * np.array([subsampled_kl(b / n, mu) for mu in shifts])
    return terms


def unit_gaps(rows: Columns, totals: Columns, setup: Setup | None, n: int) -> dict[str, np.ndarray]:
    """Each bound on the expected gap, for a sub-Gaussian constant of 1."""
    gaps = {name: np.sqrt(2 * total / n) for name, total in totals.items()}
    if setup is not None and setup.clip_norm is not None:
        # mean_i √(2·I_i), with I_i = exposure_i·ρ²/(2b²)
        direct = rows["exposure_roots"] * setup.clip_norm / (setup.batch_size * n)
        gaps["individual"] = np.where(np.isnan(totals["individual"]), np.nan, direct)
    return gaps


@dataclass(frozen=True)
class Stretch:
    """Consecutive steps: their ledger rows, and each bound's increments and running totals."""

    rows: Columns
    increments: Columns
    totals: Columns


class Tally:
    """Running totals over a ledger that grows, at a cost that does not grow with it."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        # One value, so that Ctrl-C cannot leave the steps ahead of their totals.
        self._carry = (0, dict.fromkeys(NAMES, 0.0))

    @property
    def steps(self) -> int:
        return self._carry[0]

    @property
    def totals(self) -> dict[str, float]:
        return self._carry[1]

    def advance(self) -> Stretch:
        """The steps since the last call."""
        rows = self.ledger.columns(self.steps)
        terms = increments(rows, self.ledger.setup, self.ledger.voided)
        # Summing on from the carry gives the same bits however the steps are grouped.
        sums = {name: np.cumsum(np.append(self.totals[name], terms[name])) for name in NAMES}
        self._carry = (self.ledger.steps, {name: float(total[-1]) for name, total in sums.items()})
        return Stretch(rows, terms, {name: total[1:] for name, total in sums.items()})
