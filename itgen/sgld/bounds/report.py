"""A ledger's report: each bound with its kind and conditions, or why it does not hold."""

import math

import numpy as np

from itgen.core.evaluated_loss import EvaluatedLoss
from itgen.sgld.audit.ledger import Ledger
from itgen.sgld.bounds.information import NAMES, Tally, unit_gaps
from itgen.theory import Bound, Report, fold_certificate, kl_risk
from itgen.theory.bound import Kind

COMMON_CONDITIONS = (
    "Every bound assumes i.i.d. examples; initial weights, settings and preprocessing chosen "
    "without them; and a model that learns only through the optimizer. All but the certificate "
    "also assume that the number of steps was fixed in advance."
)
PICKED = (
    "this run is one of {:,} candidates, and a bound on the average does not hold for one picked "
    "by its results; the certificate does"
)
DESCRIPTIONS: dict[str, tuple[Kind, str]] = {
    "pensia": ("a_priori", "Pensia, Jog and Loh (2018); a bound on the batch gradient's norm"),
    "gradient_norm": ("estimate", "the measured norm of the batch gradient"),
    "per_example": ("a_priori", "each example's gradient is clipped"),
    "individual": (
        "a_priori",
        "Bu, Zou and Veeravalli (2020); each example's gradient is clipped; given the batch order",
    ),
    "incoherence": ("estimate", "after Negrea et al. (2019); measured per-example norms"),
    "subsampled": ("a_priori", "each example's gradient is clipped; Poisson or full batches"),
    "subsampled_measured": ("estimate", "measured per-example norms; Poisson or full batches"),
    "folds": ("estimate", "measured gradient sums of folds that were dealt at random"),
    "certificate": (
        "certificate",
        "random folds and a loss in a known range; holds for all steps at once, so you may stop "
        "at any time",
    ),
}


def _unmet_need(name: str, ledger: Ledger, totals: dict[str, float]) -> str | None:
    """Why the information bound `name` does not hold now, or None if it does."""
    voided = {scope: why for scope, (step, why) in ledger.voided.items() if step <= ledger.steps}
    setup = ledger.setup
    if "all" in voided or name == "gradient_norm":
        return voided.get("all")
    if name == "pensia":
        return _pensia_need(ledger, voided.get("batches")) if math.isnan(totals[name]) else None
    if setup is None:
        return "needs batches that itgen.Accountant draws and differentiates"
    if name.startswith("subsampled") and setup.sampling not in ("poisson", "full"):
        return f"needs Poisson or full batches; this run's sampling is {setup.sampling!r}"
    if name in ("per_example", "individual", "subsampled") and setup.clip_norm is None:
        return "needs per-example clipping; set clip_norm"
    if "batches" in voided or not math.isnan(totals[name]):
        return voided.get("batches")
    return "needs per-example norms, which are slow for this model; set clip_norm to have them"


def _pensia_need(ledger: Ledger, batches_voided: str | None) -> str:
    rows = ledger.columns()
    if (exceeded := rows["gradient_norm"] > rows["declared_bound"]).any():
        index = int(np.argmax(exceeded))
        return (
            f"the gradient's norm was {rows['gradient_norm'][index]:.4g} at step {index + 1}, "
            f"above the declared bound of {rows['declared_bound'][index]:g}"
        )
    if ledger.setup is None:
        return "needs a bound on the gradient; give the optimizer max_grad_norm or gradient_bound"
    if ledger.setup.clip_norm is not None and batches_voided:
        return batches_voided
    return "needs a bound on the gradient; set clip_norm"


def build_report(
    tally: Tally,
    *,
    n: int,
    loss: EvaluatedLoss | None,
    train_error: float | None = None,
    unevaluated: str,
    delta: float | None = None,
    candidates: int = 1,
) -> Report:
    """The bounds at the ledger's last step. Without a `loss` there is information only.

    `unevaluated` says why there is no certificate when `train_error` or `delta` is missing.
    """
    tally.advance()
    ledger, totals = tally.ledger, tally.totals
    gaps = dict.fromkeys(NAMES, 0.0)
    if ledger.steps:
        last = {name: np.array([total]) for name, total in totals.items()}
        curves = unit_gaps(ledger.columns(ledger.steps - 1), last, ledger.setup, n)
        gaps = {name: float(curve[0]) for name, curve in curves.items()}

    bounds, unavailable = {}, {}
    for name in NAMES:
        need = _unmet_need(name, ledger, totals)
        if need is None and candidates > 1:
            need = PICKED.format(candidates)
        if need is None:
            bounds[name] = _expected_bound(name, totals[name], gaps[name], n, loss, train_error)
        else:
            unavailable[name] = need

    if need := _unmet_need("folds", ledger, totals):
        unavailable["certificate"] = need
    elif loss is None or train_error is None or delta is None:
        unavailable["certificate"] = unevaluated
    elif not loss.bounded:
        unavailable["certificate"] = "needs an evaluated loss with a known range, low and high"
    elif not ledger.steps:
        unavailable["certificate"] = "needs at least one step"
    else:
        assert ledger.setup is not None
        risk = fold_certificate(
            loss._to_unit(train_error),
            totals["folds"],
            n=n,
            folds=ledger.setup.folds,
            step=ledger.steps,
            delta=delta / candidates,
        )
        shared = f"; delta is shared among {candidates:,} candidates" if candidates > 1 else ""
        bounds["certificate"] = Bound(
            kind="certificate",
            information=totals["folds"],
            risk=loss._from_unit(risk),
            delta=delta,
            vacuous=risk >= 1,
            conditions=DESCRIPTIONS["certificate"][1] + shared,
        )
    return Report(
        n=n,
        steps=ledger.steps,
        train_error=train_error,
        bounds=bounds,
        unavailable=unavailable,
        notes=(COMMON_CONDITIONS,),
    )


def _expected_bound(
    name: str,
    information: float,
    unit_gap: float,
    n: int,
    loss: EvaluatedLoss | None,
    train_error: float | None,
) -> Bound:
    kind, conditions = DESCRIPTIONS[name]
    if loss is None:
        return Bound(kind=kind, information=information, conditions=conditions)
    gap = unit_gap * loss.constant
    risk = None if train_error is None else train_error + gap
    if train_error is not None and loss.bounded:
        kl_form = kl_risk(loss._to_unit(train_error), information, n=n)
        risk = min(train_error + gap, loss._from_unit(kl_form))
    return Bound(
        kind=kind,
        information=information,
        gap=gap,
        risk=risk,
        vacuous=gap >= loss.span,
        conditions=conditions,
    )
