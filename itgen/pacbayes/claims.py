"""Recall and precision of a classifier that is drawn from the posterior, afresh for each row.

Given their labels, the rows of one class are i.i.d. draws from that class, so Seeger's bound on
them alone gives the recall. The rows that are predicted as a class depend on the posterior, so
precision is a ratio of two means over all rows, each bounded with half of the claim's δ:

    precision = hits / (hits + false alarms)
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from itgen.core.claims import RECALL, ClassClaim, check_claims, spelled_out
from itgen.errors import InputError
from itgen.pacbayes.posteriors.base import Embedded, Errors, Posterior
from itgen.theory.bound import ClaimBound

NO_GROUP_PRECISION = "PAC-Bayes cannot certify precision for groups"

# From the errors of a pass and a share of the claim's δ, a bound on their true mean.
UpperBound = Callable[[Errors, float], float]


def class_claims(claims: Any, model: Posterior, *, grouped: bool) -> tuple[ClassClaim, ...]:
    listed = spelled_out(check_claims(claims, 0), [str(label) for label in model.classes])
    own = tuple(claim for claim in listed if isinstance(claim, ClassClaim))
    if len(own) < len(listed):
        raise InputError(
            "PAC-Bayes certifies recall and precision, but no itgen.Claim of your own: use an "
            "Accountant, or itgen.certify_held_out"
        )
    if grouped and any(claim.kind != RECALL for claim in own):
        raise InputError(f"{NO_GROUP_PRECISION}; ask for recall alone, or use an Accountant")
    return own


@dataclass(frozen=True)
class ClassErrors:
    """The passes that claims need, with frozen weights and the draws of the stream `key`."""

    model: Posterior
    rows: Embedded
    draws: int | None
    key: tuple[Any, ...]

    def measured(self, claims: Sequence[ClassClaim]) -> dict[str, float | None]:
        """Each claim's figure on these rows."""
        return {claim.name: self.bound(claim, _as_measured, 0).train for claim in claims}

    def bound(self, claim: ClassClaim, upper: UpperBound, delta: float) -> ClaimBound:
        members = (self.rows.targets == claim.position).cpu().numpy()
        misses = self._errors(claim, members, "members")
        if claim.kind == RECALL:
            if misses is None:
                return ClaimBound(at_least=0.0, n=0, delta=delta, vacuous=True)
            least, seen, count = 1 - upper(misses, 1), 1 - misses.gibbs, misses.n
        else:
            least, seen, count = self._precision(claim, members, misses, upper)
        return ClaimBound(at_least=least, train=seen, n=count, delta=delta, vacuous=least <= 0)

    def _precision(
        self, claim: ClassClaim, members: np.ndarray, misses: Errors | None, upper: UpperBound
    ) -> tuple[float, Any, int]:
        # Without a bias, a row of zeros counts as missing every class. Here it is a false alarm.
        blank = ~members & self.model.undecided(self.rows.features)
        others, n = self._errors(claim, ~members & ~blank, "others"), len(members)
        hits = 0.0 if misses is None else misses.n * (1 - misses.gibbs)
        alarms = int(blank.sum()) + (0.0 if others is None else others.n * (1 - others.gibbs))
        least = 0.0
        if misses is not None:
            fewest_hits = 1 - upper(replace(misses, n=n, gibbs=1 - hits / n), 0.5)
            most_alarms = upper(replace(others or misses, n=n, gibbs=min(1.0, alarms / n)), 0.5)
            least = fewest_hits and fewest_hits / (fewest_hits + most_alarms)
        return least, hits / (hits + alarms) if hits + alarms else None, round(hits + alarms)

    def _errors(self, claim: ClassClaim, chosen: np.ndarray, part: str) -> Errors | None:
        """How often the `chosen` rows are not predicted as the claim's class."""
        if not chosen.any():
            return None
        rows = self.rows.take(np.flatnonzero(chosen))
        rows = replace(rows, targets=torch.full_like(rows.targets, claim.position))
        return self.model.measure(rows, draws=self.draws, key=(*self.key, claim.name, part))


def _as_measured(errors: Errors, share: float) -> float:
    return errors.gibbs
