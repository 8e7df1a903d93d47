"""Which lines each chart has, and what they are made of."""

from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from itgen.sgld.bounds.records import CONDITIONAL, RECORDS

Columns = Mapping[str, np.ndarray]

# TensorBoard has a colour for each run and none for a tag, so each of these lines is a run. It
# deals seven colours in this order, which keeps the similar ones out of the same chart.
LINES = (
    CERTIFICATE := "certificate",
    TEST := "test",
    PENSIA := "Pensia et al",
    TRAINING := "training",
    PROVED := "tightest proved bound",
    ESTIMATED := "tightest estimated bound",
    LEAVE_ONE_OUT := "leave-one-out estimate",
    CMI := "tightest CMI estimate",
    FLOOR := "floor",
)
_BOUNDS = frozenset([CERTIFICATE, PENSIA, PROVED, ESTIMATED, CMI])
_FOR_ANY_LOADER = frozenset(record.name for record in RECORDS if record.scope == "all")
_A_PRIORI = frozenset(record.name for record in RECORDS if record.kind == "a_priori")


@dataclass(frozen=True, order=True)
class Chart:
    """`name` ends the chart's tag, and begins with the number by which TensorBoard sorts it."""

    name: str
    title: str
    title_without_bounds: str = ""
    title_without_test: str = ""

    def title_for(self, lines: Collection[str]) -> str:
        if _BOUNDS.isdisjoint(lines):
            return self.title_without_bounds or self.title
        return self.title if TEST in lines else self.title_without_test or self.title


RISK = Chart("1 Risk", "Certificate and errors", "Errors")
GAP = Chart("2 Gap", "Gap bounds and measured gap", "Measured gap", "Gap bounds")
WITH_PENSIA = Chart("3 Gap, with Pensia's bound", "With the bound of Pensia et al.")
INFORMATION = Chart("4 Information", "Information in nats")
RATE = Chart("5 Step size η", "Step size η")
NOISE = Chart("6 Noise σ", "Noise σ")
BIAS = Chart("7 CMI", "CMI estimate and its bias floor")
SCHEDULES = (RATE, NOISE)

_COPIES = {
    (RISK, CERTIFICATE): "certificate/risk",
    (RISK, TEST): "error/test",
    (RISK, TRAINING): "error/train",
    (RISK, LEAVE_ONE_OUT): "leave_one_out/risk",
    (GAP, TEST): "measured_gap",
    (GAP, LEAVE_ONE_OUT): "leave_one_out/gap",
    (WITH_PENSIA, PENSIA): "gap_bound/pensia",
    (INFORMATION, FLOOR): "information_floor",
    (RATE, TRAINING): "train/lr",
    (NOISE, TRAINING): "train/noise_std",
}


def named(columns: Iterable[str], family: str) -> list[str]:
    """The names under which `columns` has tags of a family, such as `gap_bound`."""
    prefix = f"{family}/"
    return [tag.removeprefix(prefix) for tag in columns if tag.startswith(prefix)]


def _tightest(columns: Columns, family: str, names: list[str]) -> dict[str, np.ndarray]:
    """The least bound of each kind. Pensia's alone makes no such line, since it has its own."""
    proved = [name for name in names if name in _A_PRIORI]
    kinds = {
        PROVED: [] if proved == ["pensia"] else proved,
        ESTIMATED: [name for name in names if name not in _A_PRIORI],
    }
    return {
        line: np.fmin.reduce([columns[f"{family}/{name}"] for name in kind])
        for line, kind in kinds.items()
        if kind
    }


def _tightest_cmi(columns: Columns, names: list[str]) -> dict[tuple[Chart, str], np.ndarray]:
    gaps, floors = (
        np.array([columns[f"{family}/{name}"] for name in names])
        for family in ("gap_bound", "bias_floor")
    )
    least = np.nan_to_num(gaps, nan=np.inf).argmin(0), np.arange(gaps.shape[1])
    return {(GAP, CMI): gaps[least], (BIAS, CMI): gaps[least], (BIAS, FLOOR): floors[least]}


def lines_of(columns: Columns, bounds: Container[str]) -> dict[tuple[Chart, str], np.ndarray]:
    """The values of each chart's lines at these rows.

    `bounds` names those on the expected gap that the run has had so far, in these rows or others.
    """
    lines = {key: columns[tag] for key, tag in _COPIES.items() if tag in columns}
    cmi = named(columns, "bias_floor")
    gaps = [name for name in named(columns, "gap_bound") if name not in cmi]
    lines |= {(GAP, line): x for line, x in _tightest(columns, "gap_bound", gaps).items()}
    if cmi:
        lines |= _tightest_cmi(columns, cmi)
    if "pensia" in bounds:
        shared = [line for line in (PROVED, ESTIMATED, TEST) if (GAP, line) in lines]
        lines |= {(WITH_PENSIA, line): lines[GAP, line] for line in shared}
    # A run that was picked has no bound on the average, and only its certificate bounds the gap.
    if not bounds and {"certificate/risk", "error/train", "measured_gap"} <= columns.keys():
        lines[GAP, CERTIFICATE] = columns["certificate/risk"] - columns["error/train"]

    other = {*cmi, *CONDITIONAL, "certificate"}  # These are no bounds on I(S;W).
    nats = [name for name in named(columns, "information") if name not in other]
    lines |= {(INFORMATION, line): x for line, x in _tightest(columns, "information", nats).items()}
    if "pensia" in nats and _FOR_ANY_LOADER.issuperset(nats):  # No tighter bound is flattened.
        lines[INFORMATION, PENSIA] = columns["information/pensia"]
    if not nats and "information/certificate" in columns:
        lines[INFORMATION, CERTIFICATE] = columns["information/certificate"]
    return lines
