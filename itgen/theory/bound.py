"""A bound with its kind and conditions, and the set of them that one run gives."""

import dataclasses
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import ROUND_CEILING, Context, Decimal
from typing import Any, Literal

Kind = Literal["a_priori", "estimate", "certificate"]

KIND_MEANINGS: dict[str, str] = {
    "a_priori": "proved for the average over training sets, from the settings alone",
    "estimate": "measured value of a quantity proved to be a bound on average",
    "certificate": "holds for this very predictor, with probability 1 - delta",
}
ESTIMATE_MEANING = "a guess at the true gap and risk from this one run; it may fall on either side"


@dataclass(frozen=True, kw_only=True)
class Bound:
    """One guarantee. A field that does not apply is None.

    Attributes:
        kind: `a_priori`, `estimate` or `certificate`.
        information: the bound on I(S;W) in nats; for a certificate, its complexity term.
        gap: the bound on the expected generalization gap. It is never capped.
        risk: the bound on the risk. Unless `kind` is `certificate` it is an estimate, since
            one run's training error stands in for its expectation.
        delta: the chance that a certificate fails, before any share for other candidates.
        vacuous: whether the bound says no more than the range of the loss does.
        conditions: what the bound rests on, in words.
    """

    kind: Kind
    information: float | None = None
    gap: float | None = None
    risk: float | None = None
    delta: float | None = None
    vacuous: bool = False
    conditions: str = ""

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in dataclasses.asdict(self).items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """A guess at the truth itself. It is no bound, and may fall on either side.

    Attributes:
        risk: the estimated risk on new examples.
        gap: that risk, less the training error.
    """

    risk: float
    gap: float


def format_bound(value: float | None, digits: int = 4) -> str:
    """`value` rounded up to `digits` significant digits, so that the text is a bound too."""
    if value is None:
        return "-"
    rounded = float(Context(prec=digits, rounding=ROUND_CEILING).plus(Decimal(repr(float(value)))))
    return f"{rounded:,.0f}" if 10 ** (digits - 1) <= rounded < 1e10 else f"{rounded:.{digits}g}"


def no_better_than_constant(certificate: Bound, constant_error: float) -> str:
    """A note if always predicting the commonest class, which has that error, would do as well."""
    if certificate.risk is None or certificate.risk < constant_error:
        return ""
    return (
        "The certificate is no better than always predicting the commonest class, which errs on "
        f"{constant_error:.1%} of the training rows. It holds, but does not show that the model "
        "has learned anything."
    )


@dataclass(frozen=True, kw_only=True)
class Report:
    """Every bound that holds after `steps` steps on `n` examples, and why the others don't.

    `estimates` holds guesses that guarantee nothing; `unavailable` also says why one is withheld.
    `warnings` names what may overturn the bounds, though it is not certain enough to refuse.
    """

    n: int
    steps: int
    train_error: float | None = None
    bounds: Mapping[str, Bound] = field(default_factory=dict)
    unavailable: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    estimates: Mapping[str, Estimate] = field(default_factory=dict)

    def __str__(self) -> str:
        error = "" if self.train_error is None else f", training error {self.train_error:.4g}"
        lines = [f"{self.steps:,} steps on {self.n:,} examples{error}"]
        for warning in self.warnings:
            lines += ["", textwrap.fill(f"WARNING: {warning}", 88, subsequent_indent="  ")]
        row = "{:<20} {:<12} {:>14} {:>13} {:>8}  {}".format
        if self.bounds:
            lines += ["", row("bound", "kind", "nats", "expected gap", "risk", "").rstrip()]
        for name, bound in self.bounds.items():
            figures = [format_bound(x) for x in (bound.information, bound.gap, bound.risk)]
            remarks = ["vacuous"] * bound.vacuous
            remarks += [] if bound.delta is None else [f"delta {bound.delta:g}"]
            lines.append(row(name, bound.kind, *figures, ", ".join(remarks)).rstrip())
        for name, estimate in self.estimates.items():
            figures = [f"{estimate.gap:.4g}", f"{estimate.risk:.4g}"]
            lines.append(row(name, "no bound", "-", *figures, "").rstrip())
        return "\n".join([*lines, "", *self._explanations()]).rstrip()

    def _explanations(self) -> list[str]:
        kinds = {bound.kind for bound in self.bounds.values()}
        texts = [f"{kind}: {meaning}." for kind, meaning in KIND_MEANINGS.items() if kind in kinds]
        texts += [f"no bound: {ESTIMATE_MEANING}."] * bool(self.estimates)
        if any(b.risk is not None and b.kind != "certificate" for b in self.bounds.values()):
            texts.append("Only a certificate's risk is guaranteed; the other risks are estimates.")
        names_by_reason: dict[str, list[str]] = {}
        for name, reason in self.unavailable.items():
            names_by_reason.setdefault(reason, []).append(name)
        texts += [f"Unavailable, {', '.join(v)}: {why}." for why, v in names_by_reason.items()]
        return [textwrap.fill(text, 88, subsequent_indent="  ") for text in [*texts, *self.notes]]
