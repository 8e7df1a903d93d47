"""The risk without a test set, from the noise that a run drew."""

import numpy as np

from itgen.core.evaluated_loss import EvaluatedLoss
from itgen.sgld.audit.ledger import EXAMPLE_SUMS, Ledger
from itgen.theory.bound import Estimate
from itgen.theory.trajectory import LARGEST_RELIABLE_EXPOSURE, leave_one_out_risk


def example_sums(ledger: Ledger) -> np.ndarray | str:
    """Each example's Σ ‖h‖² and Σ ⟨h, ξ⟩, or why they are not known."""
    if reason := ledger.why_void("all") or ledger.why_void("batches"):
        return reason
    if ledger.setup is not None and ledger.setup.smoothing:
        return "needs a run without smoothing"
    if not ledger.steps:
        return "needs at least one step"
    sums = ledger.total(EXAMPLE_SUMS)
    slow = "is off by default where it slows training; set leave_one_out before the first step"
    return slow if sums is None else sums


def leave_one_out(ledger: Ledger, losses: np.ndarray, loss: EvaluatedLoss) -> Estimate | str:
    """The estimate from the predictor's loss on each training example, or why it is withheld."""
    if isinstance(sums := example_sums(ledger), str):
        return sums
    exposures, projections = sums.T
    risk = leave_one_out_risk(exposures, projections, losses)
    exposed = float(np.mean(exposures > LARGEST_RELIABLE_EXPOSURE))
    floor = losses.min() if loss.low is None else loss.low
    if exposed > (risk - floor) / (2 * loss.constant) / 10:
        return (
            f"would come out too low, since the noise hides too little of {100 * exposed:.2g}% of "
            "the examples; add noise, or clip harder"
        )
    return Estimate(risk=risk, gap=risk - float(losses.mean()))
