"""The certificate of a ledger, for the predictor whose losses are given."""

import numpy as np

from itgen.core.samplers import deal_folds
from itgen.core.streams import stream
from itgen.sgld.audit.ledger import FOLD_SUMS
from itgen.sgld.bounds.information import Tally
from itgen.sgld.bounds.records import FOLDS
from itgen.theory.langevin import fold_certificate
from itgen.theory.subsets import certified_risk, checked_folds, step_delta

# Steps other than the planned one are certified often, so they take the cheaper estimate.
_PARTICLES_AT_THE_PLANNED_STEP, _PARTICLES = 256, 64
_ANY_TIME = "holds for all steps at once, so you may stop at any time"


def conditions(tally: Tally) -> str:
    ledger = tally.ledger
    assert ledger.setup is not None
    common = f"{ledger.setup.folds:,} random folds and a loss in a known range; {_ANY_TIME}"
    if ledger.total(FOLD_SUMS) is None:
        return f"the looser form, from the folds' divergence alone; {common}"
    planned = (
        "" if ledger.planned is None else f"; tightest at the planned step, {ledger.planned:,}"
    )
    return f"subsets of {common}{planned}"


def unit_risk(
    tally: Tally, losses: np.ndarray, *, seed: int, delta: float, claim: str = ""
) -> float:
    """The certified mean of a loss in [0, 1], after the last step of an advanced `tally`.

    Args:
        losses: each training example's loss; NaN for one that does not meet the claim's condition.
        seed: the run's, from which its folds follow.
        claim: a name for each further claim, which then samples its subsets on its own.
    """
    ledger, counted = tally.ledger, ~np.isnan(losses)
    setup, step = ledger.setup, ledger.steps
    assert setup is not None and len(losses) == setup.n
    # Which form a run has follows from its settings alone, so the choice costs nothing.
    if (sums := ledger.total(FOLD_SUMS)) is None:
        if not counted.all():
            return 1.0
        divergence, error = tally.totals[FOLDS.name], min(1.0, float(losses.mean()))
        return fold_certificate(
            error, divergence, n=setup.n, folds=setup.folds, step=step, delta=delta
        )
    homes = deal_folds(setup.n, setup.folds, seed=seed)[counted]
    by_fold = (np.bincount(homes, weights, setup.folds) for weights in (losses[counted], None))
    return certified_risk(
        checked_folds(sums[:-1], sums[-1], *by_fold),
        step_delta(delta, step, ledger.planned),
        # Seeded by the step, so that asking again gives no second chance.
        stream(seed, "subsets", claim, step),
        particles=_PARTICLES_AT_THE_PLANNED_STEP if step == ledger.planned else _PARTICLES,
    )
