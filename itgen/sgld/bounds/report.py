"""A ledger's report: each bound with its kind and conditions, or why it does not hold."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np

from itgen.core.claims import Claim, claim_bound, measured, share_of, sharing, to_unit
from itgen.core.evaluated_loss import EvaluatedLoss
from itgen.errors import delta_warnings
from itgen.sgld.bounds import certificate, estimates
from itgen.sgld.bounds.information import Tally, unit_gaps
from itgen.sgld.bounds.records import FOLDS, RECORDS, BoundRecord
from itgen.theory import Bound, Report, kl_risk
from itgen.theory.bound import ClaimBound

COMMON_CONDITIONS = (
    "Every bound assumes i.i.d. examples; initial weights, settings and preprocessing chosen "
    "without them; and a model that learns only through the optimizer. All but the certificate "
    "also assume that the number of steps was fixed in advance."
)
_NEEDS_A_RANGE = "needs an evaluated loss with a known range, low and high"
PICKED_STEP = (
    "a bound on the average holds only at a step that was fixed in advance, and not at one that "
    "the results may pick; the certificate holds at every step"
)
PICKED = (
    "this run is one of {:,} candidates, and a bound on the average does not hold for one picked "
    "by its results; the certificate does"
)


def build_report(
    tally: Tally,
    *,
    n: int,
    loss: EvaluatedLoss | None,
    train_error: float | None = None,
    unevaluated: str,
    delta: float | None = None,
    candidates: int = 1,
    losses: np.ndarray | None = None,
    seed: int = 0,
    claims: Sequence[Claim] = (),
    claim_losses: np.ndarray | None = None,
) -> Report:
    """The bounds at the ledger's last step. Without a `loss` there is information only.

    The certificate needs `delta`, the run's `seed`, and `losses`, the predictor's on each training
    example. `unevaluated` says why there is none when they are missing. The `claims` take their
    share of `delta` in any case, and are stated if `claim_losses` has a column for each.
    """
    tally.advance()
    ledger, totals = tally.ledger, tally.totals
    gaps = dict.fromkeys(totals, 0.0)
    if ledger.steps:
        last = {name: np.array([total]) for name, total in totals.items()}
        curves = unit_gaps(ledger.columns(ledger.steps - 1), last, ledger.setup, n)
        gaps = {name: float(curve[0]) for name, curve in curves.items()}

    bounds, unavailable, stated = {}, {}, {}
    for record in RECORDS:
        name, need = record.name, tally.why_unavailable(record)
        if need is None and record.conditional and loss is not None and not loss.bounded:
            need = _NEEDS_A_RANGE
        if need is None and candidates > 1:
            need = PICKED.format(candidates)
        if need is None and ledger.step_is_picked:
            need = PICKED_STEP
        if need is None:
            bounds[name] = _expected_bound(record, totals[name], gaps[name], n, loss, train_error)
        else:
            unavailable[name] = need

    if need := tally.why_unavailable(FOLDS):
        unavailable["certificate"] = need
    elif loss is None or losses is None or delta is None:
        unavailable["certificate"] = unevaluated
    elif not loss.bounded:
        unavailable["certificate"] = _NEEDS_A_RANGE
    elif not ledger.steps:
        unavailable["certificate"] = "needs at least one step"
    else:
        share = share_of(delta, claims)
        unit_risk = functools.partial(
            certificate.unit_risk, tally, seed=seed, delta=share / candidates
        )
        risk = unit_risk(to_unit(loss, losses))
        shared = f"; delta is shared among {candidates:,} candidates" if candidates > 1 else ""
        bounds["certificate"] = Bound(
            kind="certificate",
            information=totals["folds"],
            risk=_from_unit(loss, risk),
            delta=share,
            vacuous=risk >= 1,
            conditions=certificate.conditions(tally) + sharing(claims, delta) + shared,
        )
        if claim_losses is not None:
            stated = _claim_bounds(claims, claim_losses, loss, unit_risk, share)
    guesses = {}
    if losses is not None and loss is not None:
        guess = estimates.leave_one_out(ledger, losses, loss)
        if isinstance(guess, str):
            unavailable["leave_one_out"] = guess
        else:
            guesses["leave_one_out"] = guess
    return Report(
        estimates=guesses,
        claims=stated,
        n=n,
        steps=ledger.steps,
        train_error=train_error,
        bounds=bounds,
        unavailable=unavailable,
        notes=(COMMON_CONDITIONS,),
        warnings=(*ledger.warnings, *delta_warnings(delta or 0)),
    )


def _claim_bounds(
    claims: Sequence[Claim],
    losses: np.ndarray,
    loss: EvaluatedLoss,
    unit_risk: Callable[..., float],
    share: float,
) -> dict[str, ClaimBound]:
    stated = {}
    for claim, own in zip(claims, losses.T, strict=True):
        bound = claim_bound(claim, loss, own, functools.partial(unit_risk, claim=claim.name), share)
        stated[claim.name] = dataclasses.replace(bound, train=measured(claim, own))
    return stated


def _expected_bound(
    record: BoundRecord,
    information: float,
    unit_gap: float,
    n: int,
    loss: EvaluatedLoss | None,
    train_error: float | None,
) -> Bound:
    kind, conditions = record.kind, record.conditions
    if loss is None:
        return Bound(kind=kind, information=information, conditions=conditions)
    gap = unit_gap * loss.constant
    risk = None if train_error is None else train_error + gap
    if train_error is not None and loss.bounded and not record.conditional:
        kl_form = kl_risk(_to_unit(loss, train_error), information, n=n)
        risk = min(train_error + gap, _from_unit(loss, kl_form))
    return Bound(
        kind=kind,
        information=information,
        gap=gap,
        risk=risk,
        vacuous=gap >= loss.span,
        conditions=conditions,
    )


def _to_unit(loss: EvaluatedLoss, value: float) -> float:
    # Each loss was checked against the range; only rounding can take their mean outside.
    return min(1.0, max(0.0, (value - (loss.low or 0)) / loss.span))


def _from_unit(loss: EvaluatedLoss, value: float) -> float:
    return (loss.low or 0) + value * loss.span
