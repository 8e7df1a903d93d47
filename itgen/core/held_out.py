"""The certificate and the claims of a fixed predictor, from examples that it never saw."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from itgen.core.claims import Claim, ClassClaim, claim_bound, measured, share_of, sharing, to_unit
from itgen.core.evaluated_loss import EvaluatedLoss
from itgen.core.groups import Grouping, by_example
from itgen.theory.bound import Bound, ClaimBound
from itgen.theory.generalization import held_out_bound, held_out_mean_bound

_CONDITIONS = (
    "{}, on {:,} test {} that took no part in training; it bounds the risk on their source"
)


def held_out_bounds(
    table: np.ndarray,
    loss: EvaluatedLoss,
    claims: Sequence[Claim],
    grouping: Grouping | None,
    *,
    counts_errors: bool,
    delta: float,
    candidates: int,
) -> tuple[Bound, dict[str, ClaimBound]]:
    """From a `loss_table` with a row for each test row.

    Args:
        counts_errors: whether `loss` can only be 0 or 1, on any row. That the losses at hand happen
            to be so is not enough for the tighter bound of Clopper and Pearson.
    """
    table, share = by_example(table, grouping), share_of(delta, claims)

    def unit_risk(losses: np.ndarray, *, whole: bool) -> float:
        losses = losses[~np.isnan(losses)]
        n, total = len(losses), float(losses.sum())
        if whole and grouping is None:
            return held_out_bound(round(total), n=n, delta=share / candidates)
        return held_out_mean_bound(min(total, n), n=n, delta=share / candidates)

    stated = {}
    for claim, losses in zip(claims, table[:, 1:].T, strict=True):
        whole = isinstance(claim, ClassClaim) or (counts_errors and claim.loss is None)
        bound = claim_bound(claim, loss, losses, functools.partial(unit_risk, whole=whole), share)
        stated[claim.name] = dataclasses.replace(bound, measured=measured(claim, losses))
    risk = unit_risk(to_unit(loss, table[:, 0]), whole=counts_errors)
    exact = counts_errors and grouping is None
    source = "Clopper and Pearson (1934)" if exact else "Hoeffding (1963) and Bentkus (2004)"
    conditions = _CONDITIONS.format(source, len(table), "groups" if grouping else "rows")
    certificate = Bound(
        kind="certificate",
        risk=(loss.low or 0) + risk * loss.span,
        delta=share,
        vacuous=risk >= 1,
        conditions=conditions + sharing(claims, delta),
    )
    return certificate, stated
