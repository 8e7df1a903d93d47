"""One record for each bound on the average: its formula, its kind, and what it needs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from itgen.sgld.audit.ledger import Ledger, Scope, Setup
from itgen.theory.bound import Kind
from itgen.theory.subsampling import subsampled_kl

# A gradient that was clipped to ρ in float32 may measure a hair above it.
_DECLARED_TOLERANCE = 1 + 1e-5

Columns = Mapping[str, np.ndarray]
# Why a run with these settings does not have a bound, or None.
Need = Callable[[Setup], str | None]


def _clipping(setup: Setup) -> str | None:
    return "needs per-example clipping; set clip_norm" if setup.clip_norm is None else None


def _independent_draws(setup: Setup) -> str | None:
    if setup.sampling in ("poisson", "full"):
        return None
    return f"needs Poisson or full batches; this run's sampling is {setup.sampling!r}"


def _no_smoothing(setup: Setup) -> str | None:
    return "needs a run without smoothing" if setup.smoothing else None


def _no_partners(ledger: Ledger) -> str:
    return "needs partners from the first step on: examples that the run never trains on"


def _no_norms(ledger: Ledger) -> str:
    return "needs per-example norms, which are slow for this model; set clip_norm to have them"


@dataclass(frozen=True, kw_only=True)
class BoundRecord:
    """A bound on the information, as a sum over the rows of a ledger.

    Attributes:
        title: what legends and tables call it: by its authors, if it is from a paper.
        increment: what each row adds, in nats; NaN where it was not measured.
        scope: `batches` if it rests on the accountant's batches, and so on the `needs`.
        unmeasured: why the sum is NaN although all needs are met.
        unit_gap: the gap for a sub-Gaussian constant of 1, where that is not √(2·I/n).
        follows_batches: whether it depends on the batches that happened to be drawn.
        conditional: whether it is about which of two examples was trained on, and not about the
            sample itself. The gap is then twice as large, and needs a loss in a known range.
    """

    name: str
    title: str
    kind: Kind
    conditions: str
    increment: Callable[[Columns, Ledger], np.ndarray]
    scope: Scope = "batches"
    needs: tuple[Need, ...] = ()
    unmeasured: Callable[[Ledger], str] = _no_norms
    unit_gap: Callable[[Columns, Setup], np.ndarray] | None = None
    follows_batches: bool = False
    conditional: bool = False

    def unmet_need(self, setup: Setup | None) -> str | None:
        if self.scope == "all":
            return None
        if setup is None:
            return "needs batches that itgen.Accountant draws and differentiates"
        return next(filter(None, (need(setup) for need in self.needs)), None)


def _on_batches(
    formula: Callable[[Columns, Setup], np.ndarray],
) -> Callable[[Columns, Ledger], np.ndarray]:
    return lambda rows, ledger: formula(rows, ledger.setup)  # type: ignore[arg-type]


def _pensia(rows: Columns, ledger: Ledger) -> np.ndarray:
    setup, limit = ledger.setup, rows["declared_bound"] * _DECLARED_TOLERANCE
    second_moment, clipped = 1.0, np.full(len(limit), np.nan)
    if setup is not None:
        limit = limit * np.fmax(1, rows["batch_size"] / setup.batch_size)
        if setup.sampling == "poisson":  # E|batch|²/b², where a batch may be larger than b
            second_moment = 1 + (1 - setup.batch_size / setup.n) / setup.batch_size
        if setup.clip_norm is not None:
            clipped = setup.clip_norm**2 * second_moment * ledger.covers("batches", rows["step"])
    declared = rows["declared_bound"] ** 2 * second_moment
    declared = np.where(rows["gradient_norm"] > limit, np.nan, declared)
    squared_bound = np.fmin.reduce([rows["enforced_bound"] ** 2, declared, clipped])
    d = rows["parameters"]
    return d / 2 * np.log1p(rows["precision"] * squared_bound / d)


def _no_gradient_bound(ledger: Ledger) -> str:
    rows = ledger.columns()
    if (exceeded := rows["gradient_norm"] > rows["declared_bound"]).any():
        index = int(np.argmax(exceeded))
        return (
            f"the gradient's norm was {rows['gradient_norm'][index]:.4g} at step {index + 1}, "
            f"above the declared bound of {rows['declared_bound'][index]:g}"
        )
    if ledger.setup is None:
        return "needs a bound on the gradient; give the optimizer max_grad_norm or gradient_bound"
    voided = ledger.why_void("batches") if ledger.setup.clip_norm is not None else None
    return voided or "needs a bound on the gradient; set clip_norm"


def _squared_shift(rows: Columns, setup: Setup) -> np.ndarray:
    return rows["precision"] * ((setup.clip_norm or np.nan) / setup.batch_size) ** 2


def _per_example(rows: Columns, setup: Setup) -> np.ndarray:
    expected_size = setup.batch_size if setup.sampling == "poisson" else rows["batch_size"]
    return _squared_shift(rows, setup) * expected_size / 2


def _individual_gap(rows: Columns, setup: Setup) -> np.ndarray:
    """mean_i √(2·I_i), with I_i = exposure_i·ρ²/(2b²)."""
    return rows["exposure_roots"] * (setup.clip_norm or np.nan) / (setup.batch_size * setup.n)


def _incoherence(rows: Columns, setup: Setup) -> np.ndarray:
    spread = np.maximum(rows["weighted_examples"] - rows["weighted_gradient"] / setup.n, 0)
    return (setup.n / (setup.n - 1)) ** 2 * spread / 2


def _subsampled(rows: Columns, setup: Setup) -> np.ndarray:
    shifts = np.sqrt(_squared_shift(rows, setup))
    return setup.n * np.array([subsampled_kl(setup.batch_size / setup.n, mu) for mu in shifts])


def _folds(rows: Columns, setup: Setup) -> np.ndarray:
    return (setup.folds / (setup.folds - 1)) ** 2 * rows["weighted_scatter"] / 2


FOLDS = BoundRecord(
    name="folds",
    title="Folds, after Negrea et al.",
    kind="estimate",
    conditions="measured gradient sums of folds that were dealt at random",
    increment=_on_batches(_folds),
)
RECORDS = (
    BoundRecord(
        name="pensia",
        title="Pensia et al.",
        kind="a_priori",
        conditions="Pensia, Jog and Loh (2018); a bound on the batch gradient's norm",
        increment=_pensia,
        scope="all",
        unmeasured=_no_gradient_bound,
    ),
    BoundRecord(
        name="gradient_norm",
        title="Pensia et al., measured",
        kind="estimate",
        conditions="the measured norm of the batch gradient",
        increment=lambda rows, _: rows["weighted_gradient"] / 2,
        scope="all",
    ),
    BoundRecord(
        name="per_example",
        title="Per-example clipping",
        kind="a_priori",
        conditions="each example's gradient is clipped",
        increment=_on_batches(_per_example),
        needs=(_no_smoothing, _clipping),
    ),
    BoundRecord(
        name="individual",
        title="Bu et al.",
        kind="a_priori",
        conditions="Bu, Zou and Veeravalli (2020); each example's gradient is clipped; "
        "given the batch order",
        increment=_on_batches(lambda rows, s: _squared_shift(rows, s) * rows["batch_size"] / 2),
        needs=(_no_smoothing, _clipping),
        unit_gap=_individual_gap,
        follows_batches=True,
    ),
    BoundRecord(
        name="incoherence",
        title="After Negrea et al.",
        kind="estimate",
        conditions="after Negrea et al. (2019); measured per-example norms",
        increment=_on_batches(_incoherence),
        needs=(_no_smoothing,),
    ),
    BoundRecord(
        name="subsampled",
        title="Subsampled Gaussian",
        kind="a_priori",
        conditions="each example's gradient is clipped; Poisson or full batches",
        increment=_on_batches(_subsampled),
        needs=(_no_smoothing, _independent_draws, _clipping),
    ),
    BoundRecord(
        name="subsampled_measured",
        title="Subsampled, measured",
        kind="estimate",
        conditions="measured per-example norms; Poisson or full batches",
        increment=_on_batches(lambda rows, s: rows["subsampled_sum"] * s.n / s.batch_size),
        needs=(
            _no_smoothing,
            _independent_draws,
        ),
    ),
    FOLDS,
    BoundRecord(
        name="trajectory_cmi",
        title="Trajectory CMI",
        kind="estimate",
        conditions="what the trajectory tells of which member of a pair was trained on",
        increment=_on_batches(lambda rows, setup: rows["trajectory_cmi"] * setup.n),
        needs=(_no_smoothing,),
        unmeasured=_no_partners,
        conditional=True,
    ),
    BoundRecord(
        name="haghifam",
        title="Haghifam et al.",
        kind="estimate",
        conditions="Haghifam et al. (2020); gradients of the training examples and their partners",
        increment=_on_batches(lambda rows, setup: rows["haghifam"] * setup.n),
        needs=(_no_smoothing,),
        unmeasured=_no_partners,
        conditional=True,
    ),
)
CONDITIONAL = frozenset(record.name for record in RECORDS if record.conditional)
_TITLES = {record.name: record.title for record in RECORDS} | {
    # What stands beside these bounds in a legend or a table.
    "certificate": "Certificate",
    "vote": "Majority vote",
    "leave_one_out": "Leave-one-out estimate",
    "kl": "PAC-Bayes KL",
    "f_cmi": "Harutyunyan et al.",
    "e_cmi": "Hellström and Durisi",
    "ld_cmi": "Wang and Mao",
    "e_cmi_pooled": "Hellström and Durisi, pooled",
    "ld_cmi_pooled": "Wang and Mao, pooled",
}


def title_of(name: str) -> str:
    """A bound's or an estimate's name for a reader. One that itgen does not know keeps its own."""
    return _TITLES.get(name, name)
