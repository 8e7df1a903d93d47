"""The a priori bounds of a run that has not been made, and the noise that meets a budget."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from itgen.core.samplers import Sampler
from itgen.errors import InputError
from itgen.sgld.audit.ledger import Ledger, Setup
from itgen.sgld.bounds.information import Tally, unit_gaps
from itgen.sgld.bounds.records import RECORDS
from itgen.sgld.rates import precision


@dataclass(frozen=True, kw_only=True)
class Plan:
    """All that the a priori bounds depend on. `lr` and `noise_std` have a value for each step."""

    setup: Setup
    parameters: int
    seed: int
    lr: Sequence[float]
    noise_std: Sequence[float]

    def ledger(self) -> Ledger:
        """What the run would record, less what only training can measure."""
        setup, ledger = self.setup, Ledger()
        ledger.adopt(setup)
        sampler = Sampler(setup.sampling, n=setup.n, batch_size=setup.batch_size, seed=self.seed)
        for step, (lr, noise_std) in enumerate(zip(self.lr, self.noise_std, strict=True), start=1):
            indices, a = sampler.indices(step), precision(lr, noise_std)
            row = {"lr": lr, "noise_std": noise_std, "precision": a, "parameters": self.parameters}
            ledger.append(
                row | {"batch_size": len(indices), "exposure_roots": ledger.expose(indices, a)}
            )
        return ledger

    def curves(self, quantity: Literal["gap", "information"]) -> dict[str, np.ndarray]:
        """Each bound that can take a budget, at every step; gaps are for a loss in [0, 1]."""
        return _curves(self.ledger(), quantity)

    def noise_factor(
        self, quantity: Literal["gap", "information"], budget: float, bound: str | None = None
    ) -> float:
        """The least factor on every σ_t with which `bound`, or the tightest, meets `budget`."""
        ledger = self.ledger()
        if self.setup.clip_norm is None:
            raise InputError("no noise meets a budget without clipping; set sgld.clip_norm")
        if "all" in ledger.voided:
            raise InputError(f"no multiple of this noise meets a budget: {ledger.voided['all'][1]}")
        if not any(self.lr):
            raise InputError("sgld.lr is 0 at every step, so any noise meets the budget")
        available = list(_curves(ledger, quantity))
        for record in RECORDS:
            if record.name == bound and (need := record.unmet_need(self.setup)):
                raise InputError(
                    f"no noise can meet a budget on {bound!r}, which {need}; "
                    f"choose one of {', '.join(available)}"
                )
        if bound is not None and bound not in available:
            raise InputError(
                f"no noise can meet a budget on {bound!r}, which is not known before this run "
                "draws its batches; "
                f"choose one of {', '.join(available)}"
            )

        def value(log_factor: float) -> float:
            curves = _curves(copy.deepcopy(ledger).scale_noise(math.exp(log_factor)), quantity)
            return min(curves[name][-1] for name in ([bound] if bound else available))

        low, high = -40.0, 40.0
        if not value(low) > budget >= value(high):
            raise InputError(
                f"no noise gives {quantity} {budget:g}; choose a budget nearer to practice"
            )
        while high - low > 1e-6:
            middle = (low + high) / 2
            low, high = (low, middle) if value(middle) <= budget else (middle, high)
        return math.exp(high + 1e-9)


def _curves(ledger: Ledger, quantity: str) -> dict[str, np.ndarray]:
    assert ledger.setup is not None
    stretch = Tally(ledger).advance()
    values = stretch.totals
    if quantity == "gap":
        gaps = unit_gaps(stretch.rows, stretch.totals, ledger.setup, ledger.setup.n)
        values = {name: gap / 2 for name, gap in gaps.items()}
    # Settings that followed the batches drawn would break the bounds that average over them.
    poisson = ledger.setup.sampling == "poisson"
    names = [
        r.name for r in RECORDS if r.kind == "a_priori" and not (poisson and r.follows_batches)
    ]
    return {name: values[name] for name in names if not np.isnan(values[name]).all()}
