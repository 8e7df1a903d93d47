"""The table of bounds as LaTeX floats, which need only the booktabs package."""

from collections.abc import Sequence

from itgen.report.rows import NO_BOUND, BoundRow, ClaimRow
from itgen.report.text import as_latex, delta_text, percent_floor, table_figure
from itgen.theory.bound import format_bound

_CERTIFICATES = (
    r"Certificates. Each bounds the risk of its own predictor with probability at least "
    r"$1-\delta$; the best of several holds with one minus the sum of their $\delta$. "
    r"Bounds are rounded up, and the two errors are measured."
)
_CLAIMS = (
    r"Recall and precision. Those of one run hold together with its certificate, with probability "
    r"at least one minus the sum of their $\delta$. Bounds are rounded down."
)
_GAPS = (
    r"Bounds on the expected generalization gap, an average over training sets; they certify no "
    r"single predictor. A priori bounds follow from the settings alone, and estimates are measured "
    r"on one run. Bounds are rounded up."
)
_VACUOUS = r"$^\dagger$Vacuous: it says no more than the range of the loss does."


def latex_tables(
    rows: Sequence[BoundRow], notes: Sequence[str], claims: Sequence[ClaimRow] = ()
) -> str:
    """Certificates, claims, and bounds on the expected gap, each in a table of their own."""
    certificates = [row for row in rows if row.kind == "certificate"]
    gaps = [row for row in rows if row.kind not in ("certificate", NO_BOUND, None)]
    remarks = [
        as_latex(f"Unavailable: {row.run}, {row.bound}: {row.unavailable}.")
        for row in rows
        if row.kind is None
    ]
    remarks += [
        as_latex(
            f"No bound: {row.run}, {row.bound} estimates a risk of {_error(row.estimated_risk)} "
            f"and a gap of {_error(row.estimated_gap)}."
        )
        for row in rows
        if row.kind == NO_BOUND
    ]
    remarks += map(as_latex, notes)
    parts = ["% Written by itgen. Needs \\usepackage{booktabs}."]
    if certificates:
        header = ["$n$", "Train", "Test", "Nats", r"$\delta$", r"Risk $\le$"]
        cells = [
            [
                _count(row.n),
                _error(row.train_error),
                _error(row.test_error),
                _bound(row.information_nats),
                delta_text(row.delta or 0),
                _bound(row.certified_risk, row.vacuous),
            ]
            for row in certificates
        ]
        parts.append(_table("certificates", _CERTIFICATES, certificates, header, cells, remarks))
    if claims:
        header = ["$n$", "Train", "Test", r"$\delta$", r"Certified $\ge$"]
        cells = [
            [
                *(_count(x.n), _error(x.train), _error(x.measured), delta_text(x.delta)),
                as_latex(percent_floor(x.at_least)),
            ]
            for x in claims
        ]
        named = [BoundRow(run=x.run, method=x.method, bound=x.claim) for x in claims]
        parts.append(_table("claims", _CLAIMS, named, header, cells, []))
    if gaps:
        header = ["Kind", "$n$", "Nats", r"Expected gap $\le$"]
        cells = [
            [
                str(row.kind).replace("_", " "),
                _count(row.n),
                _bound(row.information_nats),
                _bound(row.expected_gap, row.vacuous),
            ]
            for row in gaps
        ]
        parts.append(_table("gaps", _GAPS, gaps, header, cells, [] if certificates else remarks))
    if not certificates and not gaps:
        parts += remarks
    return "\n\n".join(parts) + "\n"


def _count(value: int | None) -> str:
    return "--" if value is None else f"{value:,}"


def _error(value: float | None) -> str:
    return "--" if value is None else table_figure(value)


def _bound(value: float | None, vacuous: bool | None = False) -> str:
    return "--" if value is None else format_bound(value) + r"\rlap{$^\dagger$}" * bool(vacuous)


def _table(
    label: str,
    caption: str,
    rows: Sequence[BoundRow],
    header: Sequence[str],
    cells: Sequence[Sequence[str]],
    remarks: Sequence[str],
) -> str:
    conditions = list(dict.fromkeys(row.conditions for row in rows if row.conditions))
    lines = []
    for row, own in zip(rows, cells, strict=True):
        mark = f"$^{{{conditions.index(row.conditions) + 1}}}$" if row.conditions else ""
        lines.append(" & ".join([as_latex(row.run), as_latex(row.bound) + mark, *own]) + r" \\")
    footnotes = [f"$^{{{k}}}${as_latex(text)}." for k, text in enumerate(conditions, 1)]
    footnotes += [_VACUOUS] * any(row.vacuous for row in rows)
    return "\n".join(
        [
            r"\begin{table}[tbp]",
            rf"\caption{{{caption}}}\label{{tab:itgen-{label}}}",
            r"\centering\footnotesize\setlength{\tabcolsep}{4pt}\smallskip",
            rf"\begin{{tabular}}{{ll{'r' * len(header)}}}",
            r"\toprule",
            " & ".join(["Run", "Bound", *header]) + r" \\",
            r"\midrule",
            *lines,
            r"\bottomrule",
            r"\end{tabular}\par\smallskip",
            r"\parbox{\linewidth}{\scriptsize\raggedright",
            *footnotes,
            *(rf"\par {remark}" for remark in remarks),
            "}",
            r"\end{table}",
        ]
    )
