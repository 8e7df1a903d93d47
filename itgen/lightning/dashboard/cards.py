"""The Text tab: a verdict, a table for each kind of figure, and the conditions."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from decimal import Decimal

from itgen.sgld.bounds.records import title_of
from itgen.theory.bound import (
    ESTIMATE_MEANING,
    GROUP_MEANING,
    KIND_MEANINGS,
    Bound,
    Report,
    format_bound,
    format_measure,
)

Rows = Sequence[Sequence[str]]  # The first is the header.
KINDS = {"a_priori": "proved", "estimate": "estimated", "certificate": "certificate"}
_NUMBER = re.compile(r"[-–]?|-?\d[\d,.e+\-]*%?")


def _entities(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9 ,.;]", lambda m: f"&#{ord(m[0])};", text)


def as_markdown_text(text: str) -> str:
    """`text` as entities, which neither Markdown nor HTML will interpret."""
    return _entities(" ".join(text.split()))


def text_table(rows: Rows) -> str:
    """Preformatted, since TensorBoard breaks a real table's cells anywhere, even in a number."""
    columns = []
    for header, *cells in zip(*([" ".join(x.split()) for x in row] for row in rows), strict=True):
        width = max(map(len, [header, *cells]))
        align = str.rjust if all(map(_NUMBER.fullmatch, cells)) else str.ljust
        columns.append([align(cell, width) for cell in (header, *cells)])
    header, *body = (_entities("   ".join(row).rstrip()) for row in zip(*columns, strict=True))
    return "\n".join([f"<pre><strong>{header}</strong>", *body]) + "</pre>"


def kind_of(bound: Bound) -> str:
    return KINDS[bound.kind] + ", vacuous" * bound.vacuous


def _both_names(name: str) -> str:
    """The title, and the name that the tags and result.json have."""
    title = title_of(name)
    return title if title.lower() == name else f"{title} ({name})"


def verdict_of(report: Report, subject: str = "This run") -> str:
    certificate = report.bounds.get("certificate")
    if certificate is None or certificate.risk is None or certificate.delta is None:
        why = report.unavailable.get("certificate")
        return f"Nothing is certified{f': {why}' if why else ''}."
    if certificate.vacuous:
        return "Nothing is certified: the certificate is vacuous."
    confidence = (100 * (1 - Decimal(repr(float(certificate.delta))))).normalize()
    return (
        f"{subject} gives a guarantee: with probability {confidence:f}%, a risk of at most "
        f"{format_bound(certificate.risk)} on new {'groups' if report.grouped else 'examples'}."
    )


def tables_of(report: Report, test_error: float | None = None) -> dict[str, Rows]:
    """By caption. A guarantee never shares a column with an estimate."""
    certificates = [["bound", "risk at most", "δ", "nats", ""]]
    averages = [["bound", "kind", "gap at most", "nats", "estimated risk"]]
    for name, bound in sorted(report.bounds.items(), key=lambda item: item[1].gap or 0):
        gap, risk, nats = map(format_bound, (bound.gap, bound.risk, bound.information))
        if bound.kind == "certificate":
            remark = "vacuous" * bound.vacuous
            certificates.append([title_of(name), risk, f"{bound.delta:g}", nats, remark])
        else:
            averages.append([title_of(name), kind_of(bound), gap, nats, risk])
    claims = [["claim", "certified", "δ", "on test rows"]] + [
        [name, str(x), f"{x.delta:g}", format_measure(x.measured)]
        for name, x in report.claims.items()
    ]
    figures: dict[str, tuple[float | None, float | None]] = {}
    figures["Training error"] = (report.train_error, None)
    if test_error is not None and report.train_error is not None:
        figures["Test error"] = (test_error, test_error - report.train_error)
    figures |= {title_of(name): (x.risk, x.gap) for name, x in report.estimates.items()}
    measured = [["figure", "error", "gap"]] + [
        [name, *map(format_measure, pair)] for name, pair in figures.items() if pair[0] is not None
    ]
    return {
        "Guaranteed for this predictor": certificates,
        "Further guarantees": claims,
        "Measured or estimated, with no guarantee": measured,
        "Bounds on the average gap over training sets, tightest first": averages,
    }


def text_card(
    report: Report, *, verdict: str = "", tables: Mapping[str, Rows] | None = None
) -> str:
    """Markdown for a report; by default with its own verdict and tables."""
    parts = [f"**{as_markdown_text(verdict or verdict_of(report))}**"]
    parts += [f"**Warning:** {as_markdown_text(text)}" for text in report.warnings]
    for caption, rows in (tables_of(report) if tables is None else tables).items():
        parts += [f"**{as_markdown_text(caption)}**", text_table(rows)] if len(rows) > 1 else []
    missing = defaultdict(list)
    for name, reason in report.unavailable.items():
        missing[reason].append(name)
    kinds = {bound.kind for bound in report.bounds.values()}
    lists = {
        "Kinds": {KINDS[kind]: text for kind, text in KIND_MEANINGS.items() if kind in kinds}
        | {title_of(name): ESTIMATE_MEANING for name in report.estimates},
        "Conditions": {_both_names(k): x.conditions for k, x in report.bounds.items()},
        "Unavailable": {", ".join(names): reason for reason, names in missing.items()},
    }
    for title, entries in lists.items():
        items = [f"- {as_markdown_text(f'{name}: {text}.')}" for name, text in entries.items()]
        parts += [f"**{title}**", "\n".join(items)] if items else []
    notes = [*[GROUP_MEANING] * report.grouped, *report.notes]
    return "\n\n".join([*parts, *map(as_markdown_text, notes)])
