"""A bound with its kind and conditions, and the set of them that one run gives."""

import dataclasses
import html
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from typing import Any, Literal

Kind = Literal["a_priori", "estimate", "certificate"]

KIND_MEANINGS: dict[str, str] = {
    "a_priori": "proved for the average over training sets, from the settings alone",
    "estimate": "measured value of a quantity proved to be a bound on average",
    "certificate": "holds for this very predictor, with probability 1 - delta",
}
ESTIMATE_MEANING = "a guess at the true gap and risk from this one run; it may fall on either side"
GROUP_MEANING = (
    "Each group counts as one example, with the mean loss of its rows. So an error is that of a "
    "new group, on average over groups, however large they are. A claim's figure is taken within "
    "each group, and averaged over the groups that have such a row."
)
_CLAIM_COLUMNS = "{:<18} {:>9} {:>9} {:>9}  {}"


@dataclass(frozen=True, kw_only=True)
class Bound:
    """One guarantee, as a `Report` holds it. A field that does not apply is None.

    Attributes:
        kind: `a_priori`, `estimate` or `certificate`.
        information: the bound on I(S;W) in nats; for a certificate, its complexity term.
        gap: the bound on the expected generalization gap. It is never capped.
        risk: the bound on the risk. Unless `kind` is `certificate` it is an estimate, since one
            run's training error stands in for its expectation.
        delta: the chance that a certificate fails, before any share for other candidates. Where
            there are further claims, it is this one's share of the run's δ.
        vacuous: whether the bound says no more than the range of the loss does.
        conditions: what the bound rests on, in words.

    Examples:
        >>> bound = itgen.Bound(kind="certificate", risk=0.12, delta=0.05)
        >>> bound.to_dict()["risk"]
        0.12
    """

    kind: Kind
    information: float | None = None
    gap: float | None = None
    risk: float | None = None
    delta: float | None = None
    vacuous: bool = False
    conditions: str = ""

    def to_dict(self) -> dict[str, Any]:
        """The bound as plain values, ready for JSON.

        Returns:
            The fields that are not None, by name.
        """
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


@dataclass(frozen=True, kw_only=True)
class ClaimBound:
    """A further certificate, which holds together with that of the error.

    Attributes:
        at_least, at_most: the certified figure. Recall and precision have the first, and the mean
            of a loss has the second.
        measured: the figure on test examples, if there are any that meet the claim's condition.
        train: the same on the training examples.
        n: the certified examples that meet the condition.
        delta: its share of the run's δ.
        vacuous: whether it says no more than the range of the loss does.
    """

    at_least: float | None = None
    at_most: float | None = None
    measured: float | None = None
    train: float | None = None
    n: int
    delta: float
    vacuous: bool = False

    def to_dict(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self).items()
        return {key: value for key, value in fields if value is not None or key == "measured"}

    def __str__(self) -> str:
        """The certified figure, rounded so that the text is a bound too."""
        if self.at_least is None:
            return f"at most {format_bound(self.at_most)}"
        return (
            f"at least {Context(4, ROUND_FLOOR).plus(Decimal(repr(self.at_least))).normalize():f}"
        )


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
    """Every bound that holds after some steps of training, and why the others do not.

    Print it for a table with explanations. To say how good the trained model is, quote
    `bounds["certificate"].risk`.

    Attributes:
        n: the number of examples that the bounds count.
        steps: the steps taken so far.
        train_error: the predictor's mean loss on those examples; None if it was not measured.
        bounds: each `Bound` that holds, by name.
        unavailable: for each bound or estimate that is missing, the reason.
        notes: remarks that help to read the figures.
        warnings: what may overturn the bounds, though it is not certain enough to refuse them.
        estimates: guesses that guarantee nothing, by name. Each has a `risk` and a `gap`.
        claims: further certificates, by name, which hold together with that of the error. Recall
            and precision have `at_least`, and the mean of a loss has `at_most`.
        grouped: whether an example is a group of rows.

    Examples:
        >>> bound = itgen.Bound(kind="certificate", risk=0.12, delta=0.05)
        >>> report = itgen.Report(n=1000, steps=50, bounds={"certificate": bound})
        >>> report.bounds["certificate"].risk
        0.12
    """

    n: int
    steps: int
    train_error: float | None = None
    bounds: Mapping[str, Bound] = field(default_factory=dict)
    unavailable: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    estimates: Mapping[str, Estimate] = field(default_factory=dict)
    claims: Mapping[str, ClaimBound] = field(default_factory=dict)
    grouped: bool = False

    def __str__(self) -> str:
        lines = [self._heading()]
        for warning in self.warnings:
            lines += ["", _wrapped(f"WARNING: {warning}")]
        width = max([20, *(len(_printable(name)) for name in self.claims)])
        layouts = ("{:<20} {:<12} {:>14} {:>13} {:>8}  {}", f"{{:<{width}}} {_CLAIM_COLUMNS}")
        for layout, rows in zip(layouts, (self._bound_rows(), self._claim_rows()), strict=True):
            if len(rows) > 1:
                lines += ["", *(layout.format(*row).rstrip() for row in rows)]
        return "\n".join([*lines, "", *map(_wrapped, self._explanations())]).rstrip()

    def _repr_html_(self) -> str:
        """What a notebook shows."""

        def tagged(tag: str, *texts: str) -> str:
            return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

        parts = [f"<p>{tagged('strong', self._heading())}</p>"]
        parts += [f"<p><strong>Warning:</strong> {html.escape(x)}</p>" for x in self.warnings]
        for header, *rows in (self._bound_rows(), self._claim_rows()):
            cells = [tagged("th", *header), *(tagged("td", *row) for row in rows)]
            parts += [f"<table><tr>{'</tr><tr>'.join(cells)}</tr></table>"] * bool(rows)
        parts.append(f"<ul>{tagged('li', *self._explanations())}</ul>")
        return f"<div>{''.join(parts)}</div>"

    def _heading(self) -> str:
        error = (
            ""
            if self.train_error is None
            else f", training error {format_measure(self.train_error)}"
        )
        return f"{self.steps:,} steps on {self.n:,} {self._unit}{error}"

    @property
    def _unit(self) -> str:
        return "groups" if self.grouped else "examples"

    def _bound_rows(self) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = [("bound", "kind", "nats", "expected gap", "risk", "")]
        for name, bound in self.bounds.items():
            figures = [format_bound(x) for x in (bound.information, bound.gap, bound.risk)]
            rows.append((name, bound.kind, *figures, _remarks(bound)))
        for name, estimate in self.estimates.items():
            rows.append(
                (
                    name,
                    "no bound",
                    "-",
                    format_measure(estimate.gap),
                    format_measure(estimate.risk),
                    "",
                )
            )
        return rows

    def _claim_rows(self) -> list[tuple[str, ...]]:
        header: tuple[str, ...] = ("claim", "certified", self._unit, "training", "test", "")
        return [header] + [
            (
                _printable(name),
                str(x),
                f"{x.n:,}",
                format_measure(x.train),
                format_measure(x.measured),
                _remarks(x),
            )
            for name, x in self.claims.items()
        ]

    def _explanations(self) -> list[str]:
        kinds = {bound.kind for bound in self.bounds.values()}
        texts = [f"{kind}: {meaning}." for kind, meaning in KIND_MEANINGS.items() if kind in kinds]
        texts += [f"no bound: {ESTIMATE_MEANING}."] * bool(self.estimates)
        if any(b.risk is not None and b.kind != "certificate" for b in self.bounds.values()):
            texts.append("Only a certificate's risk is guaranteed; the other risks are estimates.")
        if self.claims:
            joint = (1 + len(self.claims)) * next(iter(self.claims.values())).delta
            texts.append(f"The certificate and all claims hold together, at a delta of {joint:g}.")
        texts += [GROUP_MEANING] * self.grouped
        names_by_reason: dict[str, list[str]] = {}
        for name, reason in self.unavailable.items():
            names_by_reason.setdefault(reason, []).append(name)
        texts += [f"Unavailable, {', '.join(v)}: {why}." for why, v in names_by_reason.items()]
        return [*texts, *self.notes]


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 88, subsequent_indent="  ")


def _printable(name: str) -> str:
    return name if name.isprintable() else repr(name)


def format_measure(value: float | None) -> str:
    """A measurement, rounded to the nearest."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def _remarks(bound: Bound | ClaimBound) -> str:
    delta = [] if bound.delta is None else [f"delta {bound.delta:g}"]
    return ", ".join(["vacuous"] * bound.vacuous + delta)
